"""A pipeline stage that runs our callbacks. Importing torch's pipelining is slow, so this is loaded late."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed import pipelining

from surestep._torch.autograd import graph_behind
from surestep._torch.features import Feature

_feature = Feature("PipelineStep")
_INDIVISIBLE = ("CheckpointFunctionBackward", "CompiledFunctionBackward")
_OVERRIDDEN = (
    "forward_one_chunk",
    "backward_one_chunk",
    "backward_weight_one_chunk",
    "forward_maybe_with_nosync",
    "backward_maybe_with_nosync",
    "perform_reduce_grad",
)


class Callbacks(Protocol):
    def forward(self, stage: int, micro_batch: int, arrived: Sequence[Tensor], /) -> Any:
        """Return what to send on, or the loss to differentiate."""

    def backward(self, stage: int, micro_batch: int, run: Callable[[], None], /) -> None:
        """Call `run`. If it is left out or raises, the stage before gets zeros."""

    def reduces_gradients(self) -> bool: ...


def can_split_backward(outputs: Sequence[Tensor | GradientEdge | None], inputs: Sequence[Tensor]) -> bool:
    """Whether torch can run backward for the inputs and the weights apart. It fails if a weight is used twice."""
    users = graph_behind([output for output in outputs if output is not None])
    if any(node.name() in _INDIVISIBLE for node in users):
        return False
    reached = [get_gradient_edge(tensor).node for tensor in inputs if tensor.requires_grad]
    if not all(node in users for node in reached):  # torch 2.11 refuses an unused input.
        return False
    for node in reached:
        reached += users.pop(node, ())
    return all(len(of_a_weight) < 2 for of_a_weight in users.values())


def _gradient_to_send(arrived: Tensor, grad: Tensor | None) -> Tensor | None:
    """The stage before waits for a gradient even if this one has failed, or has not used the tensor."""
    return torch.zeros_like(arrived) if grad is None and arrived.requires_grad else grad


class Stage(pipelining.PipelineStage):
    callbacks: Callbacks
    _is_reducing = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _feature.require(pipelining.PipelineStage, *_OVERRIDDEN)
        super().__init__(*args, **kwargs)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._micro_batch = fwd_chunk_id
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._micro_batch = bwd_chunk_id
        return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._micro_batch = bwd_chunk_id
        return super().backward_weight_one_chunk(bwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, *args: Tensor, **kwargs: Any) -> Any:
        return self.callbacks.forward(self.stage_index, self._micro_batch, args)

    def backward_maybe_with_nosync(
        self, backward_type: str, bwd_kwargs: dict[str, Any], last_backward: bool = False
    ) -> Any:
        inputs = bwd_kwargs.get("input_values", ())
        results = list[Any]()
        if backward_type == "input" and not can_split_backward(bwd_kwargs["stage_output"], inputs):
            backward_type = "full"
            if self.is_last:  # Given the loss in a tuple, a full backward would silently do nothing.
                bwd_kwargs = {**bwd_kwargs, "stage_output": bwd_kwargs["stage_output"][0]}
        run = functools.partial(super().backward_maybe_with_nosync, backward_type, bwd_kwargs, last_backward)
        self.callbacks.backward(self.stage_index, self._micro_batch, lambda: results.extend(run()))
        grads, for_weights = results or ((), None)
        sent = tuple(map(_gradient_to_send, inputs, itertools.chain(grads or (), itertools.repeat(None))))
        return sent, for_weights or []

    def perform_reduce_grad(self, *args: Any, **kwargs: Any) -> None:
        if self.callbacks.reduces_gradients():
            super().perform_reduce_grad(*args, **kwargs)

    # From torch 2.16 on, schedules of several stages reduce an FSDP2 stage's gradients in these two halves.
    def start_gradient_reduction(self) -> None:
        self._is_reducing = self.callbacks.reduces_gradients()
        if self._is_reducing:
            super().start_gradient_reduction()  # type: ignore[misc]

    def wait_for_gradient_reduction(self, *args: Any, **kwargs: Any) -> None:
        if self._is_reducing:
            super().wait_for_gradient_reduction(*args, **kwargs)  # type: ignore[misc]
