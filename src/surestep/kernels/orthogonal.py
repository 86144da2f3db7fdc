"""Newton–Schulz iteration, which moves the singular values of matrices near 1."""

import collections
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from surestep._torch.tensors import copy_each_
from surestep.runtime.precision import autocast_suspended

COEFFICIENTS = (3.4445, -4.775, 2.0315)
# Elements per batch of equal shapes. A CPU's should stay in its cache.
_CPU_BATCH = 2**19
_ACCELERATOR_BATCH = 2**25
# Smaller matrices gain little from bfloat16.
_BFLOAT16_FROM = 128
# Beyond this aspect ratio, iterating on the Gram matrix is less work.
_GRAM_FROM = 1.5


@functools.cache
def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 matmuls are faster than float32 ones. Where they are emulated, they are many times slower."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return False
    return torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16", False)


def batch_length(device: torch.device, size: int) -> int:
    """Return how many matrices of this many elements to multiply at a time."""
    return max(1, (_CPU_BATCH if device.type == "cpu" else _ACCELERATOR_BATCH) // size)


@torch.no_grad()
def orthogonalise_(tensors: Sequence[Tensor], floors: Sequence[Tensor], gains: Sequence[float], rounds: int) -> None:
    """Replace each tensor, as a matrix with a row per first index, by its orthogonal factor times its gain.

    Any magnitude gives the same result, except that a norm below the tensor's floor counts as that floor.
    """
    kinds = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            kinds[tensor.shape, tensor.dtype, tensor.device, gains[index]].append(index)
    for (shape, _, device, gain), indices in kinds.items():
        count = batch_length(device, shape.numel())
        with autocast_suspended():
            for batch in (indices[start : start + count] for start in range(0, len(indices), count)):
                members = [tensors[index] for index in batch]
                matrices = _normalised_(
                    torch.stack(members).flatten(2).contiguous(), torch.stack([floors[i] for i in batch])
                )
                copy_each_(members, _iterated(matrices, rounds, gain).reshape(len(batch), *shape).unbind())


def _normalised_(matrices: Tensor, floors: Tensor) -> Tensor:
    values = (torch.view_as_real(matrices) if matrices.is_complex() else matrices).view(len(matrices), -1)
    # After division by the largest magnitude, the squares that matter can neither overflow nor underflow.
    peaks = torch.maximum(values.amax(1), -values.amin(1))
    peaks = torch.where(peaks == 0, 1.0, peaks)
    norms = torch.linalg.vector_norm(values.div_(peaks[:, None]), dim=1)
    values.div_(torch.maximum(norms, floors.to(norms.device, norms.dtype) / peaks).clamp(min=1)[:, None])
    return matrices


def _iterated(matrices: Tensor, rounds: int, gain: float) -> Tensor:
    """Each round is X ← aX + (bA + cA²)X with A = XXᵀ. The longer side is summed over, whichever it is."""
    short, long = sorted(matrices.shape[1:])
    is_tall = matrices.size(1) > short
    dtype = matrices.dtype
    is_narrowed = dtype == torch.float32 and short >= _BFLOAT16_FROM and multiplies_bfloat16(matrices.device)
    matrices = matrices.bfloat16() if is_narrowed else matrices
    # Rounding gives A small negative eigenvalues, which grow with each round until A is formed afresh.
    lengths = itertools.chain([2], itertools.repeat(3)) if long > _GRAM_FROM * short else itertools.repeat(1)
    while rounds:
        length = min(rounds, next(lengths))
        rounds -= length
        gram = matrices.mH @ matrices if is_tall else matrices @ matrices.mH
        factor = 1.0 if rounds else gain
        polynomial, own = _polynomial(gram, length)
        pair = (matrices, polynomial) if is_tall else (polynomial, matrices)
        matrices = torch.baddbmm(matrices, *pair, beta=own * factor, alpha=factor)
    return matrices.to(dtype)


def _polynomial(gram: Tensor, rounds: int) -> tuple[Tensor, float]:
    """Return P and k, such that these rounds take X to (kI + P)X."""
    a, b, c = COEFFICIENTS
    step = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    if rounds == 1:
        return step, a
    total = step.clone()
    total.diagonal(dim1=1, dim2=2).add_(a)  # Kept apart, a³ would cancel against P, and take five bits with it.
    for _ in range(1, rounds):
        half = torch.baddbmm(gram, gram, step, beta=a)
        gram = torch.baddbmm(half, step, half, beta=a)
        step = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        total = torch.baddbmm(total, step, total, beta=a)
    return total, 0.0
