"""Dynamo cannot trace an input that starts to require gradients, so we switch that on just before the graph runs."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.variables import TensorVariable, builtin
from torch.utils._pytree import tree_leaves


def _is_unused(variable: Any) -> bool:
    """What was computed from the tensor so far must stay without a gradient."""
    values = (user.meta.get("example_value") for user in variable.as_proxy().node.users)
    return not any(tensor.is_floating_point() for tensor in tree_leaves(list(values)) if isinstance(tensor, Tensor))


class GradientInputs:
    """`sources` are Dynamo's paths from a function's arguments and globals to the tensors that it switches on."""

    def __init__(self, function: Any) -> None:
        self._scope = {**_get_closure_vars(), "G": function.__globals__}
        self.sources: dict[str, types.CodeType] = {}

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Note the inputs at which a trace stops, and read `x.requires_grad = True` as `x.requires_grad_()`."""
        method, owner = TensorVariable.method_requires_grad_, getattr(builtin, "SetAttrBuiltinVariable", None)

        def requires_grad_(variable: Any, tracer: Any, requires_grad: Any = True) -> Any:
            is_input = variable.source and not variable.requires_grad and variable.class_type is not nn.Parameter
            if is_input and (requires_grad is True or requires_grad.as_python_constant()) and _is_unused(variable):
                self.sources[variable.source.name] = compile(variable.source.name, "<path>", "eval")
            return method(variable, tracer, requires_grad)

        def set_attribute(caller: Any, tracer: Any, holder: Any, name: Any, value: Any) -> Any:
            if isinstance(holder, TensorVariable) and getattr(name, "value", None) == "requires_grad":
                return requires_grad_(holder, tracer, value)
            return usual(caller, tracer, holder, name, value)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(TensorVariable, "method_requires_grad_", requires_grad_))
            if hasattr(owner, "_call_setattr"):
                usual = owner._call_setattr  # type: ignore[union-attr]
                stack.enter_context(mock.patch.object(owner, "_call_setattr", set_attribute))
            yield

    def switch_on(self, **arguments: Any) -> list[Tensor]:
        """Return the tensors that now require gradients, and did not."""
        switched = []
        for path in self.sources.values():
            with contextlib.suppress(LookupError, AttributeError, TypeError, RuntimeError):  # Another kind of batch.
                tensor = eval(path, self._scope, {"L": arguments})  # As Dynamo's guards do.
                if isinstance(tensor, Tensor) and not tensor.requires_grad:
                    switched.append(tensor.requires_grad_())
        return switched
