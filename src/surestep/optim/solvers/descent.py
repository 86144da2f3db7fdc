"""The iterations of one step, for every solver: a search moves the weights, and one rule says when to stop."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from surestep.optim.solvers.flat import largest
from surestep.optim.solvers.minimum.certificate import MESSAGES, certify
from surestep.optim.solvers.minimum.probe import OutOfBudget, Probe, Sample
from surestep.optim.solvers.minimum.scales import Scales, measure_scales
from surestep.optim.solvers.result import Status

_PLAIN_SIZES = 1e3  # Weights between its inverse and it are held to the tolerances as they are given.
_ONLY_A_TOLERANCE = (
    "Only a tolerance was met, so this may not be a minimum: {}. Tolerances are absolute, and depend on your units. "
    "Leave them out to go on to a minimum that is checked."
)

# An iteration may find that other units could help, that no lower loss can be found, or that little has changed.
Event = Literal["slow", "stuck", "within_tolerance"]
Stop = tuple[Status, str]


class Search(abc.ABC):
    """Looks for a lower loss, along the directions of its own model. It is at its last accepted point at all times."""

    is_sum_of_squares: ClassVar[bool]
    precision: torch.finfo  # of the coarsest dtype
    point: Any  # It has a `loss`.
    iterations = 0

    @property
    @abc.abstractmethod
    def here(self) -> Sample: ...

    @property
    @abc.abstractmethod
    def limits(self) -> tuple[Tensor, Tensor] | None: ...

    @property
    @abc.abstractmethod
    def evaluations(self) -> int: ...

    @abc.abstractmethod
    def slopes(self) -> tuple[Tensor, Tensor]:
        """The gradient without what a bound blocks, and the position, in the caller's units."""

    @abc.abstractmethod
    def sample(self, position: Tensor) -> Sample:
        """Evaluate, and stay."""

    @abc.abstractmethod
    def iterate(self) -> Event | None:
        """Try to move."""

    @abc.abstractmethod
    def move_to(self, position: Tensor) -> bool:
        """Start afresh from there. Return False if it is no lower, or its derivatives are not finite."""

    def rescale(self, scales: Scales, is_stuck: bool) -> bool:
        """Start afresh in other units, if that is likely to help."""
        return False


@dataclass
class StoppingRule:
    """Its state is carried from step to step, since the test of a minimum may need several."""

    first_loss: float = 0.0
    event: str | None = None  # that awaits an answer
    place: list[Any] = field(default_factory=list)  # where it happened
    tape: list[tuple[int, Any]] = field(default_factory=list)
    is_minimum: bool = False

    KEYS: ClassVar = {key: key for key in ("first_loss", "event", "place", "tape")}

    def run(self, search: Search, options: dict[str, Any], names: Callable[[Tensor], str]) -> Stop:
        self.first_loss = max(self.first_loss, abs(search.point.loss))
        self.tape = list(self.tape)
        if self.event and not all(map(_equal, self.place, _place(search))):
            self._note(None, search)
        tolerance = options["tolerance_grad"]
        while True:
            if search.is_sum_of_squares and search.point.loss == 0 and not search.slopes()[0].any():
                self.is_minimum = True
                return Status.CONVERGED, MESSAGES["zero"]
            if tolerance is not None and largest(for_tolerance_grad(*search.slopes())) <= tolerance:
                return Status.CONVERGED, _ONLY_A_TOLERANCE.format("the gradient is within tolerance_grad")
            try:
                if not self.event:
                    _require_budget(search, options)
                    self._note(search.iterate(), search)
                elif stop := self._answer(search, options, names):
                    return stop
            except OutOfBudget as error:
                doing = " The solver is testing for a minimum." if self.event == "stuck" else ""
                return Status.BUDGET_SPENT, f"{error}{doing}"
            if self.event == "within_tolerance":
                self._note(None, search)
                return Status.CONVERGED, _ONLY_A_TOLERANCE.format("the change is within tolerance_change")

    def _note(self, event: Event | None, search: Search) -> None:
        self.event = event
        self.place = _place(search) if event else []
        self.tape = []

    def _answer(self, search: Search, options: dict[str, Any], names: Callable[[Tensor], str]) -> Stop | None:
        """Give the search better units or a way down. If there is neither, say where it has ended."""

        def evaluate(position: Tensor) -> Sample:
            _require_budget(search, options)
            return search.sample(position)

        def is_refused(position: Tensor | None) -> bool:
            _require_budget(search, options)
            return position is None or not search.move_to(position)

        probe = Probe(search.here, evaluate, search.limits, search.precision, self.tape)
        scales = measure_scales(probe)
        if search.rescale(scales, self.event == "stuck") or self.event == "slow":
            self._note(None, search)
            return None
        kind, vector = certify(probe, scales, search.is_sum_of_squares, self.first_loss)
        if kind == "lower" and vector is not None:
            if not probe.once(is_refused, vector):
                self._note(None, search)
                return None
            kind = "singular"
            vector = (vector - probe.here.position).abs() * scales.roots
        is_float64 = search.precision.eps < 1e-15
        if vector is not None:
            advice = "" if is_float64 else " The cause may also be rounding, so use float64 if you can."
            return Status.STALLED, MESSAGES[kind].format(names(vector)) + advice
        self.is_minimum = True
        advice = "" if is_float64 else " For more digits, use float64."
        if options["tolerance_grad"] is not None and largest(search.slopes()[0]) > options["tolerance_grad"]:
            advice = advice or " That is float64 already."
            return Status.STALLED, f"This is a minimum, but rounding keeps the gradient above tolerance_grad.{advice}"
        return Status.CONVERGED, MESSAGES[kind] + advice


def _require_budget(search: Search, options: dict[str, Any]) -> None:
    if options["lr"] == 0:
        raise OutOfBudget("lr is 0.")
    if search.iterations >= options["max_iter"]:
        raise OutOfBudget("max_iter was reached.")
    if search.evaluations >= options["max_eval"]:
        raise OutOfBudget("max_eval was reached.")


def _place(search: Search) -> list[Any]:
    """What must stay the same from step to step, for earlier evaluations to hold."""
    position, loss, gradient = search.here
    return [loss, search.precision.eps, torch.stack([position, gradient, *(search.limits or ())]).nan_to_num_()]


def _equal(old: Any, new: Any) -> bool:
    return torch.equal(old, new) if isinstance(new, Tensor) else old == new


def for_tolerance_grad(gradient: Tensor, position: Tensor) -> Tensor:
    """The gradient of a huge weight is small by its units alone."""
    return gradient * (position.abs() / _PLAIN_SIZES).clamp_(min=1)


def moved_within(tolerance: float, move: Tensor, position: Tensor) -> bool:
    """The move of a tiny weight is small by its units alone."""
    return bool((move.abs() <= tolerance * (position.abs() * _PLAIN_SIZES).clamp_(max=1)).all())


def rounding(loss: float, extent: float, eps: float) -> float:
    """The most by which rounding moves a sum of squares, if the terms that cancel in it have the norm `extent`."""
    root = math.sqrt(abs(loss))
    return (root + eps * extent) * (eps * (root + extent))
