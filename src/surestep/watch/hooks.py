"""Connects a session to torch: by its global hooks, and by wrapping the few functions that have none."""

import contextlib
import functools
import inspect
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_forward_pre_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from surestep._torch.autograd import running_node
from surestep._torch.loops import iterator_class
from surestep.runtime.eager import eager


class Listener(Protocol):
    def call(self, event: str, *args: Any) -> Any: ...

    def wants_forward(self, module: nn.Module) -> bool: ...


class Hooks:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._call = listener.call
        self._undo = contextlib.ExitStack()
        self._in_backward: set[int] = set()  # Threads.
        self._forward_hook = self._undo.enter_context(register_module_forward_pre_hook(self._on_forward))
        self._undo.enter_context(register_module_parameter_registration_hook(self._on_member))
        self._undo.enter_context(register_module_module_registration_hook(self._on_member))
        self._undo.enter_context(register_optimizer_step_pre_hook(eager(self._before_step)))
        self._undo.enter_context(register_optimizer_step_post_hook(eager(self._after_step)))
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        self._wrap([torch.optim.Optimizer], "__init__", functools.partial(self._built, "on_new_optimizer"))
        for kind in (torch.optim.lr_scheduler.LRScheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self._wrap([kind], "__init__", functools.partial(self._built, "on_new_scheduler"))
        self._wrap([Tensor], "backward", self._backward)
        self._wrap([torch.autograd], "backward", self._backward)
        self._wrap([nn.utils, nn.utils.clip_grad], "clip_grad_norm_", self._clip)
        self._wrap([torch.amp.GradScaler], "step", self._scaler_step)
        self._wrap([iterator_class()], "__next__", self._next_batch)

    def remove(self) -> None:
        self._undo.close()

    def remove_forward_hook(self) -> None:
        self._forward_hook.remove()

    def _wrap(self, owners: list[Any], name: str, around: Callable[..., Any]) -> None:
        original = getattr(owners[0], name)

        @eager
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        def put_back(owner: Any) -> None:
            if getattr(owner, name) is wrapper:  # The script may have wrapped it in turn.
                setattr(owner, name, original)

        for owner in owners:
            setattr(owner, name, wrapper)
            self._undo.callback(put_back, owner)

    def _on_forward(self, module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and self._listener.wants_forward(module):
            self._call("on_forward", module)

    def _on_member(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._call("on_new_member", module)

    def _built(self, event: str, original: Callable[..., Any], built: Any, /, *args: Any, **kwargs: Any) -> None:
        original(built, *args, **kwargs)
        self._call(event, built)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)
        has_closure = callable(closure)
        if not self._call("before_step", optimizer, has_closure, _step_frames()) or not has_closure:
            return None

        @eager
        @functools.wraps(closure, assigned=(), updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._call("before_closure", optimizer)
            result = closure(*args, **kwargs)
            self._call("after_closure", optimizer, result)
            return result

        if "closure" in kwargs:
            return args, kwargs | {"closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._call("after_step", optimizer, _step_frames())

    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread in self._in_backward or running_node() is not None:
            return original(*args, **kwargs)
        has_seed = any(each is not None for each in (*args[1:2], kwargs.get("gradient"), kwargs.get("grad_tensors")))
        self._call("before_backward", args[0] if args else kwargs.get("tensors"), has_seed)
        self._in_backward.add(thread)
        try:
            result = original(*args, **kwargs)
        finally:
            self._in_backward.discard(thread)
        self._call("after_backward")
        return result

    def _clip(self, original: Callable[..., Any], parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        # torch warns of a generator that is empty.
        given = (param for param in listed) if isinstance(parameters, types.GeneratorType) else listed
        norm = original(given, max_norm, *args, **kwargs)
        is_euclidean = (args[0] if args else kwargs.get("norm_type", 2)) == 2
        self._call("on_clip", listed, max_norm, norm if is_euclidean else None)
        return norm

    def _scaler_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._call("before_scaler_step", scaler, optimizer)
        result = original(scaler, optimizer, *args, **kwargs)
        self._call("after_scaler_step", optimizer)
        return result

    def _next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        batch = original(iterator)
        self._call("on_batch", iterator, batch)
        return batch


def _step_frames() -> Iterator[types.FrameType]:
    """Yield the running calls of any optimizer's `step`, innermost first. One optimizer may step another."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == torch.optim.Optimizer.__module__:
            yield frame
        frame = frame.f_back
