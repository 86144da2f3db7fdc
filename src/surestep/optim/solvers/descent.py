"""The iterations of one step, for every solver: a search moves the weights, and one rule says when to stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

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

# An iteration may find that other units could help, that no lower loss can be found, or that little is left to gain.
# Or it only prepares the start, so that its size says nothing.
Event = Literal["slow", "stuck", "within_tolerance", "preparing"]
Stop = tuple[Status, str]


class Search(Protocol):
    """Looks for a lower loss, along the directions of its own model. It is at its last accepted point at all times."""

    is_sum_of_squares: ClassVar[bool]
    problem: Any  # It has `sample(position)`, `evaluations` and their `budget`, `limits`, `precision` and `can_retry`.
    point: Any  # It has a `loss`.
    iterations: int

    @property
    def here(self) -> Sample: ...

    def slopes(self) -> tuple[Tensor, Tensor]:
        """The gradient without what a bound blocks, and the position, in the caller's units."""

    def iterate(self) -> Event | None:
        """Try to move."""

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
            if tolerance is not None and largest(for_tolerance_grad(*search.slopes())) <= tolerance:
                return Status.CONVERGED, _ONLY_A_TOLERANCE.format("the gradient is within tolerance_grad")
            try:
                if not self.event:
                    _require_budget(search, options)
                    self._note(_iterate(search, options["tolerance_change"]), search)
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
        here = search.here  # `evaluate` must not name the probe: that cycle would keep a Jacobian alive.

        def evaluate(position: Tensor) -> Sample:
            _require_budget(search, options)
            try:
                return search.problem.sample(position)
            except ValueError:  # Far away, torch.distributions may refuse a point that the search would never try.
                is_far = ((position - here.position).abs() > here.position.abs() / 4).any()
                if not (is_far and search.problem.can_retry):
                    raise
                return Sample(position, math.inf, position * math.nan)

        def move_to(position: Tensor) -> bool:
            _require_budget(search, options)
            return search.move_to(position)

        is_resumed = bool(self.tape)
        probe = Probe(here, evaluate, search.problem.limits, search.problem.precision, self.tape)
        scales = measure_scales(probe)
        if search.rescale(scales, self.event == "stuck") or self.event == "slow":
            self._note(None, search)
            return None
        witness = probe.near(probe.signs(0) * scales.widths)
        kind, vector = certify(probe, scales, search.is_sum_of_squares, self.first_loss)
        # The caller may have changed the loss everywhere but here, as by the sign of `a` in ax² at 0.
        if is_resumed and kind != "lower" and not _equal(witness.gradient, evaluate(witness.position).gradient):
            self._note("stuck", search)
            return None
        if kind == "lower" and vector is not None:
            if probe.once(move_to, vector):
                self._note(None, search)
                return None
            kind = "singular"
            vector = (vector - probe.here.position).abs() * scales.roots
        is_float64 = probe.precision.eps < 1e-15
        if vector is not None:
            advice = "" if is_float64 else " The cause may also be rounding, so use float64 if you can."
            return Status.STALLED, MESSAGES[kind].format(names(vector)) + advice
        self.is_minimum = True
        advice = "" if is_float64 else " For more digits, use float64."
        if options["tolerance_grad"] is not None and largest(search.slopes()[0]) > options["tolerance_grad"]:
            advice = advice or " That is float64 already."
            return Status.STALLED, f"This is a minimum, but rounding keeps the gradient above tolerance_grad.{advice}"
        return Status.CONVERGED, MESSAGES[kind] + advice


def _iterate(search: Search, tolerance: float | None) -> Event | None:
    """Make an iteration, and hold its move to `tolerance_change`."""
    before = search.point
    start = None if tolerance is None else search.slopes()[1]
    if (event := search.iterate()) == "preparing":
        return None
    if tolerance is None or start is None or search.point is before:
        return event
    end = search.slopes()[1]
    limits = tolerance * (end.abs() * _PLAIN_SIZES).clamp_(max=1)  # A tiny weight's move is small by its units alone.
    is_within = abs(before.loss - search.point.loss) < tolerance or ((end - start).abs() <= limits).all()
    return "within_tolerance" if is_within else event


def _require_budget(search: Search, options: dict[str, Any]) -> None:
    if options["lr"] == 0:
        raise OutOfBudget("lr is 0.")
    if search.iterations >= options["max_iter"]:
        raise OutOfBudget("max_iter was reached.")
    if search.problem.evaluations >= search.problem.budget:
        raise OutOfBudget("max_eval was reached.")


def _place(search: Search) -> list[Any]:
    """What must stay the same from step to step, for earlier evaluations to hold."""
    position, loss, gradient = search.here
    vectors = torch.stack([position, gradient, *(search.problem.limits or ())])
    return [loss, search.problem.precision.eps, vectors.nan_to_num_()]


def _equal(old: Any, new: Any) -> bool:
    return torch.equal(old.nan_to_num(), new.nan_to_num()) if isinstance(new, Tensor) else old == new


def for_tolerance_grad(gradient: Tensor, position: Tensor) -> Tensor:
    """The gradient of a huge weight is small by its units alone."""
    return gradient * (position.abs() / _PLAIN_SIZES).clamp_(min=1)
