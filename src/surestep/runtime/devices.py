"""Choosing the device, by hand or through Accelerate."""

import logging
import numbers
import os
import re
from typing import TYPE_CHECKING, Any

import torch

from surestep.runtime.text import warn

if TYPE_CHECKING:
    from accelerate import Accelerator

_logger = logging.getLogger("surestep")

# How launchers tell the number of processes on this node, and in all.
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def set_gpu_device(gpuid: int | str | torch.device | None = 0) -> torch.device | None:
    """Set torch's default device, and the current CUDA device, and return it.

    Args:
        gpuid: A CUDA GPU as 1, "1" or "cuda:1"; without CUDA, MPS or else the CPU takes over with a warning.
            "mps" is Apple's GPU, and "cpu" or None the CPU. "acc" leaves the choice to Accelerate and returns None.

    Example:
        >>> set_gpu_device("cpu")
        device(type='cpu')
    """
    known = isinstance(gpuid, str | torch.device | numbers.Integral) and not isinstance(gpuid, bool)
    text = "cpu" if gpuid is None else str(gpuid).strip().lower() if known else ""
    if text == "acc":
        return None
    if re.fullmatch(r"cpu(:0)?", text):
        device = torch.device("cpu")
    elif re.fullmatch(r"mps(:0)?", text):
        device = torch.device("mps") if torch.backends.mps.is_available() else _fallback("MPS is not available")
    elif found := re.fullmatch(r"cuda|(?:cuda:)?([0-9]+)", text):
        device = _cuda_device(int(found[1] or 0))
    else:
        raise ValueError(
            f'Invalid gpuid {gpuid!r}. Use a GPU\'s number from 0, "cuda:N", "mps", "cpu", None, or "acc".'
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # None means the CPU too, and spares every torch call the hook that a named default installs.
    torch.set_default_device(None if device.type == "cpu" else device)
    return device


def _cuda_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _cuda_device(index: int) -> torch.device:
    count = _cuda_count()
    if not count:
        reason = "no CUDA GPU is visible" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        return _fallback(f"GPU {index} was asked for, but {reason}")
    if index >= count:
        raise ValueError(f"There is no GPU {index}: this host has {count}. Use a gpuid from 0 to {count - 1}.")
    return torch.device("cuda", index)


def _fallback(reason: str) -> torch.device:
    device = torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    warn(f"{reason}; using {'MPS' if device.type == 'mps' else 'the CPU'} instead.")
    return device


def _from_launcher(variables: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in variables if os.environ.get(name, "").isdigit()), default)


def set_accelerator(**accelerator_options: Any) -> "Accelerator | None":
    """Return an `Accelerator` that splits batches and lets DDP find unused parameters, or None without Accelerate.

    Args:
        **accelerator_options: They go to `Accelerator`, and win over those two defaults.
    """
    try:
        from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
    except ImportError:
        _logger.warning("Accelerate is not installed, so this is a single-device run. Try `pip install accelerate`.")
        return None

    options = dict(accelerator_options)
    gpus = _cuda_count()
    on_this_node = _from_launcher(_LOCAL_SIZE_VARIABLES, _from_launcher(("LOCAL_RANK",), 0) + 1)
    if 0 < gpus < on_this_node and not options.get("cpu"):
        raise ValueError(
            f"{on_this_node} processes were started on this node, but it has {gpus} GPU{'s' * (gpus > 1)}. Start at "
            f"most {gpus} (torchrun --nproc-per-node={gpus}), or pass cpu=True."
        )
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if _from_launcher(_SIZE_VARIABLES, 1) > 1 and not gpus and (accelerator is None or accelerator.type == "mps"):
        options.setdefault("cpu", True)  # Otherwise every process would run alone, as rank 0.
    split_batches = options.pop("split_batches", True)
    if options.get("dataloader_config") is None:
        options["dataloader_config"] = DataLoaderConfiguration(split_batches=split_batches)
    handlers = list(options.pop("kwargs_handlers", None) or [])
    if not any(isinstance(handler, DistributedDataParallelKwargs) for handler in handlers):
        handlers.append(DistributedDataParallelKwargs(find_unused_parameters=True))
    return Accelerator(kwargs_handlers=handlers, **options)
