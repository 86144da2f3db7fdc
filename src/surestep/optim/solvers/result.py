"""How a step ended."""

import enum
from dataclasses import dataclass


class Status(str, enum.Enum):
    """Why a step stopped. Each member equals its value: `result.status == "converged"`."""

    CONVERGED = "converged"
    """The loss was seen to rise on all sides, or is zero. Or a given tolerance was met, which the message then says."""
    BUDGET_SPENT = "budget_spent"
    """`max_iter` or `max_eval` was reached. Another step goes on from here."""
    STALLED = "stalled"
    """No lower loss can be found, but this was not shown to be a minimum. The message names the cause."""
    INTERRUPTED = "interrupted"
    """The closure raised. The weights are at the last accepted point."""

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Result:
    """The outcome of one call of `step`.

    Attributes:
        loss: The loss at the weights that the step left.
        iterations: The moves that the step made.
        evaluations: Its calls of the closure.
        status: Why it stopped.
        message: The same in words, with a remedy if there is one.
    """

    loss: float
    iterations: int
    evaluations: int
    status: Status
    message: str
