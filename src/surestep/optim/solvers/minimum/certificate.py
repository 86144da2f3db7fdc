"""Whether the loss is seen to rise on all sides of a point. If it is not: a way down, or the cause."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.optim.solvers.flat import norm
from surestep.optim.solvers.minimum.lanczos import eigenvectors
from surestep.optim.solvers.minimum.probe import Probe, Sample
from surestep.optim.solvers.minimum.rises import MARGIN, Rises
from surestep.optim.solvers.minimum.scales import Scales, measure_noise

_MOST_FAINT = 32
_MOST_ROUNDS = 14
_MOST_MOVES = 512  # over all rounds, unless they are only three. In a network, no number of rounds would settle.
# What variables on a plateau are multiplied by, in turn, to find its edge.
_PLATEAU_FACTORS = tuple(2.0 ** (sign * power) for power in (1, 3, 6, 12, 24, 48, 96) for sign in (-1, 1))


class Finding(NamedTuple):
    kind: str  # "lower", or a key of `MESSAGES`
    vector: Tensor | None = None  # The lower position, or each variable's share of the blame.


MESSAGES = {
    "minimum": "This is a minimum: the gradient has vanished, and the loss rises on all sides.",
    "zero": "The loss is zero, to rounding.",
    "plateau": "Stalled on a plateau: changing {} has no effect here, at least one way. Start from other values, set "
    "bounds, or freeze what is unused.",
    "valley": "Stalled in a flat valley: changes in {} cancel each other. Either they are redundant, or the best fit "
    "lies at infinity. Freeze one, set bounds, centre the data, or start elsewhere.",
    "slope": "Stalled on a slope: along {}, the loss does not fall as its gradient says. Either the gradient is wrong, "
    "from a missing zero_grad(), a detach() or random numbers, or the loss has a kink, or it has vanished in rounding, "
    "as it does for separable classes.",
    "shape": "Stalled where the loss rises along {}, but not as a parabola does, so it may still fall between the "
    "directions that were tried. Look for a fourth power or a kink.",
    "kink": "Stalled at a kink: the slope along {} jumps here, as that of abs() or relu() does at 0, so the loss may "
    "still fall along the kink. Smooth it, as huber_loss and softplus do, or accept the point.",
    "edge": "Stalled at an edge: the loss falls along {}, but is not finite there. Set bounds that keep it finite.",
    "singular": "Stalled at a singularity: the loss falls along {}, but its gradient is not finite there. Look for a "
    "root, a power or a logarithm of 0, and leave that data point out or set bounds.",
    "unsure": "Stalled: no lower loss can be found, but the parameters are too many, and too closely coupled, to show "
    "that this is a minimum. The loss is flattest along {}.",
}


def certify(probe: Probe, scales: Scales, is_sum_of_squares: bool, first_loss: float) -> Finding:
    loss = probe.here.loss
    eps = probe.precision.eps
    # Variables that have run off, cancelling each other, must not excuse a large loss by their rounding.
    is_zero = 0 <= loss <= eps * first_loss and math.sqrt(loss) <= 4 * eps * scales.extent
    # The start may have been as far out. Doubling such variables keeps them cancelled, and shows the data's size.
    if is_zero and loss > eps**3 * first_loss:  # Below that, the variables have shrunk towards a root at 0.
        is_zero = not eps * probe.at(2 * probe.here.position).loss < loss
    is_lowest = is_zero and is_sum_of_squares
    finding = Finding(*probe.once(lambda: _Certificate(probe, scales).find(is_lowest)))
    # Any other loss might be negative nearby. It must show no way down, and have reached 0 by terms that cancel.
    has_cancelled = is_zero and first_loss > 0 and scales.extent > 0
    return Finding("zero") if has_cancelled and finding.kind in ("valley", "shape", "unsure") else finding


class _Certificate:
    def __init__(self, probe: Probe, scales: Scales) -> None:
        self._probe = probe
        self._roots = roots = scales.roots
        self._widths = scales.widths
        position, loss, gradient = probe.here
        eps = probe.precision.eps
        self._width = eps ** (2 / 3) * (scales.extent + math.sqrt(abs(loss))) or norm(roots * scales.widths)
        # The rounding of the position, of the loss, and of numbers that underflow.
        grain = eps * scales.extent
        noise = max(grain * grain, eps * abs(loss), probe.precision.tiny * eps)
        self._strong = (roots * position.abs() >= 1e-3 * scales.extent) & (roots > 0)
        self._noise = max(noise, probe.once(measure_noise, probe, probe.here, scales.widths * self._strong))
        self._lowest = MARGIN * max(self._noise, MARGIN * grain * grain)
        self._height = max(math.sqrt(eps) * abs(loss), self._lowest)
        # In a curved valley, the loss is a bowl only close by. So each failure is tried again with a lower rise.
        self._heights = [self._lowest, max(self._lowest / 100, 256 * grain * grain)]

        blocked = torch.zeros_like(position, dtype=torch.bool)
        fixed = blocked
        if probe.limits is not None:
            low, high = probe.limits
            room = torch.where(gradient > 0, position - low, high - position)
            blocked = (room == 0) | (room * gradient.abs() <= self._noise)
            fixed = low == high
        self._blocked = blocked
        self._gradient = gradient.masked_fill(blocked, 0)
        # A bound holds a variable only if its slope is clear. Otherwise the loss must curve up along it too.
        self._free = ~fixed & ~(blocked & (gradient.abs() > roots * math.sqrt(self._lowest)))
        self._units = (self._free / roots).nan_to_num_(0, 0)
        self._effects = (roots * position.abs() / math.sqrt(self._height)).masked_fill_(self._units == 0, math.inf)

    def find(self, is_lowest: bool) -> Finding:
        # A variable that could double without effect is near 0, or on a plateau. There it would spoil other moves.
        effects, axes = self._effects.sort(stable=True)
        for axis in axes[effects < 1][:_MOST_FAINT].tolist():
            if self._probe.once(self._is_flat, axis):
                self._units[axis] = 0
        finding = self._test_zero() if is_lowest else self._follow_slope() or self._test_curvature()
        flat = self._free & (self._units == 0)
        if finding.kind == "lower" or (finding.kind in ("minimum", "zero") and not flat.any()):
            return finding
        blamed = flat if finding.vector is None else flat | ((self._effects < 1) & (finding.vector > 0))
        if (lower := self._beyond_plateau(blamed)) is not None:
            return Finding("lower", lower)
        if finding.kind in ("edge", "singular"):
            return finding
        if flat.any():
            return Finding("plateau", flat.to(self._roots))
        kinks = self._kinks()
        return Finding("kink", kinks) if kinks.any() else finding

    def _is_flat(self, axis: int) -> bool:
        probe = self._probe
        move = torch.zeros_like(self._units)
        move[axis] = self._units[axis] * math.sqrt(self._height)
        centre = probe.centre_for(move, probe.here)
        if not (centre.gradient[axis] * move[axis]).abs() < self._height / 2:
            return False
        return any(abs(probe.at(centre.position + way).loss - centre.loss) < self._height / 64 for way in (move, -move))

    def _test_zero(self) -> Finding:
        """A loss also vanishes on the way to infinity, as that of separable classes does."""
        here = self._probe.here
        for factors in (2, torch.where(self._strong, 1, 2)):
            further = self._probe.at(factors * here.position)
            if further.loss < here.loss and further.gradient.isfinite().all():
                return Finding("lower", further.position)
        return Finding("zero")

    def _kinks(self) -> Tensor:
        """The variables whose slope jumps: it changes as much over a short move as over a longer one."""
        probe = self._probe
        move = probe.signs(0) * self._widths * (self._units > 0)
        ends = [probe.at(probe.here.position + length * move) for length in (2, -2, 32, -32)]
        short = (ends[0].gradient - ends[1].gradient) * move
        long = (ends[2].gradient - ends[3].gradient) * move
        # Rounding makes slopes jump too. Only at a kink does the loss follow them in straight lines.
        rise = (ends[2].loss + ends[3].loss - 2 * probe.here.loss) / 32
        is_straight = (long.sum() - rise).abs() < rise / 2
        return torch.where(is_straight & (short > 0) & (long.abs() < 2 * short), short, 0)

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
        lower = self._way_down(move, self._height / 16)
        return Finding("slope", move.sign().abs()) if lower is None else Finding("lower", lower)

    def _way_down(self, move: Tensor, least_fall: float) -> Tensor | None:
        """A point in this direction whose loss is lower by more than `least_fall`, if the move itself reaches one."""
        probe = self._probe
        best = probe.at(probe.here.position + move)
        if not probe.here.loss - best.loss > least_fall:
            return None
        while True:
            move = 4 * move
            further = probe.at(probe.here.position + move)
            if not (best.loss - further.loss > least_fall and further.gradient.isfinite().all()):
                return best.position if self._is_real_fall(best) else None
            best = further

    def _test_curvature(self) -> Finding:
        probe = self._probe
        if not self._units.any():
            return Finding("minimum")
        values, vectors, is_complete = probe.once(eigenvectors, probe, self._units, self._width)
        height = self._height
        base = probe.here
        # The estimates are good to about the cube root of eps.
        moves = (
            vectors
            * self._units
            * (math.sqrt(height) * values.abs().clamp(min=probe.precision.eps**0.5).rsqrt())[:, None]
        )
        for _ in range(max(3, min(_MOST_ROUNDS, _MOST_MOVES // len(moves)))):
            kind, vector, *following = probe.once(self._round, Sample(*base), moves, height)
            if not following:
                break
            base, moves, height = following
        if kind == "minimum" and len(moves) < self._units.count_nonzero():
            if is_complete and self._unseen_gain(values) < 0.25:
                return self._test_each_variable()
            return Finding("unsure", self._blame(vectors[:1] * self._units))
        return Finding(kind, vector)

    def _round(self, base: Sample, moves: Tensor, height: float) -> tuple[Any, ...]:
        """Return a finding and, if another round could change it, that round's arguments."""
        probe = self._probe
        rises = Rises(probe, base, moves, height, self._noise, self._blocked)
        is_near = rises.gain * height < max(self._height / 16, 8 * self._noise)
        is_minimum = is_near and rises.show_a_bowl
        # The last digits of a minimum are worth a Newton step. Elsewhere, tiny falls could go on for ever.
        least_fall = 4 * self._noise if is_minimum else max(self._height / MARGIN, 4 * self._noise)
        for move in rises.promising_moves(least_fall / height):
            if (lower := self._way_down(base.position - probe.here.position + move, least_fall)) is not None:
                return "lower", lower
        if is_minimum:  # A rise that is no parabola may be only the rounding at its end.
            odd = moves[~rises.quadratic]
            ends = (probe.at(base.position + way) for way in (*odd, *-odd))
            is_clear = all(self._noise_at(end) < max(height / 4, 16 * self._noise) for end in ends)
            if not is_clear:
                return "plateau", self._blame(odd)
            rough = rises.with_rough_slopes(probe, base)
            return ("plateau", self._blame(moves[rough])) if rough else ("minimum", None)
        better = rises.better_moves(self._roots)
        lower_height = next((each for each in self._heights if 2 * each < height), 0.0)
        # Along a longer move, the rounding of the position or of the gradient could pass for a rise.
        longest = math.sqrt(height) * math.sqrt(height / max(height, abs(base.loss))) / probe.precision.eps / 8
        too_long = ~((better * self._roots / longest).norm(dim=1) < 1)
        failed = too_long if too_long.any() else ~(rises.quadratic if rises.rising.all() else rises.rising)
        blame = self._blame(better[failed] if failed.any() else better)
        kind = "shape" if rises.rising.all() else "valley" if blame.count_nonzero() > 1 else "plateau"
        if too_long.any() or (rises.is_settled and not lower_height):
            return kind, blame
        if not rises.is_settled:
            return kind, blame, tuple(base), better, height
        # The minimum may be too near for the loss to show the way, and yet far by the measure of the lower rise.
        if is_near:
            base = probe.at(base.position + rises.newton_move)
        if not abs(base.loss - probe.here.loss) < self._height:
            return kind, blame
        return kind, blame, tuple(base), better * math.sqrt(lower_height / height), lower_height

    def _unseen_gain(self, values: Tensor) -> float:
        """The most that a Newton step over all variables could gain, over the height."""
        slope = norm(self._gradient * self._units) / math.sqrt(self._height)
        return slope * slope / 4 / values[0].item()

    def _test_each_variable(self) -> Finding:
        """In a move of many, each moves little. So move each as far as if it were alone: its slope must be linear."""
        probe = self._probe
        move = probe.signs(0) * self._units
        root = math.sqrt(self._lowest)
        centre = probe.centre_for(move * root, probe.here)
        near, *ends = (
            (probe.at(centre.position + length * move).gradient - centre.gradient) * self._units / length
            for length in (min(self._width, root / 4), root, -root)
        )
        errors = (torch.stack(ends) - near).abs().amax(0).masked_fill_(self._units == 0, 0).nan_to_num_(math.inf)
        return Finding("minimum") if errors.max() < 1 else Finding("plateau", (errors == errors.max()).to(move))

    def _blame(self, moves: Tensor) -> Tensor:
        """Each variable's largest share of one of the moves, or 0 if that is small."""
        parts = (moves * self._roots).abs()
        shares = torch.cat([parts / parts.amax(1, keepdim=True), torch.zeros_like(self._roots)[None]]).nan_to_num_(0)
        return torch.nn.functional.threshold(shares.amax(0), 0.05, 0)

    def _beyond_plateau(self, flat: Tensor) -> Tensor | None:
        """Variables at 0 may be factors of a product, so they leave it together, with either sign."""
        position = self._probe.here.position
        zeros = flat & (position == 0)
        for factor, sign in itertools.product(_PLATEAU_FACTORS if flat.any() else (), (1, -1)[: 1 + zeros.any()]):
            signs = torch.where(zeros.cumsum(0) == 1, sign, 1)
            target = torch.where(flat, torch.where(zeros, signs, position) * factor, position)
            if (lower := self._probe.once(self._if_lower, target)) is not None:
                return lower
        return None

    def _if_lower(self, position: Tensor) -> Tensor | None:
        end = self._probe.at(position)
        is_lower = self._probe.here.loss - end.loss > MARGIN * self._noise
        is_finite = end.gradient[self._free].isfinite().all()
        return end.position if is_lower and is_finite and self._is_real_fall(end) else None

    def _is_real_fall(self, end: Sample) -> bool:
        """Far away, the loss can be lower by its rounding alone."""
        return self._noise_at(end) < max((self._probe.here.loss - end.loss) / MARGIN, 4 * self._noise)

    def _noise_at(self, end: Sample) -> float:
        """Terms that are small here may be large there, and cancel. Then the loss does not follow its gradient."""
        probe = self._probe
        move = (end.position - probe.here.position).abs().minimum(end.position.abs())
        change = abs(end.loss - probe.here.loss)
        # Rounding can be smooth for a stretch, and a point that was chosen for its loss is likely to lie on one.
        nearer = (probe.at(end.position.lerp(probe.here.position, share)) for share in (0.07, 0.2))
        # On a plateau or a high wall, there is only its edge or its own rounding to measure.
        alike = (point for point in nearer if change / MARGIN < abs(point.loss - probe.here.loss) < change * MARGIN)
        points = itertools.chain([end], alike)
        return probe.once(lambda: max(measure_noise(probe, point, move / 512) for point in points))
