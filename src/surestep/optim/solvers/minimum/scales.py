"""Measures each variable's own curvature and the loss's rounding noise, so that nothing else needs units.

Variables are probed in groups with mixed signs, and each one's own change in gradient is read off. Repeating that with
adjusted widths equilibrates the Hessian (Bradley and Murray, arXiv 1110.2805).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.optim.solvers.flat import norm
from surestep.optim.solvers.minimum.probe import Probe, Sample

_MOST_SINGLES = 32  # Up to this many variables are probed one at a time.
_GROUPS = 8
_ROUNDS = 8
_WIDTH_SLACK = 8  # A probe serves if its effect is within this factor of the aim.
_WIDTH_CHANGE = 1e4  # at most, in a round
_NOISE_SAMPLES = 4
_NOISE_TRIALS = 24


class Scales(NamedTuple):
    roots: Tensor  # Moving one variable adds about (root · move)² to the loss.
    widths: Tensor  # of the last probes
    extent: float  # The norm of roots · position: in a sum of squares, the size of the terms that cancel.


def measure_scales(probe: Probe) -> Scales:
    position, loss, gradient = probe.here
    sizes = position.abs()
    share = probe.precision.eps ** (2 / 3)
    widths = torch.where(sizes > 0, sizes.clamp(min=probe.precision.tiny**0.5), 1) * share
    roots = torch.zeros_like(sizes)
    again = torch.ones_like(sizes, dtype=torch.bool)
    has_grown = ~again
    for seed in range(_ROUNDS):
        roots = probe.once(_renewed, probe, roots, probe.signs(seed) * widths, again)
        failed = roots.isnan()
        roots = roots.nan_to_num(0)
        # Each probe should change the loss alike: by far more than rounding, and no further.
        aim = share * (norm(roots * position) + math.sqrt(abs(loss)))
        change = (aim / (roots * widths)).nan_to_num_(_WIDTH_CHANGE).clamp_(1 / _WIDTH_CHANGE, _WIDTH_CHANGE)
        better = widths * change.masked_fill_((roots > 0) & (aim == 0), 1).masked_fill_(failed, 1 / _WIDTH_CHANGE)
        # A variable that nothing depends on is not sent ever further.
        better = torch.where(gradient == 0, better.minimum(sizes.clamp(min=1)), better)
        better = better.maximum(4 * probe.precision.eps * sizes).clamp_(max=probe.precision.max**0.75)
        too_wide = _WIDTH_SLACK * better < widths
        too_narrow = better > _WIDTH_SLACK * widths
        has_grown |= too_narrow
        # A wide probe has spoilt the readings of the others in its group.
        again = too_narrow | (too_wide if len(sizes) <= _MOST_SINGLES else too_wide.any())
        if seed == _ROUNDS - 1 or not again.any():
            break
        widths = torch.where(again, better, widths)
    # No width serves on a plateau, where a narrow probe shows nothing and a wide one the edge.
    roots.masked_fill_(has_grown & (roots * widths > _WIDTH_CHANGE * aim), 0)
    return Scales(roots, widths, norm(roots * position))


def _renewed(probe: Probe, roots: Tensor, moves: Tensor, again: Tensor) -> Tensor:
    groups = torch.arange(len(roots), device=roots.device) % (len(roots) if len(roots) <= _MOST_SINGLES else _GROUPS)
    for group in sorted(set(groups[again].tolist())):
        chosen = again & (groups == group)
        roots = torch.where(chosen, _roots_along(probe, moves * chosen), roots)
    return roots


def _roots_along(probe: Probe, move: Tensor) -> Tensor:
    """NaN where the probe has failed."""
    probed = probe.near(move)
    move = probed.position - probe.here.position
    roots = (((probed.gradient - probe.here.gradient).abs() / 2).sqrt() / move.abs().sqrt()).masked_fill_(move == 0, 0)
    return roots.masked_fill_(~roots.isfinite() | (probed.loss == math.inf), math.nan)


def measure_noise(probe: Probe, here: Sample, widths: Tensor) -> float:
    """How far the loss strays from what its gradients say, over the shortest moves that change it."""
    errors = [0.0]
    for seed in range(_NOISE_TRIALS if widths.any() else 0):
        near = probe.at(here.position + probe.signs(seed) * widths * (1 + seed % _NOISE_SAMPLES / 3))
        move = near.position - here.position
        expected = torch.where(move == 0, 0, (near.gradient + here.gradient) * move).sum().item() / 2
        if near.loss == here.loss and len(errors) == 1:
            widths = 8 * widths
            continue
        errors.append(abs(near.loss - here.loss - expected))
        if len(errors) > _NOISE_SAMPLES:
            break
    return max(filter(math.isfinite, errors))


def rounding(loss: float, extent: float, eps: float) -> float:
    """The most by which rounding moves a sum of squares, if the terms that cancel in it have the norm `extent`."""
    root = math.sqrt(abs(loss))
    return (root + eps * extent) * (eps * (root + extent))
