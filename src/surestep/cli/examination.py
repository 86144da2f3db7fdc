"""All that `surestep doctor` finds, as plain values."""

import importlib.metadata
import os
import platform
import sys
from typing import Any

import torch

import surestep.formats as formats
import surestep.kernels as kernels
from surestep._torch.flags import get_precision
from surestep.cli import checks
from surestep.cli.errors import CommandError

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_PACKAGES = ("surestep", "numba", "numpy", "triton", "accelerate", "matplotlib")
_VARIABLES = (
    "SURESTEP_BACKEND",
    "OMP_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMBA_CACHE_DIR",
    "TRITON_INTERPRET",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _versions() -> dict[str, str | None]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    toolkits = {name: version for name in ("cuda", "hip") if (version := getattr(torch.version, name, None))}
    return {**versions, **toolkits, **{package: _version(package) for package in _PACKAGES}}


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if accelerator is None else torch.accelerator.device_count()
    return [torch.device("cpu"), *(torch.device(f"{accelerator}:{index}") for index in range(count))]


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    try:
        return torch.get_device_module(device).get_device_name(device)
    except (AttributeError, RuntimeError):  # MPS has no names, and a broken device fails its checks.
        return device.type


def _threads() -> dict[str, int | None]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = {"cores": cores, "torch": torch.get_num_threads()}
    if (numba := sys.modules.get("numba")) is not None:
        threads["numba"] = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    return threads


def float32_precision() -> dict[str, str]:
    """Read the flags that torch's kernels obey. The older getters raise in some mixes of old and new settings."""
    flags = ((backend, operation) for backend in ("cuda", "mkldnn") for operation in ("matmul", "conv", "rnn"))
    return {".".join(flag): get_precision(flag).replace("none", "ieee") for flag in flags}


def examine() -> dict[str, Any]:
    devices = _devices()
    backends: list[dict[str, Any]] = []
    checked: list[dict[str, Any]] = []
    for device in devices:
        for dtype in _DTYPES:
            if dtype.itemsize > kernels.wide_dtype(device).itemsize:
                continue
            try:
                chosen, reason = kernels.explain_choice(device, dtype)
            except ValueError as error:
                raise CommandError(error) from error
            where = {"device": str(device), "dtype": str(dtype).removeprefix("torch.")}
            available = kernels.available_backends(device, dtype)
            backends.append({**where, "backend": chosen, "reason": reason, "available": available})
            checked += (
                {**where, "backend": name, **checks.check_backend(name, device, dtype)}
                for name in available
                if (name, device, dtype) != checks.REFERENCE
            )
    matmul = [{"device": str(device), **checks.check_matmul(device)} for device in devices]
    precision = float32_precision()
    return {
        "version": formats.DOCTOR.version,
        "ok": all(row["ok"] for row in (*matmul, *checked)),
        "versions": _versions(),
        "platform": platform.platform(),
        "devices": [{"device": str(device), "name": _device_name(device)} for device in devices],
        "threads": _threads(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "backends": backends,
        "tf32": "tf32" in (precision["cuda.matmul"], precision["mkldnn.matmul"]),
        "float32_precision": precision,
        "matmul": matmul,
        "kernels": checked,
    }
