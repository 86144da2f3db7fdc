"""Measures this machine's arithmetic. Running the kernels also compiles them into their cache."""

import math
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from surestep.gradients.clip import clip_grad_norm_
from surestep.optim.adan import Adan
from surestep.runtime.precision import full_precision

REFERENCE = ("torch", torch.device("cpu"), torch.float64)

# IEEE float32 gives about 3e-7, and TF32 3e-4.
_MATMUL_LIMIT = 1e-5
# Small lists take a kernel's serial form, and large ones its threaded form.
_LISTS = ((1, 7, 300), (5, 2**17 + 3))


def _relative_error(found: Tensor, exact: Tensor) -> float:
    error = float((found.detach().cpu().double() - exact).norm() / exact.norm())
    return math.inf if math.isnan(error) else error


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _raised(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def check_matmul(device: torch.device) -> dict[str, Any]:
    """Compare a float32 product with the float64 one, as torch is set now and under `full_precision`."""
    factors = torch.randn(2, 256, 256, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(0))
    exact = torch.mm(*factors.double())
    try:
        left, right = factors.to(device)
        error = _relative_error(left @ right, exact)
        with full_precision():
            best = _relative_error(left @ right, exact)
    except Exception as failure:  # Whatever a broken device raises is the finding.
        return {"ok": False, "error": None, "full_precision_error": None, "problem": _raised(failure)}
    ok = best <= _MATMUL_LIMIT and math.isfinite(error)
    problem = None if ok else f"the error is {error:.1e}, and still {best:.1e} under full_precision()"
    return {"ok": ok, "error": _finite(error), "full_precision_error": _finite(best), "problem": problem}


def _exercise(
    values: Tensor, sizes: tuple[int, ...], backend: str, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Take the first row as weights, update them by each further row, and clip the last."""
    params = [part.to(device, dtype, copy=True).requires_grad_() for part in values[0].split(sizes)]
    limit = math.sqrt(sum(sizes)) / 64
    with mock.patch.dict(os.environ, SURESTEP_BACKEND=backend):
        optimizer = Adan(params, lr=0.1, weight_decay=0.1, max_grad_norm=limit)
        for row in values[1:]:
            for param, part in zip(params, row.split(sizes), strict=True):
                param.grad = part.to(device, dtype, copy=True)
            optimizer.step()
        norm = clip_grad_norm_(params, limit)
    grads = [param.grad for param in params if param.grad is not None]
    return {"the norm": norm, "clipping": torch.cat(grads), "Adan's update": torch.cat(params).detach()}


def _errors(backend: str, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[float, str]]:
    generator = torch.Generator().manual_seed(0)
    for sizes in _LISTS:
        values = (torch.randn(5, sum(sizes), dtype=torch.float64, device="cpu", generator=generator) / 8).to(dtype)
        values[2, -1] = math.nan  # This update must be skipped.
        expected = _exercise(values[[0, 1, 3, 4]], sizes, *REFERENCE)
        for name, found in _exercise(values, sizes, backend, device, dtype).items():
            yield _relative_error(found, expected[name]), name


def check_backend(backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Compare a backend's norm, clipping, update and skip with those of torch operations in float64."""
    # 16-bit values are computed in float32 and rounded once.
    limit = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 64)
    try:
        error, worst = max(_errors(backend, device, dtype))
    except Exception as failure:  # Compilers and drivers each have their own.
        return {"ok": False, "error": None, "limit": limit, "problem": _raised(failure)}
    problem = None if error <= limit else f"{worst} is off by {error:.1e}, where {limit:.1e} is allowed"
    return {"ok": problem is None, "error": _finite(error), "limit": limit, "problem": problem}
