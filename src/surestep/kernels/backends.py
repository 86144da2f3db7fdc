"""The one place that picks a backend for a device and dtype."""

import functools
import importlib
import os
import warnings
from collections.abc import Sequence

import torch

from surestep.kernels.interface import Backend, Kernels

_VARIABLE = "SURESTEP_BACKEND"
_FUSED_MODULES = {"numba": "surestep.kernels.numba_cpu"}
_DEFAULTS = {"cpu": "numba"}
_WITHOUT_FLOAT64 = frozenset({"mps"})

_IMPORTED_BY = os.getpid()

Settings = tuple[str, frozenset[str]]


def in_forked_child() -> bool:
    return os.getpid() != _IMPORTED_BY


def wide_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of norms and verdicts on a device."""
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which weights of this dtype are updated and their state is kept."""
    if dtype in (torch.float64, torch.complex128):
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32


def settings() -> Settings:
    """Return all that the choice of a backend depends on, besides the tensors. Plans hold while it stays equal."""
    return os.environ.get(_VARIABLE, ""), _WITHOUT_FLOAT64


@functools.cache
def _load(name: str) -> Backend | None:
    try:
        return importlib.import_module(_FUSED_MODULES[name])
    except ImportError as error:
        warnings.warn(f"surestep's {name} backend is unavailable ({error}); using torch operations.", stacklevel=2)
        return None


@functools.cache
def _choose(device: torch.device, dtype: torch.dtype, chosen_under: Settings) -> tuple[str, Backend | None]:
    forced, _ = chosen_under
    name = forced.strip().lower() or _DEFAULTS.get(device.type, "torch")
    if name != "torch" and name not in _FUSED_MODULES:
        choices = ", ".join(["torch", *_FUSED_MODULES])
        raise ValueError(f"{_VARIABLE}={forced!r} names no backend. Unset it, or use one of: {choices}.")
    if name != "torch" and wide_dtype(device) == torch.float64:
        backend = _load(name)
        if backend is not None and backend.supports(device, dtype):
            return name, backend
    return "torch", None


def backend_name(device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the backend that takes plain tensors of this device and dtype."""
    return _choose(device, dtype.to_real(), settings())[0]


def fused_backend(device: torch.device, dtype: torch.dtype) -> Backend | None:
    return _choose(device, dtype, settings())[1]


def fused_kernels(device: torch.device, dtype: torch.dtype, sizes: Sequence[int]) -> Kernels | None:
    backend = fused_backend(device, dtype)
    return None if backend is None else backend.prepare(device, dtype, sizes)
