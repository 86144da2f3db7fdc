"""The one place that picks a backend for a device and dtype."""

import functools
import importlib
import os
from typing import NamedTuple

import torch

from surestep.kernels.interface import Backend
from surestep.runtime.readout import type_of
from surestep.runtime.text import warn

_VARIABLE = "SURESTEP_BACKEND"
_FUSED_MODULES = {"numba": "surestep.kernels.numba_cpu", "triton": "surestep.kernels.triton_gpu"}
_DEFAULTS = {"cpu": "numba", "cuda": "triton"}
# Triton's interpreter runs on the CPU.
_DEVICE_TYPES = {"numba": ("cpu",), "triton": ("cuda", "cpu")}
_WITHOUT_FLOAT64 = frozenset({"mps"})


Settings = tuple[str, frozenset[str]]


def capturing(device: torch.device) -> bool:
    """Whether work for this device is being recorded in a CUDA graph instead of run."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def wide_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of norms and verdicts on a device."""
    return torch.float32 if type_of(device) in _WITHOUT_FLOAT64 else torch.float64


def settings() -> Settings:
    """Return all that the choice of a backend depends on, besides the tensors. Plans hold while it stays equal."""
    return os.environ.get(_VARIABLE, ""), _WITHOUT_FLOAT64


class _Choice(NamedTuple):
    name: str
    backend: Backend | None
    reason: str
    # The backend that should have taken these tensors but cannot, which is worth a warning.
    failed: str | None = None


def _summary(error: Exception) -> str:
    """Return one line. Triton's errors quote the source first and give the cause last."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip()}" if lines else type(error).__name__


@functools.cache
def _load(name: str) -> Backend | str:
    """Return a backend, or why it cannot be imported."""
    try:
        return importlib.import_module(_FUSED_MODULES[name])
    except Exception as error:  # A broken installation raises more than ImportError.
        return _summary(error)


@functools.cache
def _attempt(name: str, device: torch.device, dtype: torch.dtype, forced: bool) -> _Choice:
    if device.type not in _DEVICE_TYPES[name] or not dtype.is_floating_point:
        return _Choice("torch", None, f"the {name} backend does not take {dtype} on {device.type}")
    backend = _load(name)
    if isinstance(backend, str):
        return _Choice("torch", None, f"the {name} backend is unavailable ({backend})", name)
    if refusal := backend.refusal(device, dtype):
        surprising = forced and device.type != "cuda" and _DEFAULTS[device.type] != name
        return _Choice("torch", None, f"the {name} backend does not apply: {refusal}", name if surprising else None)
    try:
        backend.load(device, dtype)
    except Exception as error:  # Compilers, assemblers and drivers each have their own.
        return _Choice("torch", None, f"the {name} backend failed to compile for {dtype} ({_summary(error)})", name)
    return _Choice(name, backend, f"{_VARIABLE} asks for it" if forced else f"the default on {device.type}")


@functools.cache
def _choose(device: torch.device, dtype: torch.dtype, chosen_under: Settings) -> _Choice:
    forced = chosen_under[0].strip().lower()
    name = forced or _DEFAULTS.get(device.type, "torch")
    if name != "torch" and name not in _FUSED_MODULES:
        choices = ", ".join(["torch", *_FUSED_MODULES])
        raise ValueError(f"{_VARIABLE}={chosen_under[0]!r} names no backend. Unset it, or use one of: {choices}.")
    if forced == "torch":
        return _Choice("torch", None, f"{_VARIABLE} asks for it")
    if name == "torch" or wide_dtype(device) != torch.float64:
        return _Choice("torch", None, f"no fused backend runs on {device.type}")
    return _attempt(name, device, dtype, bool(forced))


def explain_choice(device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    """Return the name of the backend that takes plain tensors of this device and dtype, and one line on why."""
    choice = _choose(device, dtype.to_real(), settings())
    return choice.name, choice.reason


def backend_name(device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the backend that takes plain tensors of this device and dtype."""
    return explain_choice(device, dtype)[0]


def available_backends(device: torch.device, dtype: torch.dtype = torch.float32) -> list[str]:
    """Return the backends that work for this device and dtype, whichever of them is chosen. The reference is first."""
    fused = _FUSED_MODULES if wide_dtype(device) == torch.float64 else {}
    return ["torch", *(name for name in fused if _attempt(name, device, dtype.to_real(), False).backend)]


_warned_about: set[str] = set()


def fused_backend(device: torch.device, dtype: torch.dtype) -> Backend | None:
    choice = _choose(device, dtype, settings())
    if choice.failed and choice.failed not in _warned_about:
        _warned_about.add(choice.failed)
        warn(f"surestep is using slower torch operations, because {choice.reason}.")
    return choice.backend
