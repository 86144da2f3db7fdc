"""The loud stop."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from surestep.guard.explanation import Explanation
from surestep.runtime.text import listing

# The keys are what the log calls a skip's cause.
CAUSES = {
    "loss": "the loss was non-finite",
    "gradient": "gradients were non-finite",
    "buffer": "a buffer turned non-finite",
    "update": "the optimizer made the weights non-finite",
    "spike": "the gradient norm spiked",
    "empty": "the batch counted nothing",
}
_REMEDIES = {
    "update": 'Use surestep.LBFGS, or line_search_fn="strong_wolfe".',
    "spike": "Raise spike_threshold, or lower the learning rate.",
    "empty": "Check the labels and masks of these batches.",
}


class DivergenceError(RuntimeError):
    """Training cannot go on: too many steps in a row were skipped, or `save` found non-finite state.

    Attributes:
        step: The first bad step, counted from 1; None when raised by `save` for non-finite state.
        cause: Why it was bad: "loss", "gradient", "buffer", "update", "spike", "empty", or "state" from `save`.
        parameters: Names of the parameters or buffers involved.
        explanation: What `explain()` found, if a step overflowed.
    """

    def __init__(
        self,
        message: str,
        step: int | None = None,
        cause: str | None = None,
        parameters: Sequence[str] = (),
        explanation: Explanation | None = None,
    ) -> None:
        super().__init__(message)
        self.step, self.cause, self.parameters, self.explanation = step, cause, list(parameters), explanation


@dataclasses.dataclass
class Streak:
    """Skipped steps in a row. Only `counted` of them count towards `max_skips`."""

    first_step: int
    cause: str
    names: list[str]
    length: int = 0
    counted: int = 0
    overflowed: bool = False

    KEYS: ClassVar = {key: key for key in ("first_step", "cause", "names", "length", "counted", "overflowed")}

    def error(self, max_skips: int | None, names: Sequence[str], explanation: Explanation | None) -> DivergenceError:
        lines = [
            f"{self.length} step{'s in a row were' if self.length > 1 else ' was'} skipped (max_skips={max_skips}). "
            f"The first bad step was step {self.first_step}: {CAUSES[self.cause]}."
        ]
        if names:
            lines.append(f"{'Largest gradients' if self.cause == 'spike' else 'Involved'}: {listing(names)}.")
        if explanation is not None:
            lines.append(str(explanation))
        if self.cause in _REMEDIES:
            lines.append(_REMEDIES[self.cause])
        lines.append("The weights are those from before these steps.")
        return DivergenceError("\n".join(lines), self.first_step, self.cause, names, explanation)
