"""An exponential moving average of the trained weights, which can stand in for them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from surestep._torch.tensors import local_shard
from surestep.checkpoint.matching import mismatch
from surestep.checkpoint.names import Names
from surestep.distributed.dtensors import sharded_like
from surestep.kernels import TensorList, Update, compute_dtype
from surestep.kernels.rules import AVERAGE, Options
from surestep.optim import state as states
from surestep.runtime.interrupts import uninterrupted

_OWNER = "The average"
NOT_SAVED = "The checkpoint has no average of the weights, so the average starts at the loaded ones."


class Average:
    """A weight's average starts at its value before its first update. A frozen one needs none."""

    def __init__(self, decay: float) -> None:
        self._options = Options(0.0, float(decay))
        self.states: dict[Tensor, states.State] = {}
        self._update: Update | None = None
        self.is_swapped_in = False

    def include(self, params: Sequence[Tensor]) -> None:
        """Do all that can fail before the weights move."""
        for param in params:
            if param.requires_grad and param not in self.states:
                self.states[param] = {"average": _widened(param)}
        if self.states:
            self._bound().unbind()

    def _bound(self) -> Update:
        params, found = list(self.states), list(self.states.values())
        listed = TensorList(params)  # The rule reads no gradient.
        if self._update is None or not self._update.rebind(AVERAGE, params, listed, found):
            for param, state in self.states.items():
                states.prepare(_OWNER, AVERAGE, param, state, None)
            self._update = Update(AVERAGE, params, listed, found)
        return self._update

    def update(self, skipping: Tensor | None) -> None:
        """`skipping` is a verdict that may say skip."""
        if self.states:
            self._bound().apply(self._options, skipping)

    def tensors(self, names: Names) -> dict[str, Tensor]:
        """Return the averages by their weights' names."""
        return {
            name: self.states[param]["average"] if param in self.states else _widened(param)
            for name, param in names.trained().items()
            if param.requires_grad or param in self.states
        }

    def matched(self, saved: Mapping[str, Tensor], names: Names) -> dict[Tensor, states.State]:
        """Return what `take` needs to go on from saved averages. Those that are missing start afresh."""
        found = {}
        for name, param in names.trained().items():
            if name in saved:
                if getattr(saved[name], "shape", None) != param.shape:
                    raise mismatch(f"the average of {name} has another shape")
                found[param] = states.loaded(_OWNER, (AVERAGE,), param, {"average": sharded_like(saved[name], param)})
        return found

    def take(self, matched: dict[Tensor, states.State]) -> None:
        self.states = matched

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        if self.is_swapped_in:
            yield
            return
        kept = [local_shard(param).detach().clone() for param in self.states]
        try:
            self._fill([local_shard(state["average"]) for state in self.states.values()], is_average=True)
            yield
        finally:
            self._fill(kept, is_average=False)

    @uninterrupted
    def _fill(self, values: Sequence[Tensor], *, is_average: bool) -> None:
        for param, value in zip(self.states, values, strict=True):  # `.data` leaves the version counters alone.
            local_shard(param).data.copy_(value)
        self.is_swapped_in = is_average
        torch.clear_autocast_cache()


def _widened(param: Tensor) -> Tensor:
    return param.detach().to(compute_dtype(param.dtype), copy=True)
