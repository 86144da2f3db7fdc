"""Two products in one pass over a matrix, for CPU histories that far exceed the cache. Imports Numba."""

import numba
import numpy as np
import torch
from torch import Tensor

from surestep.kernels.numba_cpu import threads
from surestep.kernels.numba_cpu.loops import _compiled

Array = np.ndarray

_PANEL_BYTES = 4096  # of each row, so that a hundred rows stay in a core's own cache
ROW_GROUP = 4


def add_then_dot_rows_(vector: Tensor, coefficients: Tensor, matrix: Tensor) -> Tensor:
    """Add `coefficients @ matrix` to `vector`, and return `matrix @ vector`. The rows come in whole groups."""
    sums = np.zeros((torch.get_num_threads(), len(matrix)))
    threads.run((_serial, _threaded), matrix.numel(), vector.numpy(), coefficients.numpy(), matrix.numpy(), sums)
    return torch.from_numpy(sums.sum(0)).to(vector.dtype)


@_compiled(fastmath={"reassoc", "contract"})
def _serial(vector: Array, coefficients: Array, matrix: Array, sums: Array, worker: int, workers: int) -> None:
    first, last = len(vector) * worker // workers, len(vector) * (worker + 1) // workers
    width = _PANEL_BYTES // vector.itemsize
    for start in range(first, last, width):
        stop = min(start + width, last)
        part = vector[start:stop]
        for row in range(0, len(matrix), ROW_GROUP):
            a, b = matrix[row, start:stop], matrix[row + 1, start:stop]
            c, d = matrix[row + 2, start:stop], matrix[row + 3, start:stop]
            of_a, of_b, of_c, of_d = coefficients[row : row + ROW_GROUP]
            for i in range(len(part)):
                part[i] += of_a * a[i] + of_b * b[i] + of_c * c[i] + of_d * d[i]
        for row in range(len(matrix) - ROW_GROUP, -1, -ROW_GROUP):  # The last rows read are the likeliest in cache.
            a, b = matrix[row, start:stop], matrix[row + 1, start:stop]
            c, d = matrix[row + 2, start:stop], matrix[row + 3, start:stop]
            with_a = with_b = with_c = with_d = vector.dtype.type(0)
            for i in range(len(part)):
                with_a += part[i] * a[i]
                with_b += part[i] * b[i]
                with_c += part[i] * c[i]
                with_d += part[i] * d[i]
            for offset, total in enumerate((with_a, with_b, with_c, with_d)):
                sums[worker, row + offset] += total


@_compiled(parallel=True)
def _threaded(vector: Array, coefficients: Array, matrix: Array, sums: Array, workers: int) -> None:
    for worker in numba.prange(workers):
        _serial(vector, coefficients, matrix, sums, np.int64(worker), workers)
