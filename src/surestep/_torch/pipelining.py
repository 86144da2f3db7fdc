"""A pipeline stage that runs our callbacks. Importing torch's pipelining is slow, so this is loaded late."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward, get_gradient_edge
from torch.distributed import pipelining

from surestep._torch.autograd import graph_behind
from surestep._torch.fsdp import is_fsdp

_INDIVISIBLE = ("CheckpointFunctionBackward", "CompiledFunctionBackward")


class Callbacks(Protocol):
    def forward(self, stage: int, part: int, arrived: Sequence[Tensor]) -> Any:
        """Return what to send on, or the loss to differentiate."""

    def backward(self, stage: int, part: int, run: Callable[[], None]) -> None:
        """Call `run`. If it is left out or raises, the stage before gets zeros."""

    def reduces_gradients(self) -> bool: ...


def can_split_backward(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether torch can run backward for the inputs and the weights apart. It fails if a weight is used twice."""
    users = graph_behind(outputs)
    if any(node.name() in _INDIVISIBLE for node in users):
        return False
    reached = [get_gradient_edge(tensor).node for tensor in inputs if tensor.requires_grad]
    for node in reached:
        reached += users.pop(node, ())
    return all(len(of_a_weight) < 2 for of_a_weight in users.values())


def _whole_backward(outputs: Any, grads: Sequence[Tensor | None] | None, inputs: Sequence[Tensor]) -> Any:
    """Like torch's, without the checks of its arguments, which cost a small stage a quarter. A loss has no `grads`."""
    pairs = [(outputs, torch.ones_like(outputs))] if grads is None else zip(outputs, grads, strict=True)
    if live := [(output, grad) for output, grad in pairs if output.requires_grad and grad is not None]:
        _engine_run_backward(*zip(*live, strict=True), False, False, (), allow_unreachable=True, accumulate_grad=True)
    found = tuple(tensor.grad for tensor in inputs)
    for tensor in inputs:
        tensor.grad = None
    return found, None


class Stage(pipelining.PipelineStage):
    callbacks: Callbacks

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
        inputs, results = bwd_kwargs.get("input_values", ()), list[Any]()
        if backward_type == "input" and not can_split_backward(bwd_kwargs["stage_output"], inputs):
            backward_type = "full"
            if self.is_last:  # Given the loss in a tuple, a full backward would silently do nothing.
                bwd_kwargs = {**bwd_kwargs, "stage_output": bwd_kwargs["stage_output"][0]}
        if backward_type == "full" and not is_fsdp(self.submod):
            run = functools.partial(_whole_backward, bwd_kwargs["stage_output"], bwd_kwargs["output_grads"], inputs)
        else:
            run = functools.partial(super().backward_maybe_with_nosync, backward_type, bwd_kwargs, last_backward)
        self.callbacks.backward(self.stage_index, self._micro_batch, lambda: results.extend(run()))
        if not results:
            return tuple(torch.zeros_like(tensor) if tensor.requires_grad else None for tensor in inputs), []
        return results[0], results[1] or []

    def perform_reduce_grad(self, *args: Any, **kwargs: Any) -> None:
        if self.callbacks.reduces_gradients():
            super().perform_reduce_grad(*args, **kwargs)


class Link(Protocol):
    """A stage's connection to one of its neighbours."""

    def post(self, tensors: Sequence[Tensor]) -> None: ...

    def take(self) -> list[Tensor]: ...


class LinkedStage(Stage):
    """Moves its own tensors, and takes only the order of the work from the schedule."""

    def link(self, before: Link | None, after: Link | None) -> None:
        self._before, self._after = before, after
        self._forwarded: dict[int, tuple[list[Tensor], Any]] = {}
        self._postponed: dict[int, tuple[str, dict[str, Any]]] = {}

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        inputs = [] if self._before is None else self._before.take()
        for tensor in inputs:
            tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
        outputs = self.callbacks.forward(self.stage_index, fwd_chunk_id, inputs)
        if self._after is not None:
            self._after.post(outputs)
        if self.has_backward:
            self._forwarded[fwd_chunk_id] = inputs, outputs
        return outputs

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        if not self.has_backward:
            return
        self._micro_batch, (inputs, outputs) = bwd_chunk_id, self._forwarded.pop(bwd_chunk_id)
        if self._after is None:
            outputs, grads = outputs if full_backward else (outputs,), None
        else:
            outputs, grads = [tensor for tensor in outputs if tensor.requires_grad], self._after.take()
        work = {"stage_output": outputs, "output_grads": grads, "input_values": inputs}
        if self._before is None and not full_backward:
            self._postponed[bwd_chunk_id] = "full", work
            return
        found, for_weights = self.backward_maybe_with_nosync("full" if full_backward else "input", work, last_backward)
        if not full_backward:
            self._postponed[bwd_chunk_id] = "weight", {"stage_output": outputs, "param_groups": for_weights}
        if self._before is not None:
            pairs = zip(inputs, found, strict=True)
            self._before.post([torch.zeros_like(x) if grad is None else grad for x, grad in pairs if x.requires_grad])

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        self._micro_batch = bwd_chunk_id
        self.backward_maybe_with_nosync(*self._postponed.pop(bwd_chunk_id), last_backward)

    def get_fwd_recv_ops(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    get_fwd_send_ops = get_bwd_recv_ops = get_bwd_send_ops = get_fwd_recv_ops
