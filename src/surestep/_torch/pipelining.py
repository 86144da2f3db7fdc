"""A pipeline stage that runs our callbacks. Importing torch's pipelining is slow, so this is loaded late."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed import pipelining

from surestep._torch.autograd import graph_behind

_INDIVISIBLE = ("CheckpointFunctionBackward", "CompiledFunctionBackward")


class Callbacks(NamedTuple):
    # From a stage's index, a micro-batch's index and what arrived: what to send on, or the loss to differentiate.
    forward: Callable[[int, int, Sequence[Tensor]], Any]
    after_backward: Callable[[], object]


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
    callbacks: Callbacks | None = None

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._micro_batch = fwd_chunk_id
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, *args: Tensor, **kwargs: Any) -> Any:
        assert self.callbacks is not None
        return self.callbacks.forward(self.stage_index, self._micro_batch, args)

    def backward_maybe_with_nosync(
        self, backward_type: str, bwd_kwargs: dict[str, Any], last_backward: bool = False
    ) -> Any:
        assert self.callbacks is not None
        if backward_type == "input" and not can_split_backward(bwd_kwargs["stage_output"], bwd_kwargs["input_values"]):
            backward_type = "full"
            if self.is_last:  # Given the loss in a tuple, a full backward would silently do nothing.
                bwd_kwargs = {**bwd_kwargs, "stage_output": bwd_kwargs["stage_output"][0]}
        grads, left_for_weights = super().backward_maybe_with_nosync(backward_type, bwd_kwargs, last_backward)
        self.callbacks.after_backward()
        return grads, left_for_weights or []
