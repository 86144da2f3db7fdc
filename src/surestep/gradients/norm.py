"""The global norm of gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surestep import kernels
from surestep.kernels import layout, reference


def global_square_sums(lists: Sequence[kernels.TensorList]) -> Tensor:
    """Return the square sums of several lists of gradients, taken as one vector."""
    if len(lists) > 1:
        return kernels.TensorList([t for part in lists for t in part.tensors], fused=lists[0].fused).square_sums()
    return lists[0].square_sums()


def p_norm_verdict(grads: Sequence[Tensor], order: float, max_norm: float | Tensor) -> Tensor:
    device = grads[0].device
    wide = kernels.wide_dtype(device)
    values = [layout.summed_values(grad, wide) for grad in grads]
    return reference.verdict_for(*reference.p_norm(values, order, device, wide), max_norm)


def native_verdict(grads: Sequence[Tensor], order: float, max_norm: float | Tensor, foreach: bool | None) -> Tensor:
    device = grads[0].device
    wide = kernels.wide_dtype(device)
    values = [grad if grad.layout == torch.strided else layout.summed_values(grad, wide) for grad in grads]
    norm = torch.nn.utils.get_total_norm([value for value in values if value.numel()], order, foreach=foreach)
    norm = reference.moved(norm, device, wide)
    return reference.verdict_for(norm, torch.ones_like(norm), max_norm)
