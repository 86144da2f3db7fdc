"""Follows torch's calls through one forward pass, for the few steps that the checks trace."""

import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from surestep._torch import dispatch
from surestep._torch.modules import is_transformed, run_while_compiling
from surestep.plugins.checks.trace import Trace

_MOST_CALLS = 50_000
# In evaluation mode, these take another kernel unless a function mode is active.
_WITH_A_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__

_running: dict[int, "Tracer"] = {}  # By thread.
_met_the_compiler: set[int] = set()


@run_while_compiling
def _note_compiler(key: int) -> bool:
    _met_the_compiler.add(key)
    return True


@functools.lru_cache(maxsize=4096)
def _call_at(file: str, line: int, name: str) -> types.CodeType:
    return _CALL.replace(co_filename=file, co_firstlineno=line, co_name=name)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def _caller_of(frame: Any) -> Any:
    """Return the frame that called torch, past the modes above ours."""
    while frame.f_back is not None and frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        if frame.f_code.co_name == "handle_torch_function":
            frame = frame.f_back  # The function that was called.
        frame = frame.f_back or frame
    return frame


class Tracer(TorchFunctionMode):
    """Fills a `Trace`. It only reads shapes and flags, so it computes nothing and never waits for a device."""

    def __init__(self, on_backward: Callable[[Any], None] | None) -> None:
        super().__init__()
        self.trace = Trace()
        self.met_the_compiler = False
        self._key = id(self)
        self._on_backward = on_backward
        self._calls_left = _MOST_CALLS
        self._thread = threading.get_ident()
        if dispatch.push_if_alone(self):
            self._hook = register_module_forward_pre_hook(self._on_module)
            _running[self._thread] = self

    @classmethod
    def start(cls, on_backward: Callable[[Any], None] | None = None) -> "Tracer | None":
        """`on_backward` gets the loss of a plain `backward()`. Return None if another mode is active."""
        if (earlier := running()) is not None:
            earlier.stop()
        tracer = cls(on_backward)
        return tracer if running() is tracer else None

    @property
    def is_noting(self) -> bool:
        return self._calls_left > 0

    def take(self) -> Trace | None:
        """Stop, and return the trace unless part of the pass is missing from it."""
        is_whole = self.is_noting
        self.stop()
        return self.trace if is_whole and not self.met_the_compiler else None

    def stop(self) -> None:
        """In another thread or inside a traced call, it only stops noting, and goes when a module is next called."""
        self._calls_left = 0
        self._on_backward = None
        is_here = self._thread == threading.get_ident() and _running.get(self._thread) is self
        if is_here and dispatch.remove_mode(self):
            del _running[self._thread]
            self._hook.remove()
            self.met_the_compiler = self._key in _met_the_compiler
            _met_the_compiler.discard(self._key)

    def _on_module(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        self.trace.enter(module, args)
        if self._calls_left <= 0 or (not module.training and isinstance(module, _WITH_A_FAST_PATH)):
            self.stop()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            _note_compiler(self._key)
            return func(*args, **kwargs)
        frame = _caller_of(inspect.currentframe())
        is_noted = self._calls_left > 0 and not frame.f_globals.get("__name__", "").startswith("surestep.")
        name = _name_of(func) if is_noted else ""
        if name == "backward" and (on_backward := self._on_backward) is not None:
            on_backward(args[0])
        # Called as from the caller's line, so that torch's warnings still name that line.
        code = _call_at(frame.f_code.co_filename, frame.f_lineno or 1, frame.f_code.co_name)
        result = types.FunctionType(code, frame.f_globals)(func, args, kwargs)
        if is_noted and self._calls_left > 0 and not is_transformed():
            self._calls_left -= 1
            try:
                self.trace.note(name, args, kwargs, result)
            except Exception:  # Some kinds of tensor have no shape or storage to ask for.
                self._calls_left = 0
        return result


def running() -> Tracer | None:
    return _running.get(threading.get_ident()) if _running else None
