"""Notices a closure that is no function of the weights alone."""

import math
from collections.abc import Callable

import torch

from surestep.runtime.random_state import RandomState
from surestep.runtime.text import warn


class RandomDraws:
    """Whether torch's, NumPy's or Python's global random stream has moved since this was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._before = RandomState.capture(device)

    def __bool__(self) -> bool:
        before = self._before
        now = RandomState.capture(self._device)
        pairs = [(before.cpu, now.cpu), *((old, now.accelerators[key]) for key, old in before.accelerators.items())]
        moved = any(not torch.equal(old, new) for old, new in pairs)
        numpy_moved = before.numpy is not now.numpy and str(before.numpy) != str(now.numpy)
        return moved or before.python != now.python or numpy_moved


def warn_if_random(loss: float, evaluate_again: Callable[[], float], eps: float) -> float:
    """Evaluate again, warn if the loss differs, and return it. Shuffling or seeded draws do no harm."""
    again = evaluate_again()
    if not math.isclose(loss, again, rel_tol=min(1000 * eps, 0.01)):
        warn(
            f"The closure draws random numbers, and gave losses of {loss:.6g} and {again:.6g} at the same weights. A "
            "solver takes that noise for progress. Switch off dropout with model.eval() and draw samples outside the "
            "closure, or use TrainStep, which repeats the draws within a step."
        )
    return again
