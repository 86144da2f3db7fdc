"""Whether the loss is seen to rise on all sides of a point. If it is not: a way down, or the cause."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.optim.solvers.flat import norm
from surestep.optim.solvers.minimum.lanczos import eigenvectors
from surestep.optim.solvers.minimum.probe import Probe
from surestep.optim.solvers.minimum.rises import Rises
from surestep.optim.solvers.minimum.scales import Scales, measure_noise

_MARGIN = 64  # A rise counts once it is this many times the noise.
_MOST_ROUNDS = 14
_MOST_MOVES = 4096  # over all rounds, after the third
# What variables on a plateau are multiplied by, in turn, to find its edge.
_PLATEAU_FACTORS = tuple(2.0 ** (sign * power) for power in (1, 3, 6, 12, 24, 48, 96) for sign in (-1, 1))


class Finding(NamedTuple):
    kind: str  # "lower", or a key of `MESSAGES`
    vector: Tensor | None = None  # The lower position, or each variable's share of the blame.


MESSAGES = {
    "minimum": "This is a minimum: the loss rises on all sides.",
    "zero": "The loss is zero, to rounding.",
    "plateau": "Stalled on a plateau: changing {} has no effect here, at least one way. Start from other values, set "
    "bounds, or freeze what is unused.",
    "valley": "Stalled in a flat valley: changes in {} cancel each other. Either they are redundant, or the best fit "
    "lies at infinity. Freeze one, set bounds, centre the data, or start elsewhere.",
    "slope": "Stalled on a slope: along {}, the loss does not fall as its gradient says. Either the loss has a kink "
    "here, or the gradient is wrong. Look for a missing zero_grad(), a detach(), or random numbers in the closure.",
    "shape": "Stalled where the loss rises along {}, but not as a parabola does, so it may still fall between the "
    "directions that were tried. Look for a kink or a fourth power.",
    "edge": "Stalled at an edge: the loss falls along {}, but is not finite there. Set bounds that keep it finite.",
    "singular": "Stalled at a singularity: the loss falls along {}, but its gradient is not finite there. Look for a "
    "root, a power or a logarithm of 0, and leave that data point out or set bounds.",
    "unsure": "Stalled: no lower loss can be found, but the parameters are too many, and too closely coupled, to show "
    "that this is a minimum. The loss is flattest along {}.",
}


def certify(probe: Probe, scales: Scales, is_sum_of_squares: bool, first_loss: float) -> Finding:
    loss = probe.here.loss
    # Variables that have run off, cancelling each other, must not excuse a large loss by their rounding.
    is_zero = 0 <= loss <= probe.precision.eps * first_loss and math.sqrt(loss) <= 4 * probe.precision.eps * scales.extent
    if is_zero and is_sum_of_squares:
        return Finding("zero")
    finding = Finding(*probe.once(lambda: tuple(_Certificate(probe, scales).find())))
    # Any other loss might be negative nearby, so it has had to show no way down and no plateau.
    return Finding("zero") if is_zero and finding.kind in ("valley", "shape", "unsure") else finding


class _Certificate:
    def __init__(self, probe: Probe, scales: Scales) -> None:
        self._probe = probe
        self._roots = roots = scales.roots
        position, loss, gradient = probe.here
        eps = probe.precision.eps
        self._width = eps ** (2 / 3) * (scales.extent + math.sqrt(abs(loss))) or norm(roots * scales.widths)
        # The rounding of the position, of the loss, and of numbers that underflow.
        grain = eps * scales.extent
        noise = max(grain * grain, eps * abs(loss), probe.precision.tiny * eps)
        is_strong = roots * position.abs() >= 1e-3 * scales.extent
        self._noise = max(noise, probe.once(measure_noise, probe, scales.widths * (is_strong & (roots > 0))))
        self._lowest = _MARGIN * max(self._noise, _MARGIN * grain * grain)
        self._height = max(math.sqrt(eps) * abs(loss), self._lowest)

        blocked = torch.zeros_like(position, dtype=torch.bool)
        fixed = blocked
        if probe.limits is not None:
            low, high = probe.limits
            room = torch.where(gradient > 0, position - low, high - position)
            blocked = (room == 0) | (room * gradient.abs() <= self._noise)
            fixed = low == high
        self._gradient = gradient.masked_fill(blocked, 0)
        # A bound holds a variable only if its slope is clear. Otherwise the loss must curve up along it too.
        self._free = ~fixed & ~(blocked & (gradient.abs() > roots * math.sqrt(self._lowest)))
        self._units = (self._free / roots).nan_to_num_(0, 0)
        self._faint = self._free & (roots * position.abs() <= math.sqrt(self._height))

    def find(self) -> Finding:
        finding = self._follow_slope() or self._test_curvature()
        flat = self._free & (self._units == 0)
        if finding.kind == "lower" or (finding.kind == "minimum" and not flat.any()):
            return finding
        blamed = flat if finding.vector is None else flat | (self._faint & (finding.vector > 0))
        if (lower := self._beyond_plateau(blamed)) is not None:
            return Finding("lower", lower)
        return Finding("plateau", flat.to(self._roots)) if flat.any() and finding.kind != "singular" else finding

    def _follow_slope(self) -> Finding | None:
        """None unless the gradient promises a clear fall along some axis."""
        probe = self._probe
        position = probe.here.position
        root = math.sqrt(self._height)
        slopes = self._gradient.abs() / root * torch.where(self._units > 0, self._units, position.abs() / root)
        if not slopes[axis := slopes.nan_to_num_(0).argmax()] > 2:
            return None
        move = torch.zeros_like(position)
        move[axis] = -root / self._gradient[axis] * root
        end = probe.at(position + move)
        if end.loss == math.inf or not end.gradient.isfinite().all():
            return Finding("edge" if end.loss == math.inf else "singular", move.sign().abs())
        lower = probe.way_down(move, self._height / 16)
        return Finding("slope", move.sign().abs()) if lower is None else Finding("lower", lower)

    def _test_curvature(self) -> Finding:
        probe = self._probe
        if not self._units.any():
            return Finding("minimum")
        values, vectors, is_complete = probe.once(eigenvectors, probe, self._units, self._width)
        height = self._height
        # The estimates are good to about the cube root of eps.
        moves = vectors * self._units * (math.sqrt(height) * values.abs().clamp(min=probe.precision.eps**0.5).rsqrt())[:, None]
        for _ in range(max(3, min(_MOST_ROUNDS, _MOST_MOVES // len(moves)))):
            kind, vector, moves, height = probe.once(self._round, moves, height)
            if height == 0:
                break
        if kind != "lower" and len(moves) < self._units.count_nonzero():
            if not is_complete or (kind == "minimum" and self._unseen_gain(values) > 0.25):
                return Finding("unsure", self._blame(vectors[:1] * self._units))
            if kind == "minimum":
                return self._test_each_variable()
        return Finding(kind, vector)

    def _round(self, moves: Tensor, height: float) -> tuple[str, Tensor | None, Tensor, float]:
        """Return a finding, and the moves and the height for another round. The height is 0 if that is of no use."""
        rises = Rises(self._probe, moves, height, self._gradient)
        is_minimum = rises.show_a_minimum
        # The last digits of a minimum are worth a Newton step. Elsewhere, tiny falls could go on for ever.
        least_fall = _MARGIN / 4 * self._noise if is_minimum else max(self._height / _MARGIN, 4 * self._noise)
        for move in rises.promising_moves(least_fall / height):
            if (lower := self._probe.way_down(move, least_fall)) is not None:
                return "lower", lower, moves, 0
        if is_minimum:
            return "minimum", None, moves, 0
        failed = ~(rises.quadratic if rises.rising.all() else rises.rising).to(moves.device)
        blame = self._blame(moves[failed] if failed.any() else moves)
        kind = "shape" if rises.rising.all() else "valley" if blame.count_nonzero() > 1 else "plateau"
        better = rises.better_moves()
        # Along a longer move, rounding alone would raise the loss.
        lengths = (better * self._roots / math.sqrt(height)).norm(dim=1) * (10 * self._probe.precision.eps**0.75)
        if not (lengths < 1).all():
            if (blame := self._blame(better[lengths >= 1])).any():
                kind = "valley" if blame.count_nonzero() > 1 else "plateau"
            return kind, blame, moves, 0
        if rises.is_settled:  # The loss may be a bowl only closer by.
            return kind, blame, better * math.sqrt(self._lowest / height), self._lowest * (height > self._lowest)
        return kind, blame, better, height

    def _unseen_gain(self, values: Tensor) -> float:
        """The most that a Newton step over all variables could gain, over the height."""
        slope = norm(self._gradient * self._units) / math.sqrt(self._height)
        return slope * slope / 4 / values[0].item()

    def _test_each_variable(self) -> Finding:
        """In a move of many, each moves little. So move each as far as if it were alone: its slope must be linear."""
        probe = self._probe
        root = math.sqrt(self._lowest)
        move = probe.signs(0) * self._units * root
        centre = probe.centre_for(move)
        ends = [probe.at(centre.position + sign * move) for sign in (1, -1)]
        bends = (sum(end.gradient - centre.gradient for end in ends) * self._units / root).abs()
        bends = bends.masked_fill_(self._units == 0, 0).nan_to_num_(math.inf)
        if bends.max() < 1 and all(end.loss < math.inf for end in ends):
            return Finding("minimum")
        return Finding("plateau", (bends == bends.max()).to(move))

    def _blame(self, moves: Tensor) -> Tensor:
        """Each variable's largest share of one of the moves, or 0 if that is small."""
        parts = (moves * self._roots).abs()
        shares = torch.cat([parts / parts.amax(1, keepdim=True), torch.zeros_like(self._roots)[None]]).nan_to_num_(0)
        return torch.nn.functional.threshold(shares.amax(0), 0.05, 0)

    def _beyond_plateau(self, flat: Tensor) -> Tensor | None:
        """Variables at 0 may be factors of a product, so they leave it together, with either sign."""
        position, loss, _ = self._probe.here
        zeros = flat & (position == 0)
        for trial, factor in enumerate(_PLATEAU_FACTORS if flat.any() else ()):
            signs = torch.where(zeros.cumsum(0) == 1, (-1) ** (trial // 2), 1)
            end = self._probe.at(torch.where(flat, torch.where(zeros, signs, position) * factor, position))
            if loss - end.loss > _MARGIN * self._noise and end.gradient[self._free].isfinite().all():
                return end.position
        return None
