"""The compiled loops. They follow the reference backend's order of operations.

`chunks` has a row (tensor, offset, length) per chunk. Each loop does one worker's share of the chunks.
"""

import math

import numba
import numpy as np
import torch

from surestep.kernels.interface import BIN_UNIT, FIRST_FACTOR, NORM, SECOND_FACTOR, SINGLE_FACTOR_LIMIT, SKIP
from surestep.kernels.numba_cpu.compiling import compiled
from surestep.kernels.numba_cpu.memory import (
    computed,
    computed_at,
    float64_at,
    int64_at,
    narrow,
    stored_at,
    stored_bits,
    widen,
)

Array = np.ndarray

_UNIT = BIN_UNIT[torch.float64]
ADAN_NUMBERS = 12


@compiled()
def _share(chunks: Array, worker: int, workers: int) -> tuple[int, int]:
    """Return a run of chunks with about 1/workers of the elements."""
    total = 0
    for chunk in range(len(chunks)):
        total += chunks[chunk, 2]
    start = stop = done = 0
    for chunk in range(len(chunks)):
        middle = (2 * done + chunks[chunk, 2]) * workers
        start += middle < 2 * total * worker
        stop += middle < 2 * total * (worker + 1)
        done += chunks[chunk, 2]
    return start, stop


@compiled(fastmath={"reassoc", "contract"})
def _add_square(total: float, value: float) -> float:
    return total + value * value


@compiled()
def _square_sums(tag: Array, chunks: Array, addresses: Array, partial: Array, worker: int, workers: int) -> None:
    start, stop = _share(chunks, worker, workers)
    for chunk in range(start, stop):
        values, length = stored_at(tag, addresses[chunks[chunk, 0]], chunks[chunk, 1]), chunks[chunk, 2]
        low = mid = high = second = third = fourth = 0.0
        quarter = length // 4
        for i in range(quarter):  # Four streams keep more loads, and more additions, in flight than one.
            mid = _add_square(mid, np.float64(widen(tag, values[i])))
            second = _add_square(second, np.float64(widen(tag, values[quarter + i])))
            third = _add_square(third, np.float64(widen(tag, values[2 * quarter + i])))
            fourth = _add_square(fourth, np.float64(widen(tag, values[3 * quarter + i])))
        mid = (mid + second) + (third + fourth)
        for i in range(4 * quarter, length):
            mid += np.float64(widen(tag, values[i])) * widen(tag, values[i])
        # Squares of narrower types always fit. A chunk of float64 that doesn't is still in the cache.
        if stored_bits(tag) == 64 and (mid > _UNIT or mid < 1 / _UNIT):
            factor, total = 1 / _UNIT if mid > _UNIT else _UNIT, 0.0
            for i in range(length):
                total = _add_square(total, widen(tag, values[i]) * factor)
            low, mid, high = (0.0, 0.0, total) if mid > _UNIT else (total, 0.0, 0.0)
        partial[chunk, 0], partial[chunk, 1], partial[chunk, 2] = low, mid, high


@compiled()
def add_chunks(chunks: Array, partial: Array, sums_address: int, tensors: int) -> None:
    sums = float64_at(sums_address, 0)
    for i in range(3 * tensors):
        sums[i] = 0.0
    for chunk in range(len(chunks)):
        for column in range(3):
            sums[3 * chunks[chunk, 0] + column] += partial[chunk, column]


@compiled()
def assess(sums_address: int, rows: int, max_norm: float, scale_address: int, flag_address: int, out: int) -> None:
    sums, verdict = float64_at(sums_address, 0), float64_at(out, 0)
    low = mid = high = 0.0
    for row in range(rows):
        low, mid, high = low + sums[3 * row], mid + sums[3 * row + 1], high + sums[3 * row + 2]
    finite = math.isfinite(low + mid + high)
    if not finite:
        root, unit = low + mid + high, 1.0
    elif high > 0:
        root, unit = math.sqrt(high + mid / _UNIT / _UNIT), _UNIT
    elif mid > 0:
        root, unit = math.sqrt(mid + low / _UNIT / _UNIT), 1.0
    else:
        root, unit = math.sqrt(low), 1 / _UNIT
    scale = float64_at(scale_address, 0)[0] if scale_address else 1.0
    norm, first, second = root / scale * unit, 1 / scale, 1.0
    if norm > max_norm:
        first = max_norm / root / unit
        if not 1 / SINGLE_FACTOR_LIMIT <= first <= SINGLE_FACTOR_LIMIT:
            first = second = math.sqrt(max_norm) / math.sqrt(root) / math.sqrt(unit)
    flagged = flag_address != 0 and float64_at(flag_address, 0)[0] != 0
    verdict[NORM], verdict[FIRST_FACTOR], verdict[SECOND_FACTOR] = norm, first, second
    verdict[SKIP] = 1.0 if flagged or not finite else 0.0


@compiled()
def _scale(tag: Array, chunks: Array, addresses: Array, verdict_address: int, worker: int, workers: int) -> None:
    verdict = float64_at(verdict_address, 0)
    first, second = computed(tag, verdict[FIRST_FACTOR]), computed(tag, verdict[SECOND_FACTOR])
    if verdict[SKIP] != 0 or (first == 1 and second == 1):
        return
    start, stop = _share(chunks, worker, workers)
    for chunk in range(stop - 1, start - 1, -1):  # What the norm read last is still in the cache.
        values = stored_at(tag, addresses[chunks[chunk, 0]], chunks[chunk, 1])
        for i in range(chunks[chunk, 2]):
            values[i] = narrow(tag, widen(tag, values[i]) * first * second)


