"""One compiled graph: Dynamo's forward, with the backward added."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

import surestep._torch.compiler as compiler
from surestep.loss.form import Form
from surestep.steps.compiling import traced
from surestep.steps.compiling.trial import Results, Trial


def inductor_options(device: torch.device, *, cuda_graphs: bool = False) -> dict[str, Any]:
    return {
        "fallback_random": True,  # Dropout draws what it would in eager execution, so replays and checks agree.
        "cpp_wrapper": device.type == "cpu",
        "triton.cudagraphs": cuda_graphs,
    }


class Unchecked(Exception):
    """Leaves Dynamo's code before it has repeated the loss function's writes to Python objects."""

    def __init__(self, graph: "Graph", inputs: Sequence[Any]) -> None:
        self.graph, self.inputs = graph, inputs


@dataclasses.dataclass
class Mailbox:
    """Where a graph leaves the results that Dynamo does not know of."""

    latest: tuple["Graph", list[Tensor], Results] | None = None


def _add_backward(module: fx.GraphModule, leaves: Sequence[int]) -> int:
    """Let the graph return all that `differentiate` gives for these inputs. Return how many outputs it had."""
    graph = module.graph
    inputs, (output,) = graph.find_nodes(op="placeholder"), graph.find_nodes(op="output")
    (call,) = graph.find_nodes(op="call_function", target=traced.differentiate)
    call.args = (*call.args[:-1], [inputs[index] for index in leaves])
    with graph.inserting_before(output):
        # A tensor that the loss function stores must not ask for a second backward.
        own = [
            graph.call_method("detach", (node,)) if getattr(node.meta.get("example_value"), "grad_fn", None) else node
            for node in output.args[0]
        ]
        count = traced.PER_TERM * len(call.args[0]) + len(leaves)
        output.args = ((*own, *(graph.call_function(operator.getitem, (call, index)) for index in range(count))),)
    module.recompile()
    return len(own)


class Graph:
    """Dynamo calls this in place of its own graph."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any], box: Mailbox) -> None:
        self._leaves = [index for index, item in enumerate(inputs) if isinstance(item, Tensor) and item.requires_grad]
        self._outputs, self._box = _add_backward(module, self._leaves), box
        options = options | compiler.cacheable(traced.differentiate)
        self._compiled: Callable[..., Any] = compiler.inductor(module, inputs, options)
        self.calls = 0
        # What the check against eager execution has shown.
        self.forms: list[Form] | None = None
        self.counts_labels = self.has_plain_gradients = False

    def leaves(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [inputs[index] for index in self._leaves]

    def trial(self, inputs: Sequence[Any], device: torch.device) -> Trial:
        return Trial(lambda *copies: self._run_and_copy(copies), inputs, device)

    def _run_and_copy(self, inputs: Sequence[Any]) -> Results:
        results = self._compiled(*inputs)[self._outputs :]
        gradients, leaves = results[len(results) - len(self._leaves) :], self.leaves(inputs)
        pairs = [(leaf, grad) for leaf, grad in zip(leaves, gradients, strict=True) if grad is not None]
        tensors = [item for item in (*inputs, *results) if isinstance(item, Tensor)]
        memory = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()]
        self.has_plain_gradients = len(set(memory)) == len(memory) and all(
            (grad.dtype, grad.stride()) == (leaf.dtype, leaf.stride())
            or (grad.is_contiguous() and leaf.is_contiguous())
            for leaf, grad in pairs
        )
        return [result if result is None else result.clone() for result in results]

    def __call__(self, *inputs: Any) -> Any:
        if self.forms is None:
            raise Unchecked(self, inputs)
        outputs = self._compiled(*inputs)
        self.calls += 1
        self._box.latest = self, self.leaves(inputs), outputs[self._outputs :]
        return outputs[: self._outputs]
