"""The loops of the norm, the verdict and scaling. They follow the reference backend's order of operations.

`chunks` has a row (tensor, offset, length) per chunk. A loop has a serial form, and one whose workers share the
chunks.
"""

import math

import numba
import numpy as np
import torch

from surestep.kernels.interface import BIN_UNIT, FIRST_FACTOR, NORM, SECOND_FACTOR, SINGLE_FACTOR_LIMIT, SKIP
from surestep.kernels.numba_cpu.compiling import compiled
from surestep.kernels.numba_cpu.memory import (
    computed,
    float64_at,
    narrow,
    stored_at,
    stored_bits,
    widen,
)

Array = np.ndarray

_UNIT = BIN_UNIT[torch.float64]


@compiled()
def share(chunks: Array, worker: int, workers: int) -> tuple[int, int]:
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
def _square_sums(tag: Array, chunks: Array, addresses: Array, partial: Array, start: int, stop: int) -> None:
    for chunk in range(start, stop):
        values = stored_at(tag, addresses[chunks[chunk, 0]], chunks[chunk, 1])
        length = chunks[chunk, 2]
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
            factor = 1 / _UNIT if mid > _UNIT else _UNIT
            total = 0.0
            for i in range(length):
                total = _add_square(total, widen(tag, values[i]) * factor)
            low = 0.0 if mid > _UNIT else total
            high = total if mid > _UNIT else 0.0
            mid = 0.0
        partial[chunk, 0] = low
        partial[chunk, 1] = mid
        partial[chunk, 2] = high


@compiled()
def _add_chunks(chunks: Array, partial: Array, sums_address: int, tensors: int, per_tensor: bool) -> None:
    """Either way chunks are added by tensor first, so that both forms give one norm."""
    rows = np.zeros((tensors, 3))
    sums = float64_at(sums_address, 0)
    for chunk in range(len(chunks)):
        for column in range(3):
            rows[chunks[chunk, 0], column] += partial[chunk, column]
    for i in range(3 * tensors if per_tensor else 3):
        sums[i] = 0.0
    for tensor in range(tensors):
        for column in range(3):
            sums[3 * tensor * per_tensor + column] += rows[tensor, column]


@compiled()
def assess(sums_address: int, rows: int, max_norm: float, scale_address: int, flag_address: int, out: int) -> None:
    sums = float64_at(sums_address, 0)
    verdict = float64_at(out, 0)
    low = mid = high = 0.0
    for row in range(rows):
        low = low + sums[3 * row]
        mid = mid + sums[3 * row + 1]
        high = high + sums[3 * row + 2]
    finite = math.isfinite(low + mid + high)
    if not finite:
        root = low + mid + high
        unit = 1.0
    elif high > 0:
        root = math.sqrt(high + mid / _UNIT / _UNIT)
        unit = _UNIT
    elif mid > 0:
        root = math.sqrt(mid + low / _UNIT / _UNIT)
        unit = 1.0
    else:
        root = math.sqrt(low)
        unit = 1 / _UNIT
    scale = float64_at(scale_address, 0)[0] if scale_address else 1.0
    norm = root / scale * unit
    first = 1 / scale
    second = 1.0
    if norm > max_norm:
        first = max_norm / root / unit
        if not 1 / SINGLE_FACTOR_LIMIT <= first <= SINGLE_FACTOR_LIMIT:
            first = second = math.sqrt(max_norm) / math.sqrt(root) / math.sqrt(unit)
    flagged = flag_address != 0 and float64_at(flag_address, 0)[0] != 0
    verdict[NORM] = norm
    verdict[FIRST_FACTOR] = first
    verdict[SECOND_FACTOR] = second
    verdict[SKIP] = 1.0 if flagged or not finite else 0.0


@compiled()
def _scale(tag: Array, chunks: Array, addresses: Array, verdict_address: int, start: int, stop: int) -> None:
    verdict = float64_at(verdict_address, 0)
    first = computed(tag, verdict[FIRST_FACTOR])
    second = computed(tag, verdict[SECOND_FACTOR])
    if verdict[SKIP] != 0 or (first == 1 and second == 1):
        return
    for chunk in range(stop - 1, start - 1, -1):  # What the norm read last is still in the cache.
        values = stored_at(tag, addresses[chunks[chunk, 0]], chunks[chunk, 1])
        for i in range(chunks[chunk, 2]):
            values[i] = narrow(tag, widen(tag, values[i]) * first * second)


@compiled()
def _square_sums_serial(tag: Array, chunks: Array, addresses: Array, sums_address: int, per_tensor: bool) -> None:
    partial = np.empty((len(chunks), 3))
    _square_sums(tag, chunks, addresses, partial, 0, len(chunks))
    _add_chunks(chunks, partial, sums_address, len(addresses), per_tensor)


@compiled(parallel=True)
def _square_sums_threaded(
    tag: Array, chunks: Array, addresses: Array, sums_address: int, per_tensor: bool, workers: int
) -> None:
    partial = np.empty((len(chunks), 3))
    for worker in numba.prange(workers):
        start, stop = share(chunks, np.int64(worker), workers)
        _square_sums(tag, chunks, addresses, partial, start, stop)
    _add_chunks(chunks, partial, sums_address, len(addresses), per_tensor)


@compiled()
def _scale_serial(tag: Array, chunks: Array, addresses: Array, verdict_address: int) -> None:
    _scale(tag, chunks, addresses, verdict_address, 0, len(chunks))


@compiled(parallel=True)
def _scale_threaded(tag: Array, chunks: Array, addresses: Array, verdict_address: int, workers: int) -> None:
    for worker in numba.prange(workers):
        start, stop = share(chunks, np.int64(worker), workers)
        _scale(tag, chunks, addresses, verdict_address, start, stop)


SQUARE_SUMS = (_square_sums_serial, _square_sums_threaded)
SCALE = (_scale_serial, _scale_threaded)
