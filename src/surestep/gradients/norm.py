"""The global norm of gradients. With DTensors among them, it is a collective, and each element counts once."""

from collections.abc import Sequence

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep._torch.tensors import is_dtensor
from surestep.distributed.dtensors import ShardGroups, whole, without_partial
from surestep.kernels import layout, reference
from surestep.runtime.constants import constant


def global_square_sums(grads: kernels.TensorList, *, per_tensor: bool = False) -> Tensor:
    if grads.plain_layout is not None or not any(map(is_dtensor, grads.tensors)):
        return grads.square_sums(per_tensor=per_tensor)
    tensors = list(map(without_partial, grads.tensors))
    shards = ShardGroups(tensors)
    rows = kernels.TensorList(tensors, fused=grads.fused).square_sums(per_tensor=True)
    rows = rows * constant(shards.weights, rows.device, rows.dtype)[:, None]
    return shards.sum_(rows if per_tensor else rows.sum(0, keepdim=True))


def p_norm_verdict(grads: Sequence[Tensor], order: float, max_norm: float | Tensor) -> Tensor:
    device = grads[0].device
    tensors = list(map(without_partial, grads))
    wide = kernels.wide_dtype(device)
    shards = ShardGroups(tensors)
    values = [layout.summed_values(tensor, wide) for tensor in tensors]
    return reference.verdict_for(*reference.p_norm(values, order, device, wide, shards.weights, shards.stack), max_norm)


def native_verdict(grads: Sequence[Tensor], order: float, max_norm: float | Tensor, foreach: bool | None) -> Tensor:
    device = grads[0].device
    wide = kernels.wide_dtype(device)
    values = [grad if grad.layout == torch.strided else layout.summed_values(grad, wide) for grad in grads]
    norm = torch.nn.utils.get_total_norm([value for value in values if value.numel()], order, foreach=foreach)
    norm = reference.moved(whole(norm), device, wide)
    return reference.verdict_for(norm, torch.ones_like(norm), max_norm)
