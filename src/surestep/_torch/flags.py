"""The precision flags.

The public attributes do not reach each float32 flag: `torch.backends.mkldnn.fp32_precision` writes the generic flag,
and all of them raise once `torch.backends.disable_global_flags()` was called.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from surestep._torch.features import Feature

_feature = Feature("full_precision() and the solvers")

Flag = tuple[str, str]  # backend, operation


@_feature
def get_precision(flag: Flag) -> str:
    """The flag's value, or its parent's where it has none."""
    return torch._C._get_fp32_precision_getter(*flag)


@_feature
def set_precision(flag: Flag, value: str) -> None:
    torch._C._set_fp32_precision_setter(*flag, value)


@functools.cache
def _own_cudnn_getter() -> Callable[[], bool]:
    return torch._C._get_cudnn_allow_tf32


@_feature
def get_cudnn_allow_tf32() -> bool:
    """Raises RuntimeError if cuDNN's conv and rnn flags say otherwise."""
    return _own_cudnn_getter()()


@_feature
def replace_cudnn_getter(getter: Callable[[], bool] | None) -> None:
    """Route `cudnn.allow_tf32` and `cudnn.flags()` through `getter`, or with None through torch's own again."""
    own = _own_cudnn_getter()
    torch._C._get_cudnn_allow_tf32 = getter or own
    vars(type(torch.backends.cudnn))["allow_tf32"].getter = getter or own


@_feature
def set_cudnn_allow_tf32(allow: bool) -> None:
    """Also overwrites cuDNN's conv and rnn flags."""
    torch._C._set_cudnn_allow_tf32(allow)


@_feature
def set_cudnn_allow_tf32_alone(allow: bool) -> None:
    """From torch 2.16 on, `cudnn.flags()` can leave this flag changed and the conv and rnn flags as they were."""
    backends: Any = torch.backends
    if hasattr(backends, "_get_fp32_precision_state"):
        leaves = backends._get_fp32_precision_state("cuda.conv", "cuda.rnn")
        backends._set_fp32_precision_state(leaves | {"cudnn_allow_tf32": allow})


@_feature
def set_onednn_allow_tf32(allow: bool) -> None:
    torch._C._set_onednn_allow_tf32(allow)


@_feature
def autocast_device_types() -> list[str]:
    return torch._C._autocast_supported_devices()


@Feature("compiled models under autocast")
def compiling_backward_without_autocast() -> contextlib.AbstractContextManager[Any]:
    """By default, a compiled backward runs under its forward's autocast, even where the model turned that off."""
    config = sys.modules.get("torch._functorch.config")  # Nothing is compiled before it is imported.
    if config is None or config.backward_pass_autocast != "same_as_forward":
        return contextlib.nullcontext()
    return config.patch(backward_pass_autocast="off")
