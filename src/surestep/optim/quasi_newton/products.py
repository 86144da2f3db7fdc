"""Products of a wide matrix and a vector, the cost of a quasi-Newton iteration.

A CPU BLAS may run a matrix-vector product on one thread (MKL does on AMD), but it spreads a batch over all of them. So
on a CPU the columns are cut into a batch of blocks.
"""

import torch
from torch import Tensor

from surestep.kernels.backends import backend_name

_SMALLEST_CUT = 2**18  # elements
_SMALLEST_FUSED = 2**25  # bytes


def dot_rows(matrix: Tensor, vector: Tensor) -> Tensor:
    """`matrix @ vector`."""
    if not _worth_cutting(matrix):
        return matrix @ vector
    blocks, pieces, cut = _cut(matrix, vector)
    result = torch.bmm(pieces, blocks.mT).sum((0, 1))
    return result if cut == len(vector) else result.addmv_(matrix[:, cut:], vector[cut:])


def add_rows_(vector: Tensor, coefficients: Tensor, matrix: Tensor, beta: int = 1) -> Tensor:
    """Set `vector` to `beta * vector + coefficients @ matrix`."""
    if not _worth_cutting(matrix):
        return vector.addmv_(matrix.T, coefficients, beta=beta)
    blocks, pieces, cut = _cut(matrix, vector)
    pieces.baddbmm_(coefficients.expand(len(blocks), 1, -1), blocks, beta=beta)
    if cut < len(vector):
        vector[cut:].addmv_(matrix[:, cut:].T, coefficients, beta=beta)
    return vector


def add_then_dot_rows_(vector: Tensor, coefficients: Tensor, matrix: Tensor) -> Tensor:
    """`add_rows_`, then `dot_rows` with the result."""
    if matrix.nbytes < _SMALLEST_FUSED or backend_name(matrix.device, matrix.dtype) != "numba":
        return dot_rows(matrix, add_rows_(vector, coefficients, matrix))
    from surestep.optim.quasi_newton import fused_products

    grouped = len(matrix) - len(matrix) % fused_products.ROW_GROUP
    if grouped == len(matrix):
        return fused_products.add_then_dot_rows_(vector, coefficients, matrix)
    add_rows_(vector, coefficients[grouped:], matrix[grouped:])
    products = fused_products.add_then_dot_rows_(vector, coefficients[:grouped], matrix[:grouped])
    return torch.cat([products, dot_rows(matrix[grouped:], vector)])


def _worth_cutting(matrix: Tensor) -> bool:
    return matrix.is_cpu and matrix.numel() >= _SMALLEST_CUT


def _cut(matrix: Tensor, vector: Tensor) -> tuple[Tensor, Tensor, int]:
    """One block of columns per thread, the matching pieces of the vector, and how many columns they cover."""
    rows, columns = matrix.shape
    count = min(torch.get_num_threads(), columns)
    width = columns // count
    blocks = matrix.as_strided((count, rows, width), (width, matrix.stride(0), 1))
    return blocks, vector[: count * width].view(count, 1, width), count * width
