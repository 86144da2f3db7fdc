"""Hands a verdict to the optimizers, each in the cheapest way that it understands."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surestep._torch.optimizers import failed_hook, is_step_observed, note_as_stepped, obeys_found_inf, step_unless
from surestep.distributed.ranks import Copies
from surestep.engine.statistics import Statistics
from surestep.kernels.interface import FIRST_FACTOR, SKIP
from surestep.optim.fused import FusedOptimizer, Measured
from surestep.runtime.readout import reads_are_free
from surestep.runtime.text import warn


def _takes_measured(optimizer: Optimizer) -> bool:
    """A subclass of ours may have replaced `step` by one without the argument."""
    return isinstance(optimizer, FusedOptimizer) and "measured" in inspect.signature(optimizer.step).parameters


def _has_our_step(optimizer: Optimizer) -> bool:
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(FusedOptimizer.step)


def _changes_gradients(factors: Tensor) -> bool:
    return not reads_are_free(factors.device) or factors.tolist()[FIRST_FACTOR:SKIP] != [1, 1]


class Updater:
    def __init__(self, optimizers: Sequence[Optimizer], max_norm: float) -> None:
        self._max_norm = max_norm
        self._ours: list[Any] = [optimizer for optimizer in optimizers if _takes_measured(optimizer)]
        self._others: list[Any] = [optimizer for optimizer in optimizers if optimizer not in self._ours]
        self._unchanged = [optimizer for optimizer in self._ours if _has_our_step(optimizer)]
        self.torn_by: str | None = None

    def skips_on_device(self) -> bool:
        return all(isinstance(optimizer, FusedOptimizer) or obeys_found_inf(optimizer) for optimizer in self._others)

    def may_lose_weights(self) -> bool:
        """Ours turn finite gradients into finite moves of about `lr`, so their weights need no further read."""
        for optimizer in self._ours:
            for group in optimizer.param_groups:
                if isinstance(rate := group["lr"], Tensor) or rate > 1:
                    return True
        return bool(self._others)

    def apply(
        self, statistics: Statistics, factors: Tensor, skipped: Tensor | None, copies: Copies | None
    ) -> BaseException | None:
        """Unscale, clip and step. `skipped` is for optimizers that skip on the device.

        An error from a hook after an optimizer's update is returned, to be raised once the step is complete.
        """
        late_error = None
        final = factors if skipped is None else None
        known = Measured(statistics.sums, self._max_norm, statistics.divisor, final, skipped, statistics.grads, copies)
        for optimizer in self._ours[1:]:
            optimizer.validate()
        for position, optimizer in enumerate(self._ours + self._others):
            is_ours = position < len(self._ours)
            try:
                if position == len(self._ours) and (skipped is not None or _changes_gradients(factors)):
                    # torch's fused optimizers could take a divisor, but only one that float32 can hold.
                    statistics.grads.scale_(factors)
                if optimizer in self._unchanged and not is_step_observed(optimizer):
                    note_as_stepped(optimizer)
                    optimizer.update(known)  # torch's wrapper around `step` takes a tenth of a small step.
                elif is_ours:
                    optimizer.step(measured=known)
                elif skipped is None:
                    optimizer.step()
                else:
                    step_unless(optimizer, skipped)
            except BaseException as error:
                if (hook := failed_hook(error, optimizer)) == "post":
                    late_error = late_error or error
                    continue
                if position or known.written or not (is_ours or hook == "pre"):
                    self.torn_by = f"{type(optimizer).__name__} raised {type(error).__name__}"
                    warn(self._torn_message())
                raise
        return late_error

    def _torn_message(self) -> str:
        return (
            f"The state is torn: {self.torn_by} half-way through an update, so some weights and optimizer state may "
            "have moved and others not. It can be neither trained nor saved. Call load() with a checkpoint to go on."
        )

    def refuse_torn_state(self) -> None:
        if self.torn_by is not None:
            raise RuntimeError(self._torn_message())

    def mend(self) -> None:
        """A whole state was loaded."""
        self.torn_by = None

    def ids_with_state(self) -> set[int]:
        return {id(param) for each in self._ours + self._others for param, state in each.state.items() if state}

    def drop_state(self, keep: set[int]) -> None:
        for optimizer in self._ours + self._others:
            for param in [param for param in optimizer.state if id(param) not in keep]:
                del optimizer.state[param]
