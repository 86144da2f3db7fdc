"""Products of a wide matrix and a vector: the cost of a quasi-Newton iteration, and bound by memory traffic.

On a CPU, large ones run in a compiled loop. A BLAS may use one thread for them (MKL does on AMD), and cannot form two
products in one pass.
"""

from torch import Tensor

from surestep.kernels.backends import backend_name

_SMALLEST_COMPILED = 2**19  # elements


def dot_rows(matrix: Tensor, vector: Tensor) -> Tensor:
    """`matrix @ vector`."""
    result = _compiled_sweep(matrix, vector, None, dot=True)
    return matrix @ vector if result is None else result


def add_rows_(vector: Tensor, coefficients: Tensor, matrix: Tensor) -> Tensor:
    """Add `coefficients @ matrix` to `vector`."""
    result = _compiled_sweep(matrix, vector, coefficients, dot=False)
    return vector.addmv_(matrix.T, coefficients) if result is None else result


def add_then_dot_rows_(vector: Tensor, coefficients: Tensor, matrix: Tensor) -> Tensor:
    """`add_rows_`, then `dot_rows` with the result."""
    result = _compiled_sweep(matrix, vector, coefficients, dot=True)
    return matrix @ vector.addmv_(matrix.T, coefficients) if result is None else result


def _compiled_sweep(matrix: Tensor, vector: Tensor, coefficients: Tensor | None, dot: bool) -> Tensor | None:
    """None where the compiled loop does not apply."""
    if matrix.numel() < _SMALLEST_COMPILED or not matrix.is_cpu or backend_name(matrix.device, matrix.dtype) != "numba":
        return None
    rows, columns = matrix.shape
    for tensor, shape in ((matrix, matrix.shape), (vector, (columns,)), (coefficients, (rows,))):
        if tensor is not None and not (
            type(tensor) is Tensor
            and tensor.is_cpu
            and tensor.dtype == matrix.dtype
            and tensor.shape == shape
            and tensor.is_contiguous()
        ):
            return None
    from surestep.optim.solvers.bfgs.numba_products import sweep  # Importing Numba is slow.

    return sweep(matrix, vector, coefficients, dot)
