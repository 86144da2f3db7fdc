"""One compiled graph: Dynamo's forward, with the backward added."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

import surestep._torch.compiler as compiler
from surestep.calculus.derivatives import from_graph
from surestep.loss.form import Form
from surestep.steps.compiling import traced
from surestep.steps.compiling.trial import Results, Trial


def inductor_options(device: torch.device, *, cuda_graphs: bool = False) -> dict[str, Any]:
    return {
        "fallback_random": True,  # Dropout draws what it would in eager execution, so replays and checks agree.
        "cpp_wrapper": device.type == "cpu",
        "triton.cudagraphs": cuda_graphs,
    }


class UncheckedGraph(Exception):
    """Raised when a graph is called before it has been compared with eager execution.

    It leaves Dynamo's code before that has repeated the loss function's writes to Python objects.
    """

    def __init__(self, graph: "Graph", inputs: Sequence[Any]) -> None:
        self.graph = graph
        self.inputs = inputs


@dataclasses.dataclass
class ResultSlot:
    """Where a graph leaves the results that Dynamo does not know of."""

    latest: tuple["Graph", list[Tensor], Results] | None = None


def _add_backward(module: fx.GraphModule, leaves: Sequence[int]) -> int:
    """Let the graph return all that `differentiate` gives for these inputs. Return how many outputs it had."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    (output,) = graph.find_nodes(op="output")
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


def _memory(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        raise RuntimeError("A graph cannot hold sparse tensors or gradients")
    return tensor.untyped_storage().data_ptr()


def _is_laid_out_alike(leaf: Tensor, grad: Tensor) -> bool:
    return grad.dtype == leaf.dtype and (
        grad.stride() == leaf.stride() or (grad.is_contiguous() and leaf.is_contiguous())
    )


class Graph:
    """A forward and backward compiled by Inductor, which Dynamo calls in place of its own graph."""

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any], slot: ResultSlot
    ) -> None:
        self._leaves = [index for index, item in enumerate(inputs) if isinstance(item, Tensor) and item.requires_grad]
        self._outputs = _add_backward(module, self._leaves)
        self._slot = slot
        options = options | compiler.cacheable(traced.differentiate, from_graph)
        self._compiled: Callable[..., Any] = compiler.inductor(module, inputs, options)
        self.calls = 0
        # What the check against eager execution has shown.
        self.forms: list[Form] | None = None
        self.counts_labels = False
        # The results that cannot be a `.grad` as they are, by their position from the end.
        self._to_copy: list[int] = []
        self._reuses_outputs = options["triton.cudagraphs"]

    def leaves(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [inputs[index] for index in self._leaves]

    def trial(self, inputs: Sequence[Any], device: torch.device) -> Trial:
        return Trial(lambda *copies: self._run_and_copy(copies), inputs, device)

    def _run_and_copy(self, inputs: Sequence[Any]) -> Results:
        """Run the graph for a trial, and find out which gradients will need a copy on every call."""
        results = self._compiled(*inputs)[self._outputs :]
        leaves = self.leaves(inputs)
        tensors = [item for item in (*inputs, *results) if isinstance(item, Tensor)]
        users = collections.Counter(map(_memory, tensors))
        self._to_copy = [
            index
            for index in range(-len(leaves), 0)
            if (grad := results[index]) is not None
            and (self._reuses_outputs or users[_memory(grad)] > 1 or not _is_laid_out_alike(leaves[index], grad))
        ]
        return self._with_own_gradients([result if result is None else result.clone() for result in results], leaves)

    def _with_own_gradients(self, results: Results, leaves: Sequence[Tensor]) -> Results:
        owned: list[Any] = list(results)
        for index in self._to_copy:
            owned[index] = torch.empty_like(leaves[index]).copy_(owned[index])
        return owned

    def __call__(self, *inputs: Any) -> Any:
        if self.forms is None:
            raise UncheckedGraph(self, inputs)
        outputs = self._compiled(*inputs)
        leaves = self.leaves(inputs)
        self.calls += 1
        self._slot.latest = self, leaves, self._with_own_gradients(outputs[self._outputs :], leaves)
        return outputs[: self._outputs]
