"""Choosing a step along a line. Plain arithmetic on floats, in units where the line starts with a slope of -1.

Nocedal and Wright, Numerical Optimization, chapter 3; the interpolation follows Moré and Thuente (1994).
"""

import itertools
import math
from typing import NamedTuple

from surestep.optim.solvers.bfgs.objective import Line, Trial

_DECREASE = 1e-4
_CURVATURE = 0.9
_MAX_TRIALS = 40
_MAX_TRIALS_IN_NOISE = 3
# The loss may fall all the way to the edge of where it is defined, and the next line does better from a distance.
_MAX_APPROACHES = 2


class Found(NamedTuple):
    trial: Trial | None
    untried: float | None = None  # the step that was next when the budget ran out


def strong_wolfe(line: Line, step: float) -> Found:
    """Find a step that lowers the loss and flattens its slope, or failing that the lowest one seen."""
    low = line.origin  # the best trial so far
    high: Trial | None = None  # a minimum lies between it and `low`
    growth = 4.0
    floor = 0.1
    width = math.inf
    trials_in_noise = approaches = 0
    untried = None
    trials = [line.origin]
    for _ in range(_MAX_TRIALS):
        step = min(step, line.longest)
        if line.objective.spent:
            untried = step
            break
        trial = line.at(step)
        trials.append(trial)
        previous = low
        unmoved = trial.point.loss == low.point.loss and trial.slope == low.slope
        if _decreases(trial) and trial.rise <= low.rise:
            if abs(trial.slope) <= _CURVATURE or (step == line.longest and trial.slope < 0):
                return Found(_trusted(trial, trials))
            if trial.slope * (step - low.step) > 0:
                high = low
            low = trial
        else:
            high = trial

        if high is None:
            step = _extrapolate(previous, low, growth)
            growth *= 4
            continue
        if high.rise == math.inf and low is trial:
            approaches += 1
            if approaches >= _MAX_APPROACHES and low.point.loss < line.origin.point.loss:
                break
        near, far = sorted((low.step, high.step))
        trials_in_noise += far - near <= line.noise
        if trials_in_noise >= _MAX_TRIALS_IN_NOISE or (unmoved and far <= 10 * step):
            break
        if far > 100 * near > 0:
            step = math.sqrt(near) * math.sqrt(far)
        elif far - near > 0.66 * width:
            step = (near + far) / 2
        else:
            step = _interpolate(low, high, floor if low is line.origin else 0.1)
            floor *= floor
        width = far - near if high is not trial or near > 0 else math.inf
        if not near < step < far:
            break
    return Found(_trusted(low, trials) if low.point.loss < line.origin.point.loss else None, untried)


def backtrack(line: Line, step: float) -> Found:
    """Take the given step, shortened only if it does not lower the loss."""
    step = min(step, line.longest)
    floor = 0.1
    trials_in_noise = 0
    for _ in range(_MAX_TRIALS):
        if line.objective.spent:
            return Found(None, step)
        trial = line.at(step)
        if _decreases(trial) and trial.point.loss <= line.origin.point.loss:
            return Found(trial)
        trials_in_noise += step <= line.noise
        step = min(_interpolate(line.origin, trial, floor), step / 2)
        floor = max(floor / 2, 1e-3)
        if trials_in_noise >= _MAX_TRIALS_IN_NOISE or step == 0:
            break
    return Found(None)


def _decreases(trial: Trial) -> bool:
    return trial.rise <= -_DECREASE * trial.step


def _trusted(best: Trial, trials: list[Trial]) -> Trial | None:
    """The best trial, unless the loss was seen to jump by a good part of its fall, as it does where huge terms cancel.

    Then only a fall counts that the slope at the start accounts for. A greater one leads to ever worse rounding.
    """
    if _is_plausible(best):
        return best
    ordered = sorted((trial for trial in trials if trial.rise < math.inf), key=lambda trial: trial.step)
    if not any(_jump(*pair) > -best.rise / 64 for pair in itertools.pairwise(ordered)):
        return best
    lower = (trial for trial in trials if trial.point.loss < trials[0].point.loss)
    return min(filter(_is_plausible, lower), key=lambda trial: trial.rise, default=None)


def _is_plausible(trial: Trial) -> bool:
    return _decreases(trial) and max(-trial.rise / trial.step, abs(trial.slope)) <= 2


def _jump(a: Trial, b: Trial) -> float:
    """The part of the change between two close trials that no slope between theirs explains."""
    width = b.step - a.step
    if width > b.step / 8:
        return 0.0
    change = b.rise - a.rise
    return max(change - width * max(a.slope, b.slope), width * min(a.slope, b.slope) - change)


def _extrapolate(previous: Trial, last: Trial, growth: float) -> float:
    fraction = _cubic_minimum(previous, last)
    fraction = 1 + growth if fraction is None or fraction <= 1 else max(2.1, min(fraction, 1 + growth))
    return previous.step + fraction * (last.step - previous.step)


def _interpolate(low: Trial, high: Trial, floor: float) -> float:
    """A step between the two, at least `floor` of the way from `low`."""
    width = high.step - low.step
    if not (math.isfinite(high.rise) and math.isfinite(high.slope)):
        return low.step + min(0.5, 4 * floor) * width
    cubic = _cubic_minimum(low, high)
    curvature = high.rise - low.rise - low.slope * width
    quadratic = -low.slope * width / (2 * curvature) if curvature > 0 else 0.5
    if cubic is None:
        fraction = quadratic
    elif cubic > quadratic and high.rise > low.rise:  # A cubic underrates a steep wall.
        fraction = (cubic + quadratic) / 2
    else:
        fraction = cubic
    return low.step + max(floor, min(fraction, 0.9)) * width


def _cubic_minimum(a: Trial, b: Trial) -> float | None:
    """Where the cubic through both values and slopes has its minimum, as a fraction of the way from `a` to `b`."""
    width = b.step - a.step
    if width == 0:
        return None
    skew = a.slope + b.slope - 3 * (b.rise - a.rise) / width
    size = max(abs(skew), abs(a.slope), abs(b.slope))
    discriminant = (skew / size) ** 2 - (a.slope / size) * (b.slope / size)
    if not discriminant >= 0:
        return None
    root = math.copysign(size * math.sqrt(discriminant), width)
    denominator = 2 * root + b.slope - a.slope
    fraction = (root + skew - a.slope) / denominator if denominator else math.nan
    return fraction if math.isfinite(fraction) else None
