"""The precision flags.

The public attributes do not reach each float32 flag: `torch.backends.mkldnn.fp32_precision` writes the generic flag,
and all of them raise once `torch.backends.disable_global_flags()` was called.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

Flag = tuple[str, str]  # backend, operation


def get_precision(flag: Flag) -> str:
    """The flag's value, or its parent's where it has none."""
    return torch._C._get_fp32_precision_getter(*flag)


def set_precision(flag: Flag, value: str) -> None:
    torch._C._set_fp32_precision_setter(*flag, value)


# Raises RuntimeError if cuDNN's conv and rnn flags say otherwise.
get_cudnn_allow_tf32: Callable[[], bool] = torch._C._get_cudnn_allow_tf32


def replace_cudnn_getter(getter: Callable[[], bool]) -> None:
    """Route `cudnn.allow_tf32` and `cudnn.flags()` through `getter`."""
    torch._C._get_cudnn_allow_tf32 = getter
    vars(type(torch.backends.cudnn))["allow_tf32"].getter = getter


def set_cudnn_allow_tf32(allow: bool) -> None:
    """Also overwrites cuDNN's conv and rnn flags."""
    torch._C._set_cudnn_allow_tf32(allow)


def get_onednn_allow_tf32() -> bool | None:
    """None in builds without Intel GPU support."""
    return torch._C._get_onednn_allow_tf32()


def set_onednn_allow_tf32(allow: bool) -> None:
    torch._C._set_onednn_allow_tf32(allow)


def autocast_device_types() -> list[str]:
    return torch._C._autocast_supported_devices()


def compiling_backward_without_autocast() -> contextlib.AbstractContextManager[Any]:
    """By default, a compiled backward runs under its forward's autocast, even where the model turned that off."""
    config = sys.modules.get("torch._functorch.config")  # Nothing is compiled before it is imported.
    if config is None or config.backward_pass_autocast != "same_as_forward":
        return contextlib.nullcontext()
    return config.patch(backward_pass_autocast="off")


def cpu_multiplies_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
