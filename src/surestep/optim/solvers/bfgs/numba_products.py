"""The compiled loop behind `products`. The caller checks dtypes, shapes and layouts."""

import numba
import numpy as np
import torch
from torch import Tensor

from surestep.kernels.numba_cpu import threads
from surestep.kernels.numba_cpu.compiling import compiled
from surestep.kernels.numba_cpu.memory import stored_at

Array = np.ndarray

# Of each row: long enough to stream from memory, and short enough that the panel is still in cache for a second use.
_PANEL_BYTES = 16384


def sweep(matrix: Tensor, vector: Tensor, coefficients: Tensor | None, dot: bool) -> Tensor:
    """Add `coefficients @ matrix` to `vector` if there are any. Then return `matrix @ vector` if `dot`."""
    rows, columns = matrix.shape
    dtype = np.float64 if matrix.dtype == torch.float64 else np.float32
    sums = np.zeros((torch.get_num_threads(), rows), dtype)
    addresses = matrix.data_ptr(), vector.data_ptr(), 0 if coefficients is None else coefficients.data_ptr()
    threads.run((_serial, _threaded), rows * columns, addresses, columns, dot, sums)
    return torch.from_numpy(sums.sum(0)) if dot else vector


@compiled(fastmath={"reassoc", "contract"})
def _add_panel(matrix: Array, part: Array, coefficients: Array, start: int) -> None:
    last = len(matrix) - 1
    stop = start + len(part)
    zero = part.dtype.type(0)
    for row in range(0, len(matrix), 4):  # Four streams at a time. Past the end, the last row repeats.
        a = matrix[row, start:stop]
        b = matrix[min(row + 1, last), start:stop]
        c = matrix[min(row + 2, last), start:stop]
        d = matrix[min(row + 3, last), start:stop]
        of_a = coefficients[row]
        of_b = coefficients[row + 1] if row + 1 <= last else zero
        of_c = coefficients[row + 2] if row + 2 <= last else zero
        of_d = coefficients[row + 3] if row + 3 <= last else zero
        for i in range(len(part)):
            part[i] += of_a * a[i] + of_b * b[i] + of_c * c[i] + of_d * d[i]


@compiled(fastmath={"reassoc", "contract"})
def _dot_panel(matrix: Array, part: Array, sums: Array, start: int) -> None:
    stop = start + len(part)
    for row in range(len(matrix) - 1, -1, -4):  # Backwards, because the last rows read are the likeliest in cache.
        a = matrix[row, start:stop]
        b = matrix[max(row - 1, 0), start:stop]
        c = matrix[max(row - 2, 0), start:stop]
        d = matrix[max(row - 3, 0), start:stop]
        with_a = with_b = with_c = with_d = part.dtype.type(0)
        for i in range(len(part)):
            with_a += part[i] * a[i]
            with_b += part[i] * b[i]
            with_c += part[i] * c[i]
            with_d += part[i] * d[i]
        totals = with_a, with_b, with_c, with_d
        for back in range(min(4, row + 1)):
            sums[row - back] += totals[back]


@compiled()
def _share(addresses: tuple[int, int, int], columns: int, dot: bool, sums: Array, worker: int, workers: int) -> None:
    rows = sums.shape[1]
    matrix = numba.carray(stored_at(sums, addresses[0], 0), (rows, columns))
    vector = numba.carray(stored_at(sums, addresses[1], 0), columns)
    coefficients = numba.carray(stored_at(sums, addresses[2], 0), rows)
    width = _PANEL_BYTES // sums.itemsize
    last = columns * (worker + 1) // workers
    starts = np.arange(columns * worker // workers, last, width)
    # A sweep that only reads follows one that added the same rows, whose end may still be in cache.
    for start in starts[:: 1 if addresses[2] else -1]:
        part = vector[start : min(start + width, last)]
        if addresses[2]:
            _add_panel(matrix, part, coefficients, start)
        if dot:
            _dot_panel(matrix, part, sums[worker], start)


@compiled()
def _serial(addresses: tuple[int, int, int], columns: int, dot: bool, sums: Array) -> None:
    _share(addresses, columns, dot, sums, np.int64(0), np.int64(1))


@compiled(parallel=True)
def _threaded(addresses: tuple[int, int, int], columns: int, dot: bool, sums: Array, workers: int) -> None:
    for worker in numba.prange(workers):
        _share(addresses, columns, dot, sums, np.int64(worker), workers)
