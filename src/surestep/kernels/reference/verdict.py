"""From square sums to norms and verdicts, by selects alone."""

import torch
from torch import Tensor

from surestep.kernels.interface import BIN_UNIT, SINGLE_FACTOR_LIMIT, SKIP


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a small tensor on another device or in another dtype."""
    if tensor.device == device:
        return tensor if tensor.dtype == dtype else tensor.to(dtype=dtype)  # By keyword, it parses faster.
    # Narrow before the move and widen after it: one of the devices may have no float64.
    if dtype.itemsize < tensor.dtype.itemsize:
        tensor = tensor.to(dtype)
    return tensor.to(device, non_blocking=device.type == "cuda").to(dtype)


def _root_and_unit(sums: Tensor) -> tuple[Tensor, Tensor]:
    """Return two numbers whose product is the norm. Both are finite if the gradients are."""
    low, mid, high = sums.unbind(-1)
    unit = BIN_UNIT[sums.dtype]
    one = torch.ones_like(mid)
    square = torch.where(high > 0, high + mid / unit / unit, torch.where(mid > 0, mid + low / unit / unit, low))
    total = low + mid + high
    root = torch.where(total.isfinite(), square.sqrt(), total)
    return root, torch.where(high > 0, one * unit, torch.where(mid > 0, one, one / unit))


def norms(sums: Tensor, grad_scale: Tensor | None = None) -> Tensor:
    """Return the unscaled L2 norm for each row of square sums."""
    root, unit = _root_and_unit(sums)
    return (root if grad_scale is None else root / grad_scale) * unit


def verdict_for(
    root: Tensor,
    unit: Tensor,
    max_norm: float | Tensor,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> Tensor:
    """Return the verdict on gradients whose stored norm is `root · unit`, even if that product overflows."""
    one = torch.ones_like(root)
    scale = one if grad_scale is None else grad_scale
    limit = one * max_norm
    norm = root / scale * unit
    clip = (norm > limit) & (limit >= 0)
    coefficient = limit / root / unit
    split = clip & ~((coefficient >= 1 / SINGLE_FACTOR_LIMIT) & (coefficient <= SINGLE_FACTOR_LIMIT))
    half = limit.sqrt() / root.sqrt() / unit.sqrt()
    first = torch.where(split, half, torch.where(clip, coefficient, one / scale))
    skip = ~root.isfinite()
    if found_inf is not None:
        skip = skip | (found_inf != 0)
    return torch.stack([norm, first, torch.where(split, half, one), skip.to(root.dtype)])


def assess(sums: Tensor, max_norm: float | Tensor, grad_scale: Tensor | None, found_inf: Tensor | None) -> Tensor:
    grad_scale, found_inf = (t if t is None else moved(t, sums.device, sums.dtype) for t in (grad_scale, found_inf))
    return verdict_for(*_root_and_unit(sums.sum(0)), max_norm, grad_scale, found_inf)


def multiplier(factor: Tensor) -> Tensor:
    """Return a verdict that only multiplies by `factor`."""
    zero = torch.zeros_like(factor)
    return torch.stack([zero, factor, zero + 1, zero])


def skipping(flag: Tensor) -> Tensor:
    """Return a verdict that changes no gradient, and says skip if the flag is not zero."""
    return torch.nn.functional.pad(flag[None], (SKIP, 0), value=1.0)
