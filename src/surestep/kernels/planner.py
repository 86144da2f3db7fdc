"""Sorts a list of tensors into parts, each for the fastest backend that can address it."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.kernels import backends, reference
from surestep.kernels.interface import Kernels


class Part(NamedTuple):
    indices: list[int]
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    fused: bool


def plan_parts(
    tensors: Sequence[Tensor], traits: Iterable[tuple[bool, Any]], wide: torch.dtype | None, batched: bool = True
) -> list[Part]:
    """`traits` has for each tensor whether a fused kernel may take it, and whatever else a part must share."""
    kinds = collections.defaultdict(list)
    for index, (tensor, trait) in enumerate(zip(tensors, traits, strict=True)):
        kinds[tensor.device, tensor.dtype, trait].append(index)
    parts = []
    for (device, dtype, (fusable, _)), indices in kinds.items():
        backend = backends.fused_backend(device, dtype) if fusable else None
        fused = backend and backend.prepare(device, dtype, [tensors[index].numel() for index in indices])
        kernels = fused or reference.TorchKernels(device, wide or backends.wide_dtype(device), batched=batched)
        parts.append(Part(indices, device, dtype, kernels, fused is not None))
    return parts
