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

    latest: tuple["Graph", list[tuple[Tensor, Tensor]], Results] | None = None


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
        raise RuntimeError(traced.SPARSE)
    return tensor.untyped_storage().data_ptr()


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
        self._copies_gradients = options["triton.cudagraphs"]  # A CUDA graph's next replay overwrites its outputs.

    def leaves(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [inputs[index] for index in self._leaves]

    def trial(self, inputs: Sequence[Any], device: torch.device) -> Trial:
        return Trial(lambda *copies: self._run_and_copy(copies), inputs, device)

    def _run_and_copy(self, inputs: Sequence[Any]) -> Results:
        """Run the graph for a trial, and see whether the compiler has let a gradient share its memory."""
        results = self._compiled(*inputs)[self._outputs :]
        users = collections.Counter(_memory(item) for item in (*inputs, *results) if isinstance(item, Tensor))
        self._copies_gradients |= any(users[_memory(grad)] > 1 for _, grad in self.gradients(inputs, results))
        return [result if result is None else result.clone() for result in results]

    def gradients(self, inputs: Sequence[Any], results: Results) -> list[tuple[Tensor, Tensor]]:
        """Pair the leaves that got a gradient with it."""
        found = zip(self._leaves, results[len(results) - len(self._leaves) :], strict=True)
        return [(inputs[index], grad) for index, grad in found if grad is not None]

    def __call__(self, *inputs: Any) -> Any:
        if self.forms is None:
            raise UncheckedGraph(self, inputs)
        outputs = self._compiled(*inputs)
        self.calls += 1
        results = outputs[self._outputs :]
        gradients = self.gradients(inputs, results)
        if self._copies_gradients:
            gradients = [(leaf, grad.clone()) for leaf, grad in gradients]
        self._slot.latest = self, gradients, results
        return outputs[: self._outputs]
