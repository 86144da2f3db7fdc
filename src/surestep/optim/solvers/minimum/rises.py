"""Moves both ways along each of some directions, and compares the rise in the loss with the predicted one."""

import math

import torch
from torch import Tensor

from surestep.optim.solvers.minimum.probe import Probe, Sample

MARGIN = 64  # The loss itself shows a rise of this many times its noise.


class Rises:
    """Each row of `moves` should raise the loss at `base` by `height`, which is the unit of all numbers here."""

    def __init__(self, probe: Probe, base: Sample, moves: Tensor, height: float, noise: float, blocked: Tensor) -> None:
        self._moves = moves
        self._root = math.sqrt(height)
        self._still = ~moves.any(0)
        self._is_by_slopes = MARGIN * noise / height > 1.5  # Gradients resolve far less than losses.
        table = torch.stack(
            [probe.once(self._both_ways, probe, base, index, noise / height) for index in range(len(moves))]
        )
        broken = ~table.isfinite().flatten(1).all(1)
        table[broken] = 0
        rises = table[:, :, 0]
        ahead, behind = table[:, :, 1:].unbind(1)
        self._slopes = self._along_moves(base.gradient.masked_fill(blocked, 0)).nan_to_num_(0, 0, 0)

        hessian = (ahead - behind) / 4
        predicted = hessian.diagonal()
        seen = rises.abs().amax(1).masked_fill_(broken, 1e4)
        self._sizes = sizes = torch.where(seen > 4 * predicted.abs().clamp(min=1), seen, predicted.abs()).clamp_(
            1e-8, 1e12
        )
        self._powers = torch.where(sizes > 0.25, 2 * predicted / rises.mean(1), 2).nan_to_num_(2).clamp_(2, 4)
        self._shrink = shrink = sizes.rsqrt()
        # Entry (i, j) was read on move i and on move j. A move that went too far gives the larger reading.
        scaled = (torch.where(hessian.abs() < hessian.T.abs(), hessian, hessian.T) * shrink * shrink[:, None]).clamp_(
            -2, 2
        )
        scaled.diagonal().copy_(torch.where(predicted < 0, -1, 1))
        self._values, self._vectors = torch.linalg.eigh(scaled)
        parts = (shrink * self._slopes) @ self._vectors / self._values.abs().clamp(min=1e-8)
        self._newton = shrink * (self._vectors @ parts) / -2
        self.gain = -self._slopes.dot(self._newton).item() / 2

        # A straight move climbs the wall of a curved valley. Take off what moving along the others would win back.
        self._bends = (ahead + behind) / 4
        self._corrections = -self._bends.clone().fill_diagonal_(0) / sizes
        floors = rises + (self._bends * self._corrections).sum(1, keepdim=True)
        self._lows = floors + torch.stack([self._slopes, -self._slopes], 1)
        self.is_settled = bool((sizes.log2().abs() < 3).all() & (self._values.abs().log2().abs() < 1).all())
        self.rising = (self._lows.amin(1) > sizes / 4) & (sizes > 1 / 8)
        self.quadratic = self.rising & (floors.amin(1) > 0.7 * predicted) & (rises.amax(1) < 2 * predicted)

    def _along_moves(self, gradient: Tensor) -> Tensor:
        return self._moves @ (gradient.masked_fill(self._still, 0) / self._root) / self._root

    def _both_ways(self, probe: Probe, base: Sample, index: int, noise: float) -> Tensor:
        """For each way: the rise in the loss above its tangent, and the changes in its slopes along all moves."""
        move = self._moves[index]
        centre = probe.centre_for(move, base)
        if centre.loss - base.loss > 4 * self._root * self._root:  # A bound has pushed it off the floor of a valley.
            along = [probe.centre_for(move, probe.at(base.position + way)) for way in (move, -move)]
            centre = min(centre, *along, key=lambda each: each.loss)
        slope = self._along_moves(centre.gradient)[index]
        rows = []
        for sign in (1, -1):
            end = probe.at(centre.position + sign * move)
            changes = self._along_moves(end.gradient - centre.gradient)
            rise = (end.loss - centre.loss) / self._root / self._root - sign * slope
            if self._is_by_slopes:  # Integrate them, as far as the losses allow.
                halfway = self._along_moves(probe.at(centre.position + sign * move / 2).gradient - centre.gradient)
                rise = (sign * (4 * halfway[index] + changes[index]) / 6).clamp(rise - 4 * noise, rise + 4 * noise)
            rows.append(torch.cat([rise[None], changes]))
        return torch.stack(rows)

    def with_rough_slopes(self, probe: Probe, base: Sample) -> list[int]:
        """The moves whose rise was read from slopes that are themselves rounding: they change at once."""

        def is_rough(index: int) -> bool:
            nearby = (probe.at(base.position + self._moves[index] / parts) for parts in (32, -32, 64, -64))
            changes = (self._along_moves(near.gradient - base.gradient)[index].abs() for near in nearby)
            return any(change > self._sizes[index] / 2 for change in changes)

        return [index for index in range(len(self._moves)) if self._is_by_slopes and probe.once(is_rough, index)]

    @property
    def show_a_bowl(self) -> bool:
        """Along one direction any rise will do, as that of x⁴. Between two such, the loss could fall."""
        is_bowl = self.is_settled and self._values[0] > 0 and self.rising.all() and (~self.quadratic).sum() <= 1
        # A flat direction may be spread thinly over many moves. Then their slopes all bend the same way.
        bends = self._bends * self._shrink * self._shrink[:, None]
        return bool(is_bowl and self.gain < 0.25 and torch.linalg.matrix_norm(bends, 2) < 0.55)

    @property
    def newton_move(self) -> Tensor:
        return self._newton @ self._moves

    def promising_moves(self, least_fall: float) -> list[Tensor]:
        """Newton's, the one that bends down most, and the lowest that was seen, straight and along its valley."""
        found = [self.newton_move] if self.gain > least_fall else []
        if self._values[0] < 0:
            steepest = self._shrink * self._vectors[:, 0] / (-self._values[0]).clamp(min=1e-8).sqrt() @ self._moves
            found += [steepest, -steepest]
        row, side = divmod(int(self._lows.argmin()), 2)
        if self._lows[row, side] < -least_fall:
            lowest = self._moves[row] * (1 - 2 * side)
            found += [lowest, lowest + self._corrections[row] @ self._moves]
        return found

    def better_moves(self, roots: Tensor) -> Tensor:
        """The nearest moves that are conjugate, and each raise the loss by 1."""
        whitening = (self._vectors * self._values.abs().clamp(min=1e-8).rsqrt()) @ self._vectors.T
        moves = ((self._sizes ** (0.5 - 1 / self._powers))[:, None] * whitening * self._shrink) @ self._moves
        scaled = moves * (roots / self._root)
        if self._values.abs().min() > 0.5 or not scaled.isfinite().all():
            return moves
        # Moves that were nearly parallel now share a flat direction. Turn them to the eigenvectors, to part it off.
        return torch.linalg.svd(scaled, full_matrices=False).U.T @ moves
