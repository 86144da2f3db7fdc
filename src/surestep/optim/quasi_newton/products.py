"""Products of a wide matrix and a vector, the cost of a quasi-Newton iteration.

A CPU BLAS may run a matrix-vector product on one thread (MKL does on AMD), but it spreads a batch over all of them. So
the columns are cut into a batch of blocks. The cut depends on the shape alone, so rounding ignores the thread count.
"""

import math

import torch
from torch import Tensor

_BLOCK_COLUMNS = 16384
_SMALLEST_CUT = 2**18  # elements


def dot_rows(matrix: Tensor, vector: Tensor) -> Tensor:
    """`matrix @ vector`."""
    blocks = _blocks(matrix)
    if blocks is None:
        return matrix @ vector
    count, _, width = blocks.shape
    cut = count * width
    result = torch.bmm(vector[:cut].view(count, 1, width), blocks.mT).sum((0, 1))
    return result if cut == len(vector) else result.addmv_(matrix[:, cut:], vector[cut:])


def combine_rows(coefficients: Tensor, matrix: Tensor) -> Tensor:
    """`coefficients @ matrix`."""
    blocks = _blocks(matrix)
    if blocks is None:
        return coefficients @ matrix
    count, rows, width = blocks.shape
    cut = count * width
    result = torch.bmm(coefficients.expand(count, 1, rows), blocks).view(cut)
    return result if cut == matrix.shape[1] else torch.cat([result, coefficients @ matrix[:, cut:]])


def _blocks(matrix: Tensor) -> Tensor | None:
    if not matrix.is_cpu or matrix.numel() < _SMALLEST_CUT:
        return None
    rows, columns = matrix.shape
    count = 2 * math.ceil(columns / (2 * _BLOCK_COLUMNS))
    width = columns // count
    return matrix.as_strided((count, rows, width), (width, matrix.stride(0), 1))
