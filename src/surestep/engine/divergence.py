"""The loud stop."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from surestep.engine.explanation import CAUSES, Explanation
from surestep.runtime.text import listing

_REMEDIES = {
    "update": 'Use surestep.LBFGS, or line_search_fn="strong_wolfe".',
    "spike": "Lower the learning rate, or raise spike_threshold if you have set it. Otherwise pass max_grad_norm.",
    "empty": "Check the labels and masks of these batches.",
}


class DivergenceError(RuntimeError):
    """Training cannot go on: too many skips in a row, weights lost in an update, recurring damage, or a refused `save`.

    Attributes:
        message: What happened, and the remedy.
        step: The first bad step, counted from 1; None when raised by `save` for non-finite state.
        cause: "loss", "gradient", "buffer", "update", "weights", "spike", "empty", "damage" after repeated rollbacks,
            or "state" in `save`.
        parameters: Names of the parameters or buffers involved.
        explanation: What `explain()` found, if a step overflowed or spiked.
        rows: The rows that it blames, in the latest of those steps.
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
        self.message = message
        self.step = step
        self.cause = cause
        self.rows = None if explanation is None else explanation.rows
        self.parameters = list(parameters)
        self.explanation = explanation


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

    def error(
        self, max_skips: int | None, names: Sequence[str], spoiled: Sequence[str], explanation: Explanation | None
    ) -> DivergenceError:
        """`names` are those involved in the first bad step, and `spoiled` the parameters that hold NaN now."""
        if self.cause == "weights":
            message = (
                f"The update of step {self.first_step} made these weights non-finite, and they are lost: "
                f"{listing(names)}. Its gradients were finite, so look at the optimizer: its learning rate, an eps of "
                "zero, or float16 weights. Load the previous checkpoint."
            )
            return DivergenceError(message, self.first_step, self.cause, names)
        lines = [
            f"{self.length} step{'s in a row were' if self.length > 1 else ' was'} skipped (max_skips={max_skips}). "
            f"The first bad step was step {self.first_step}: {CAUSES[self.cause]}."
        ]
        if names:
            lines.append(f"{'Largest gradients' if self.cause == 'spike' else 'Involved'}: {listing(names)}.")
        if explanation is not None and (explanation.cause is None or explanation.reproduced):
            lines.append(str(explanation))
        if self.cause in _REMEDIES:
            lines.append(_REMEDIES[self.cause])
        if spoiled:
            lines.append(f"These weights hold NaN, which no update put there: {listing(spoiled)}. Load a checkpoint.")
        else:
            lines.append("The weights are those from before these steps.")
        return DivergenceError("\n".join(lines), self.first_step, self.cause, names, explanation)
