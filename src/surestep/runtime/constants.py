"""Small constant tensors on a device."""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.lru_cache(maxsize=32)
def constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a tensor that is uploaded once, without making the host wait. Do not write to it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")
