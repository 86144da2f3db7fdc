"""A pipeline stage that runs our callbacks. Importing torch's pipelining is slow, so this is loaded late."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed import pipelining

from surestep._torch.autograd import graph_behind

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
        run = super().backward_maybe_with_nosync
        self.callbacks.backward(
            self.stage_index, self._micro_batch, lambda: results.extend(run(backward_type, bwd_kwargs, last_backward))
        )
        if not results:
            return tuple(torch.zeros_like(tensor) if tensor.requires_grad else None for tensor in inputs), []
        return results[0], results[1] or []

    def perform_reduce_grad(self, *args: Any, **kwargs: Any) -> None:
        if self.callbacks.reduces_gradients():
            super().perform_reduce_grad(*args, **kwargs)


class EagerStage(Stage):
    """Starts its own transfers, each as early as it can be, and leaves the schedule none to wait for.

    gloo moves a message only once the receiver has asked for it. A schedule asks when it needs it, and so waits for a
    round trip. NCCL has no tags, and needs the schedule's order.
    """

    def begin_transfers(self, start: Callable[[Sequence[Any], int], list[Any]]) -> None:
        """`start` takes torch's transfers and their channel, and returns the work to wait for."""
        self._start = start
        self._arrivals: dict[int, list[Any]] = {}
        self._departures: list[Any] = []

    def finish_transfers(self) -> None:
        while self._departures:
            self._departures.pop().wait()

    def _channel(self, receiver: int, part: int, is_gradient: bool) -> int:
        return 2 * (part * self.num_stages + receiver) + is_gradient

    def _ask(self, transfers: Sequence[Any], part: int, is_gradient: bool) -> None:
        channel = self._channel(self.stage_index, part, is_gradient)
        self._arrivals[channel] = self._start(transfers, channel)

    def _wait(self, part: int, is_gradient: bool) -> None:
        for work in self._arrivals.pop(self._channel(self.stage_index, part, is_gradient), ()):
            work.wait()

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        if fwd_chunk_id == 0 and not self.is_first:
            for part in range(len(self.args_recv_info)):
                self._ask(super().get_fwd_recv_ops(part), part, False)
        self._wait(fwd_chunk_id, False)
        output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        if not self.is_last:
            channel = self._channel(self.stage_index + 1, fwd_chunk_id, False)
            self._departures += self._start(super().get_fwd_send_ops(fwd_chunk_id), channel)
            self._ask(super().get_bwd_recv_ops(fwd_chunk_id), fwd_chunk_id, True)
        return output

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self._wait(bwd_chunk_id, True)
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
        if not self.is_first:
            channel = self._channel(self.stage_index - 1, bwd_chunk_id, True)
            self._departures += self._start(super().get_bwd_send_ops(bwd_chunk_id), channel)

    def get_fwd_recv_ops(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    get_fwd_send_ops = get_bwd_recv_ops = get_bwd_send_ops = get_fwd_recv_ops
