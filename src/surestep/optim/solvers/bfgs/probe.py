"""Measures the curvature along each variable where a descent stalls, to rescale them or to test for a minimum.

A few variables are probed one by one. Many are probed in groups with mixed signs, and each one's own change in gradient
is read off; repeating that with adjusted widths equilibrates the Hessian (Bradley and Murray, arXiv 1110.2805).
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

import surestep.optim.solvers.minimum as minimum
from surestep.optim.solvers.bfgs.objective import Objective, Point
from surestep.optim.solvers.flat import largest

_ONE_BY_ONE = 32
_GROUPS = 8
_ROUNDS = 8
_WIDTH_SLACK = 8  # A probe serves if its effect is within this factor of the aim.
_WIDTH_CHANGE = 1e4  # at most, in a round
# Against the curvature along an axis: what the probes can tell from 0, and what a smaller one is taken for.
_LEAST_KNOWN_CURVATURE = 1e-5
_SUSPECTED_CURVATURE = 1e-10
_MOST_CANCELLING = 1e6  # Beyond this extent, over the root of the loss, rounding hides a valley's slope.
_MOST_NON_PIXELS = 2048  # More variables may be pixels, whose faint gradients are no matter of units.


@dataclass
class CurvatureProbe:
    """Estimates the Hessian's diagonal by finite differences, an evaluation at a time, so that it can span steps."""

    widths: Tensor  # of the next probes
    # The root of half the second derivative, with its sign: `minimum`'s units per variable.
    roots: Tensor
    pending: Tensor  # 1 for the variables that this round has yet to probe
    rounds: int = 0
    plateau_trials: int = 0
    on_plateau: bool = False
    hessian: Tensor | None = None  # of variables that are probed one by one

    KEYS: ClassVar = {
        key: key for key in ("widths", "roots", "pending", "rounds", "plateau_trials", "on_plateau", "hessian")
    }

    @classmethod
    def begin(cls, objective: Objective, point: Point) -> "CurvatureProbe":
        sizes = point.position.abs()
        widths = torch.where(sizes > 0, sizes, 1) * _relative_width(objective)
        hessian = sizes.new_zeros(len(sizes), len(sizes)) if len(sizes) <= _ONE_BY_ONE else None
        return cls(widths, torch.zeros_like(sizes), torch.ones_like(sizes), hessian=hessian)

    @property
    def is_measured(self) -> bool:
        return not self.pending.any()

    def extent(self, point: Point) -> float:
        terms = self.roots * point.position
        size = largest(terms).item()
        return size and size * torch.linalg.vector_norm(terms / size).item()

    def distances(self, point: Point) -> Tensor:
        return torch.where(point.free_gradient == 0, 0, point.free_gradient / self.roots / 2).abs_()

    def measure_next(self, objective: Objective, point: Point) -> None:
        """Make one evaluation, and after a round's last, choose the next round's widths."""
        size = len(self.widths)
        indices = torch.arange(size, device=self.widths.device)
        groups = indices if size <= _ONE_BY_ONE else indices % _GROUPS
        chosen = (groups == groups[self.pending.argmax()]) & (self.pending > 0)
        signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(self.rounds), device="cpu")
        move = (2 * signs - 1).to(self.widths) * self.widths * chosen
        if (box := objective.box) is not None:
            crosses = (point.position + move < box.low) | (point.position + move > box.high)
            inwards = torch.where(box.high - point.position > point.position - box.low, 1, -1)
            move = torch.where(crosses, inwards * move.abs(), move)
        probed = objective.at(point.position + move)
        move = probed.position - point.position
        change = probed.gradient - point.gradient
        roots = (change.abs() / 2).sqrt() / move.abs().sqrt()
        if self.hessian is not None:  # In a group, the sign may be the neighbours' doing.
            roots *= change.sign() * move.sign()
            self.hessian = torch.where(chosen[:, None], change / move.sum(), self.hessian)
        roots = roots.masked_fill_(move == 0, 0) if probed.finite else torch.full_like(roots, math.nan)
        self.roots = torch.where(chosen, roots.nan_to_num_(math.nan, math.nan, math.nan), self.roots)
        self.pending = self.pending.masked_fill(chosen, 0)
        if self.is_measured:
            self._next_round(objective, point)

    def _next_round(self, objective: Objective, point: Point) -> None:
        """Each probe should change the loss alike: by far more than rounding, and no further."""
        failed = self.roots.isnan()
        self.roots = self.roots.nan_to_num(0)
        self.rounds = self.rounds + 1
        aim = _relative_width(objective) * (self.extent(point) + math.sqrt(abs(point.loss)))
        effects = self.roots.abs() * self.widths
        change = (aim / effects).nan_to_num_(_WIDTH_CHANGE).clamp_(1 / _WIDTH_CHANGE, _WIDTH_CHANGE)
        widths = self.widths * change.masked_fill_(failed, 1 / _WIDTH_CHANGE)
        sizes = point.position.abs()
        # A variable that nothing depends on is not sent ever further.
        widths = torch.where(point.gradient == 0, widths.minimum(sizes.clamp(min=1)), widths)
        widths = widths.maximum(4 * objective.eps * sizes).clamp_(max=torch.finfo(sizes.dtype).max ** 0.75)
        again = (widths > _WIDTH_SLACK * self.widths) | (_WIDTH_SLACK * widths < self.widths)
        if len(again) > _ONE_BY_ONE:  # A wide probe has spoilt its neighbours' readings.
            again |= (_WIDTH_SLACK * widths < self.widths).any()
        if self.rounds < _ROUNDS:
            self.widths = torch.where(again, widths, self.widths)
            self.pending = again.to(widths)
        elif len(again) <= _ONE_BY_ONE:  # No width serves where a narrow probe shows nothing, and a wide one an edge.
            self.on_plateau = bool((again & self.flat(point) & (point.gradient.abs() * sizes < aim * aim)).any())

    def units(self, objective: Objective, point: Point) -> tuple[Tensor, float]:
        """Powers of two in which all variables have the same curvature, and the likely distance to go in them."""
        reference = self.extent(point) + math.sqrt(abs(point.loss))
        units = torch.where(self.roots == 0, self.widths / _relative_width(objective), reference / self.roots.abs())
        limit = torch.finfo(units.dtype).max ** 0.25
        units = torch.ldexp(torch.ones_like(units), units.clamp_(1 / limit, limit).frexp().exponent)
        return units, min(1, largest(self.distances(point)).item() / reference) if reference else 1

    def flat(self, point: Point) -> Tensor:
        """The variables that could double without effect. They are on a plateau, unused, or just near 0."""
        faint = (self.roots * point.position).abs() <= minimum.FAINT * math.sqrt(abs(point.loss))
        return faint & ((point.position != 0) | (self.roots == 0)) & (point.free_gradient == point.gradient)

    def try_beyond_plateau(self, objective: Objective, point: Point) -> Point | None:
        """Make one evaluation. Return its point if that is clearly lower."""
        trial = objective.at(minimum.beyond_plateau(point.position, self.flat(point), self.plateau_trials))
        self.plateau_trials += 1
        move = (trial.position - point.position).abs()
        expected = ((self.roots * move).sum().square() + (point.gradient.abs() * move).sum()).item()
        noise = minimum.MARGIN * minimum.rounding(point.loss, self.extent(point), objective.eps) ** 2
        if trial.finite and trial.loss < point.loss - noise:
            return trial
        self.on_plateau |= not abs(trial.loss - point.loss) <= noise + minimum.MARGIN * expected
        return None

    def verdict(self, objective: Objective, point: Point, first_loss: float) -> str:
        """Return "minimum", or why this is not known to be one: "plateau", "valley" or "precision"."""
        if self.on_plateau or self._has_negative_curvature(objective, point):
            return "plateau"
        extent = self.extent(point)
        root = math.sqrt(abs(point.loss))
        first_size = math.sqrt(abs(first_loss))
        limit = minimum.near_enough(point.loss, extent, objective.eps, first_size)
        is_level = largest(self.distances(point)).item() <= limit
        is_exact = root <= minimum.MARGIN * minimum.near_enough(0, extent, objective.eps, math.inf)
        if objective.eps == minimum.EPS and not is_exact and (gains := self._gains(point)) is not None:
            noise = minimum.MARGIN * minimum.rounding(point.loss, extent) ** 2
            known, unknown = gains
            if unknown is not None and (unknown > noise or extent > _MOST_CANCELLING * root):
                return "valley"
            is_level |= unknown is None and known <= min(noise, 1e-4 * root * root)
        return "minimum" if is_level else "precision"

    def _gains(self, point: Point) -> tuple[float, float | None] | None:
        """What a Newton step would gain, and may gain in directions whose curvature is too small to measure."""
        free = (self.roots > 0) & (point.free_gradient == point.gradient)
        if self.hessian is None or not free.any():
            return None
        roots = self.roots[free]
        hessian = self.hessian[free][:, free] / roots / roots[:, None] / 2
        if not hessian.isfinite().all():
            return None
        curvatures, directions = torch.linalg.eigh((hessian + hessian.T) / 2)
        squares = ((point.gradient[free] / roots / 2) @ directions).square()
        known = curvatures > _LEAST_KNOWN_CURVATURE
        unknown = None if known.all() else squares[~known].sum().item() / _SUSPECTED_CURVATURE
        return (squares / curvatures)[known].sum().item(), unknown

    def _has_negative_curvature(self, objective: Objective, point: Point) -> bool:
        """Also true where nothing has any effect."""
        floor = 10 * objective.eps * (self.extent(point) + math.sqrt(abs(point.loss)))
        free = point.free_gradient == point.gradient
        return bool(((self.roots * self.widths < -floor) & free).any() | (~self.roots.any() & ~point.gradient.any()))


def suggests_mixed_units(point: Point) -> bool:
    """Whether the gradient's components differ far more than their products with the position, which have no units."""
    slopes = point.gradient.abs().log_()
    sizes = point.position.abs().log_()
    if len(slopes) <= _MOST_NON_PIXELS and not point.position.any():  # The gradient is the only hint.
        slopes = slopes[slopes.isfinite()]
        return len(slopes) > 1 and slopes.std().item() > math.log(1000)
    logs = torch.stack([slopes, slopes + sizes]).nan_to_num_(math.nan, math.nan, math.nan)
    logs[0].masked_fill_(logs[1].isnan(), math.nan)
    plain, relative = (logs - logs.nanmean(1, keepdim=True)).square_().nanmean(1).sqrt_().tolist()
    return plain - relative > math.log(20)


def _relative_width(objective: Objective) -> float:
    return objective.eps ** (2 / 3)
