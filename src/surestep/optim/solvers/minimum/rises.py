"""Moves both ways along each of some directions, and compares the rise in the loss with the predicted one."""

import math

import torch
from torch import Tensor

from surestep.optim.solvers.minimum.probe import Probe


class Rises:
    """What the moves have shown. Each row of `moves` should raise the loss by `height`, the unit of all numbers here.

    `gradient` is the part of the gradient that no bound blocks.
    """

    def __init__(self, probe: Probe, moves: Tensor, height: float, gradient: Tensor) -> None:
        self._moves = moves
        self._root = math.sqrt(height)
        self._still = ~moves.any(0)
        table = torch.stack([probe.once(self._both_ways, probe, move) for move in moves])
        broken = ~table.isfinite().flatten(1).all(1)
        table[broken] = 0
        self._changes = table[:, :, 0]
        self._rises = rises = table[:, :, 1]
        ahead, behind = table[:, :, 2:].unbind(1)
        self._slopes = self._along_moves(gradient).nan_to_num_(0, 0, 0)

        # Entry (i, j) was read on move i and on move j. A move that went too far gives the larger reading.
        hessian = (ahead - behind) / 4
        predicted = hessian.diagonal()
        self._hessian = torch.where(hessian.abs() < hessian.T.abs(), hessian, hessian.T)
        seen = rises.abs().amax(1).masked_fill_(broken, 1e4)
        self.sizes = torch.where(seen > 4 * predicted.abs().clamp(min=1), seen, predicted.abs()).clamp_(1e-8, 1e12)
        self._powers = torch.where(self.sizes > 0.25, 2 * predicted / rises.mean(1), 2).nan_to_num_(2).clamp_(2, 4)
        self._shrink = self.sizes.rsqrt()
        scaled = (self._hessian * self._shrink * self._shrink[:, None]).clamp_(-2, 2)
        scaled.diagonal().copy_(torch.where(predicted < 0, -1, 1))
        self._values, self._vectors = torch.linalg.eigh(scaled)
        self._newton = self._solve(-self._slopes / 2)
        self.gain = -self._slopes.dot(self._newton).item() / 2

        # A straight move climbs the wall of a curved valley. Take off what moving along the others would win back.
        self._bends = ((ahead + behind) / 4).fill_diagonal_(0)
        self._floors = rises.amin(1) - (self._bends.square() / self.sizes).sum(1)
        self.is_settled = bool((self.sizes.log2().abs() < 3).all() & (self._values.abs().log2().abs() < 1).all())
        self.rising = (self._floors - self._slopes.abs() > self.sizes / 4) & (self.sizes > 1 / 8)
        self.quadratic = self.rising & (self._floors > 0.7 * predicted) & (rises.amax(1) < 2 * predicted)

    def _along_moves(self, gradient: Tensor) -> Tensor:
        return self._moves @ (gradient.masked_fill(self._still, 0) / self._root) / self._root

    def _both_ways(self, probe: Probe, move: Tensor) -> Tensor:
        """For each way: the change in the loss, the same without the slope's part, and the changes in all slopes."""
        centre = probe.centre_for(move)
        slope = (centre.gradient.masked_fill(self._still, 0) / self._root).dot(move).item() / self._root
        rows = []
        for sign in (1, -1):
            end = probe.at(centre.position + sign * move)
            change, rise = ((end.loss - start.loss) / self._root / self._root for start in (probe.here, centre))
            losses = move.new_tensor([change, rise - sign * slope])
            rows.append(torch.cat([losses, self._along_moves(end.gradient - centre.gradient)]))
        return torch.stack(rows)

    def _solve(self, vector: Tensor) -> Tensor:
        """With the Hessian's eigenvalues made positive."""
        parts = (self._shrink * vector) @ self._vectors / self._values.abs().clamp(min=1e-8)
        return self._shrink * (self._vectors @ parts)

    @property
    def show_a_minimum(self) -> bool:
        """Along one direction any rise will do, as that of x⁴. Between two such, the loss could fall."""
        is_bowl = self.is_settled and self._values[0] > 0 and self.rising.all() and (~self.quadratic).sum() <= 1
        return bool(is_bowl) and self.gain < 0.25

    def promising_moves(self, least_fall: float) -> list[Tensor]:
        """Newton's, the one that bends down most, the lowest that was seen, and the lowest along a curved valley."""
        axes = torch.eye(len(self.sizes), dtype=self.sizes.dtype, device=self.sizes.device)
        found = [self._newton] if self.gain > least_fall else []
        if self._values[0] < 0:
            steepest = self._shrink * self._vectors[:, 0] / (-self._values[0]).clamp(min=1e-8).sqrt()
            found += [steepest, -steepest]
        row, side = divmod(int(self._changes.argmin()), 2)
        if self._changes[row, side] < -least_fall:
            found.append(axes[row] * (1 - 2 * side))
        lows = self._floors - self._slopes.abs()
        if lows[row := int(lows.argmin())] < -least_fall:
            found.append(axes[row] * torch.where(self._slopes[row] > 0, -1, 1) - self._bends[row] / self.sizes)
        return [weights @ self._moves for weights in found]

    def better_moves(self) -> Tensor:
        """The nearest moves that are conjugate, and each raise the loss by 1."""
        whitening = (self._vectors * self._values.abs().clamp(min=1e-8).rsqrt()) @ self._vectors.T
        lengths = self.sizes ** (0.5 - 1 / self._powers)
        return (lengths[:, None] * whitening * self._shrink) @ self._moves