@compiled()
def start_adan(
    state: Array, settings: tuple[float, ...], no_prox: bool, lr_address: int, verdict_address: int, numbers: Array
) -> bool:
    """Unless the verdict says skip, count the step and write each parameter's row of `numbers`."""
    rate, beta1, beta2, beta3, eps, weight_decay, limit = settings
    first = second = 1.0
    if verdict_address:
        verdict = float64_at(verdict_address, 0)
        if verdict[SKIP] != 0:
            return False
        first, second = verdict[FIRST_FACTOR], verdict[SECOND_FACTOR]
    if lr_address:
        rate = float64_at(lr_address, 0)[0]
    if not no_prox:
        rate = rate / (1 + rate * weight_decay)
    width, count = len(state) // len(numbers), -1
    mean_rate = diff_rate = root_correction = 0.0
    for tensor in range(len(numbers)):
        step = int64_at(state[tensor * width], 0)
        step[0] += 1
        if step[0] != count:
            count = step[0]
            mean_rate = rate / -math.expm1(count * math.log(beta1))
            diff_rate = rate * beta2 / -math.expm1(count * math.log(beta2))
            root_correction = 1 / math.sqrt(-math.expm1(count * math.log(beta3)))
        shared = (beta1, beta2, beta3, eps, rate * weight_decay, limit, first, second)
        row = shared + (mean_rate, diff_rate, root_correction, 1.0 if count == 1 else 0.0)  # noqa: RUF005
        for column in range(ADAN_NUMBERS):
            numbers[tensor, column] = row[column]
    return True


@compiled()
def _adan(
    tag: Array, chunks: Array, params: Array, grads: Array, state: Array, numbers: Array, worker: int, workers: int
) -> None:
    has_master = stored_bits(tag) == 16
    start, stop = _share(chunks, worker, workers)
    for chunk in range(stop - 1, start - 1, -1):  # This also leaves the first layers in the cache for the next forward.
        tensor, offset = chunks[chunk, 0], chunks[chunk, 1]
        row, at = numbers[tensor], tensor * (6 if has_master else 5)
        weights, stored_grads = stored_at(tag, params[tensor], offset), stored_at(tag, grads[tensor], offset)
        means, mean_diffs = computed_at(tag, state[at + 1], offset), computed_at(tag, state[at + 2], offset)
        mean_squares, neg_previous = computed_at(tag, state[at + 3], offset), computed_at(tag, state[at + 4], offset)
        masters = computed_at(tag, state[at + 5] if has_master else 0, offset)
        beta1, beta2, beta3 = computed(tag, row[0]), computed(tag, row[1]), computed(tag, row[2])
        rest1, rest2, rest3 = computed(tag, 1 - row[0]), computed(tag, 1 - row[1]), computed(tag, 1 - row[2])
        eps, decay, limit = computed(tag, row[3]), computed(tag, row[4]), computed(tag, row[5])
        first, second, zero = computed(tag, row[6]), computed(tag, row[7]), computed(tag, 0.0)
        mean_rate, diff_rate, root_correction = computed(tag, row[8]), computed(tag, row[9]), computed(tag, row[10])
        is_first = row[11] != 0
        for i in range(chunks[chunk, 2]):
            stored, weight, previous = widen(tag, stored_grads[i]), widen(tag, weights[i]), neg_previous[i]
            if has_master:
                master = masters[i]
                weight = master if widen(tag, narrow(tag, master)) == weight else weight
            grad = stored * first * second
            grad = limit if grad > limit else grad
            grad = (-limit if grad < -limit else grad) + (stored - stored)
            diff = zero if is_first else grad + previous
            ahead = grad + beta2 * diff
            mean = beta1 * means[i] + rest1 * grad
            mean_diff = beta2 * mean_diffs[i] + rest2 * diff
            mean_square = beta3 * mean_squares[i] + rest3 * (ahead * ahead)
            change = (mean_rate * mean + diff_rate * mean_diff) / (np.sqrt(mean_square) * root_correction + eps)
            weight -= change + decay * weight if decay != 0 else change
            means[i], mean_diffs[i], mean_squares[i], neg_previous[i] = mean, mean_diff, mean_square, -grad
            weights[i] = narrow(tag, weight)
            if has_master:
                masters[i] = weight


@compiled(parallel=True)
def _square_sums_threaded(tag: Array, chunks: Array, addresses: Array, partial: Array, workers: int) -> None:
    for worker in numba.prange(workers):
        _square_sums(tag, chunks, addresses, partial, np.int64(worker), workers)


@compiled(parallel=True)
def _scale_threaded(tag: Array, chunks: Array, addresses: Array, verdict_address: int, workers: int) -> None:
    for worker in numba.prange(workers):
        _scale(tag, chunks, addresses, verdict_address, np.int64(worker), workers)


@compiled(parallel=True)
def _adan_threaded(
    tag: Array, chunks: Array, params: Array, grads: Array, state: Array, numbers: Array, workers: int
) -> None:
    for worker in numba.prange(workers):
        _adan(tag, chunks, params, grads, state, numbers, np.int64(worker), workers)


SQUARE_SUMS = (_square_sums, _square_sums_threaded)
SCALE = (_scale, _scale_threaded)
ADAN = (_adan, _adan_threaded)
