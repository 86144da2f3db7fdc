"""Parameters of any dtype, layout and device, seen as one real vector."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from surestep.kernels.backends import wide_dtype


def real_size(parameter: Tensor) -> int:
    return parameter.numel() * (2 if parameter.is_complex() else 1)


def working_dtype(parameters: Iterable[Tensor]) -> torch.dtype:
    """float64 if any parameter has that precision, else float32."""
    return functools.reduce(torch.promote_types, (p.dtype.to_real() for p in parameters), torch.float32)


def largest(vector: Tensor) -> Tensor:
    """The largest magnitude, or NaN."""
    if vector.shape[0] < 2**15:  # Beyond, a temporary vector costs more than two further calls.
        return vector.abs().max()
    low, high = vector.aminmax()
    return torch.maximum(low.neg_(), high)


def norm(vector: Tensor) -> float:
    """The Euclidean norm, whose squares stay in range."""
    size = largest(vector).item()
    return size and size * torch.linalg.vector_norm(vector / size).item()


def widen(tensor: Tensor) -> Tensor:
    """In float64, on the CPU if the tensor's device has none."""
    return tensor.double() if wide_dtype(tensor.device) == torch.float64 else tensor.cpu().double()


def narrow(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Undo `widen`. The cast comes first, since the device may have no float64."""
    return tensor.to(dtype).to(device)


class FlatView:
    """Copies between parameters and vectors. Elements are in logical order, so memory layout plays no part."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.sizes = [real_size(p) for p in parameters]
        self.dtype = working_dtype(parameters)
        self.device = parameters[0].device
        self.wide_device = self.device if wide_dtype(self.device) == torch.float64 else torch.device("cpu")
        self._rounds = any(p.dtype.to_real() != self.dtype for p in parameters)
        self.units: Tensor | None = None  # Powers of two, in which positions and gradients are read and written.

    def widen(self, tensor: Tensor) -> Tensor:
        """In float64, beside the other wide vectors."""
        return widen(tensor).to(self.wide_device)

    def narrow(self, vector: Tensor) -> Tensor:
        return narrow(vector, self.device, self.dtype)

    def precision(self, loss_dtype: torch.dtype) -> torch.finfo:
        """The coarsest among the loss's and the parameters'."""
        return max(map(torch.finfo, {loss_dtype, *(p.dtype for p in self.parameters)}), key=lambda info: info.eps)

    def flatten(self, tensors: Iterable[Tensor]) -> Tensor:
        """A new vector from one tensor per parameter."""
        real = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors)
        return torch.cat([t.flatten().to(self.device, self.dtype) for t in real])

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """New tensors like the parameters."""
        pieces = zip(self.parameters, vector.split(self.sizes), strict=True)
        return [_copy(torch.empty_like(parameter), piece) for parameter, piece in pieces]

    def read(self) -> Tensor:
        position = self.flatten(self.parameters)
        return position if self.units is None else position.div_(self.units)

    def read_gradient(self) -> Tensor:
        gradient = self.flatten(torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self.parameters)
        return gradient if self.units is None else gradient.mul_(self.units)

    def write(self, position: Tensor) -> Tensor:
        """Set the parameters, and return the position as they hold it: narrower ones round."""
        plain = position if self.units is None else position * self.units
        for parameter, piece in zip(self.parameters, plain.split_with_sizes(self.sizes), strict=True):
            _copy(parameter, piece)
        torch.clear_autocast_cache()  # An enclosing autocast would go on using its copies of the old weights.
        return self.read() if self._rounds else position

    def write_gradient(self, gradient: Tensor) -> None:
        plain = gradient if self.units is None else gradient / self.units
        for parameter, piece in zip(self.parameters, plain.split(self.sizes), strict=True):
            grad = parameter.grad
            if grad is None:  # The last trial took a branch without this parameter.
                parameter.grad = _copy(torch.empty_like(parameter), piece)
            elif grad.layout == torch.strided:
                # In place, since DDP and CUDA graphs hold on to the tensor, unless it was set by hand and expanded.
                parameter.grad = _copy(grad.contiguous() if 0 in grad.stride() else grad, piece)


def _copy(target: Tensor, piece: Tensor) -> Tensor:
    if target.is_complex():
        piece = torch.complex(piece[0::2], piece[1::2])
    return target.copy_(piece.view(target.shape))
