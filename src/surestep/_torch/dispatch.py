"""Modes that see each operation or call that torch runs, and what shows that one would disturb the compiler."""

import functools
import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from surestep._torch.features import Feature

_feature = Feature("explain(), audit and split_model")
_for_checks = Feature("the checks")


@functools.cache
@_feature
def _forwarding_mode(higher_order: bool) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Forwarding(TorchDispatchMode):
        supports_higher_order_operators = higher_order

        def __init__(self, target: "DispatchMode") -> None:
            super().__init__()
            self._target = target

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._target.__torch_dispatch__(func, types, args, kwargs)

    return Forwarding


class DispatchMode:
    """Like torch's `TorchDispatchMode`, which is private, and is only imported when a mode is entered."""

    supports_higher_order_operators = False

    def __init__(self) -> None:
        self._entered: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError

    def __enter__(self) -> Any:
        self._entered.append(_forwarding_mode(self.supports_higher_order_operators)(self).__enter__())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)


@_feature
def is_under(kind: type[TorchFunctionMode]) -> bool:
    return any(isinstance(mode, kind) for mode in torch.overrides._get_current_function_mode_stack())


@_for_checks
def push_if_alone(mode: TorchFunctionMode) -> bool:
    """Enter a mode outside any `with` block. Another mode's block would pop ours in place of its own."""
    stack = torch.overrides._get_current_function_mode_stack()
    if any(type(other).__name__ != "DeviceContext" for other in stack):
        return False
    # `set_default_device` looks for its mode at the bottom, and `with torch.device(...)` at the top.
    default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    blocks = [other for other in stack if other is not default_device]
    for _ in blocks:
        torch.overrides._pop_mode()
    for each in (mode, *blocks):
        torch.overrides._push_mode(each)
    return True


@_for_checks
def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take a mode off this thread's stack, wherever it is. While it handles a call, it is not there."""
    stack = torch.overrides._get_current_function_mode_stack()
    if mode not in stack:
        return False
    above = stack[stack.index(mode) + 1 :]
    for _ in range(len(above) + 1):
        torch.overrides._pop_mode()
    for other in above:
        torch.overrides._push_mode(other)
    return True


@_for_checks
def is_in_custom_function() -> bool:
    """Whether gradients are off because an `autograd.Function` is running, and not because the user said so."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@_for_checks
def compiled_frames() -> int:
    """Return how many functions Dynamo has begun to compile."""
    converter = sys.modules.get("torch._dynamo.convert_frame")
    return 0 if converter is None else converter.FRAME_COUNTER


@_for_checks
def may_compile() -> bool:
    """Whether `torch.compile` has wrapped anything in this process."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and any(backend is not None for backend in frames.cached_backends.values())
