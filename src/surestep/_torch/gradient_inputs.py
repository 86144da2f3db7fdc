"""Dynamo cannot trace an input that starts to require gradients, so we switch that on just before the graph runs.

A search finds these inputs: a trace under a torch function mode, which never runs. An eager call would show them too,
but only after it had changed the state from which the graph's first call must start.
"""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surestep._torch.compiler import COMPILING, with_own_cache
from surestep._torch.features import UnsupportedTorch

with COMPILING.importing():
    from torch._dynamo.comptime import comptime
    from torch._dynamo.guards import _get_closure_vars
    from torch._dynamo.variables import builtin
    from torch.utils._pytree import tree_leaves


@COMPILING
def _path_to_input(context: Any) -> str | None:
    """Return None unless the watched tensor is an unused input. What was computed from it must get no gradient."""
    node = context.get_local("tensor").as_proxy().node
    values = tree_leaves([user.meta.get("example_value") for user in node.users])
    is_used = any(isinstance(value, Tensor) and value.is_floating_point() for value in values)
    return None if is_used or node.op != "placeholder" else node.meta["grapharg"].source.name


def _watch(note: Callable[[Any], None]) -> TorchFunctionMode:
    """Return a mode that shows `note` the trace's state where a tensor starts to require gradients."""

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if func is Tensor.requires_grad_:
                tensor = args[0]
                is_wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
                if is_wanted and not tensor.requires_grad and not isinstance(tensor, nn.Parameter):
                    comptime(note)
            return func(*args, **kwargs)

    return Watch()


def _no_graph(*_: Any) -> NoReturn:
    raise RuntimeError("A search makes no graph")


@contextlib.contextmanager
def assignments_as_calls() -> Iterator[None]:
    """Read `x.requires_grad = True` as `x.requires_grad_()`.

    Dynamo refuses the assignment even where it changes nothing, and shows it to no mode, so only a patch reaches it.
    """
    owner: Any = getattr(builtin, "SetAttrBuiltinVariable", None)
    if owner is None:  # The step then names the call as the remedy.
        yield
        return
    usual = owner.call_function

    def call_function(setter: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 3 and getattr(args[1], "value", None) == "requires_grad" and args[0].is_tensor():
            return args[0].call_method(tracer, "requires_grad_", [args[2]], {})
        return usual(setter, tracer, args, kwargs)

    with mock.patch.object(owner, "call_function", call_function):
        yield


class GradientInputs:
    """`sources` are Dynamo's paths from a function's arguments and globals to the tensors that it switches on."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._scope = {**_get_closure_vars(), "G": function.__globals__}
        self.sources: dict[str, types.CodeType] = {}

    @contextlib.contextmanager
    def searching_if_stopped(self, arguments: Sequence[Any]) -> Iterator[None]:
        """Around a trace of the function. If that stops at an input, note which."""
        try:
            yield
        except Exception as error:
            if "requires_grad" in str(error):
                self._search(arguments)
            raise

    def _search(self, arguments: Sequence[Any]) -> None:
        changes: list[UnsupportedTorch] = []

        def note(context: Any) -> None:
            try:
                if path := _path_to_input(context):
                    self.sources[path] = compile(path, "<path>", "eval")
            except UnsupportedTorch as error:
                changes.append(error)

        search = torch.compile(with_own_cache(self._function), backend=_no_graph, fullgraph=True)
        with contextlib.suppress(Exception), _watch(note):  # Every search ends in an error of Dynamo's.
            search(*arguments)
        if changes:
            raise changes[0]

    def switch_on(self, **arguments: Any) -> list[Tensor]:
        """Return the tensors that now require gradients, and did not."""
        switched = []
        for path in self.sources.values():
            try:
                tensor = eval(path, self._scope, {"L": arguments})  # As Dynamo's guards do.
                if isinstance(tensor, Tensor) and not tensor.requires_grad:
                    switched.append(tensor.requires_grad_())
            except (LookupError, AttributeError, TypeError, RuntimeError):  # Another kind of batch.
                continue
        return switched
