"""Decides whether a graph that Dynamo has traced is worth compiling."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

import surestep._torch.compiler as compiler
from surestep.calculus.derivatives import from_graph
from surestep.steps.compiling import traced
from surestep.steps.compiling.graph import Graph, ResultSlot, inductor_options
from surestep.steps.compiling.notices import MOST_GRAPHS, Notices

# So many graphs that differ only in their constants, each soon replaced, mean that there will be no end of them.
_MOST_LOOKALIKES = 2
_SHORT_LIFE = 100
_NUMBER = re.compile(r"-?\b\d[\d.]*(e[+-]?\d+)?")


class Backend:
    """The `torch.compile` backend, which turns each of Dynamo's traces into a `Graph` or refuses it.

    Dynamo keeps this for as long as the graphs, so it holds nothing of the step.
    """

    def __init__(self, notices: Notices, cuda_graphs: bool) -> None:
        self._notices = notices
        self._cuda_graphs = cuda_graphs
        self.function = compiler.with_own_cache(traced.graph)
        self.slot = ResultSlot()
        self.device = torch.device("cpu")
        self.varying: set[str] = set()
        self._graphs: list[tuple[Any, Graph]] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        varying = compiler.varying_numbers(self.function)
        if not self.varying >= varying:
            self.varying |= varying
            raise RuntimeError("The trace must be repeated, with more numbers as inputs")
        if compiler.differentiates_custom_function(module, from_graph):
            raise RuntimeError(
                "The compiler cannot take a custom autograd.Function's second derivative. Write it in torch operations"
            )
        layouts = [
            (item.shape, item.stride(), item.dtype, item.requires_grad) for item in inputs if isinstance(item, Tensor)
        ]
        kind = layouts, _NUMBER.sub("", module.code)
        if sum(other == kind and graph.calls < _SHORT_LIFE for other, graph in self._graphs) >= _MOST_LOOKALIKES:
            raise RuntimeError(
                "A Python value that the loss reads keeps changing, and each value needs a graph of its own. Compute "
                "the final number outside the loss, or keep it in a tensor. Instead of appending to a list, return "
                "metrics"
            )
        if len(self._graphs) == MOST_GRAPHS:
            raise RuntimeError(f"The step needs more than {MOST_GRAPHS} graphs. TORCH_LOGS=recompiles shows why")
        self._notices.compiling("the step again, since an input has changed" if self._graphs else "the step")
        graph = Graph(module, inputs, inductor_options(self.device, cuda_graphs=self._cuda_graphs), self.slot)
        self._graphs.append((kind, graph))
        return graph.__call__
