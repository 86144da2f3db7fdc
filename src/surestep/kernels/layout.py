"""Views that let kernels see any tensor as real and strided, and the test of what fused kernels can address."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from surestep._torch.tensors import local_shard, stored_values

_Item = TypeVar("_Item")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def real_view(tensor: Tensor) -> Tensor:
    """View complex numbers as pairs of reals. A lazily conjugated tensor is seen as it lies in memory."""
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)


def summed_values(tensor: Tensor, wide: torch.dtype) -> Tensor:
    """Return a strided tensor with the same non-zero values as this rank's part of `tensor`."""
    tensor = local_shard(tensor)
    if tensor.layout == torch.strided:
        return tensor
    if tensor.is_sparse and not tensor.is_coalesced():
        # Repeated indices must be added before squaring, and their sum may not fit the tensor's own dtype.
        tensor = tensor.to(wide.to_complex() if tensor.is_complex() else wide).coalesce()
    return stored_values(tensor)


def writable_values(tensor: Tensor) -> Tensor:
    """Return a real view that holds each stored value of this rank's part of `tensor` once."""
    tensor = local_shard(tensor)
    tensor = real_view(tensor if tensor.layout == torch.strided else stored_values(tensor))
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if stride == 0 and size > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def comparable_values(tensor: Tensor) -> Tensor:
    """Like `writable_values`, but only to read. Float8 is widened, since torch can hardly compute with it."""
    values = writable_values(tensor.detach())
    return values.float() if values.dtype.itemsize == 1 else values


def is_plain(tensor: Tensor) -> bool:
    """Whether kernels take this tensor as it is, so that a plan for it can be reused without making views."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout == torch.strided
        and not tensor.is_complex()
        and not any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    )


def addressable(*tensors: Tensor) -> bool:
    """Whether the tensors each fill a block of memory without gaps, all in the same order."""
    first = tensors[0]
    if any(type(t) not in _PLAIN_TYPES or t.is_neg() or t.shape != first.shape for t in tensors):
        return False
    if all(t.is_contiguous() for t in tensors):
        return True
    expected = 1
    for dim in sorted(range(first.dim()), key=first.stride):
        if first.size(dim) > 1 and any(t.stride(dim) != expected for t in tensors):
            return False
        expected *= first.size(dim)
    return True


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """Return the indices of strided tensors whose stretches of memory meet another's."""
    spans = []
    for index, tensor in enumerate(tensors):
        if tensor.numel() and (start := _address(tensor)):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((start, start + (last + 1) * tensor.element_size(), index))
    found: set[int] = set()
    reach = 0
    furthest = -1
    for start, stop, index in sorted(spans):
        if start < reach:
            found |= {furthest, index}
        if stop > reach:
            reach = stop
            furthest = index
    return found


def _address(tensor: Tensor) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError:  # A wrapper subclass has no memory of its own.
        return 0


def pick(items: Sequence[_Item], indices: Sequence[int]) -> Sequence[_Item]:
    """Return the items at ascending `indices`."""
    return items if len(indices) == len(items) else [items[index] for index in indices]


def holds_more_than_a_mask(tensor: Tensor) -> Tensor:
    """Whether there is a NaN or +inf. Masks hold −inf on purpose."""
    return ~(comparable_values(tensor) < torch.inf).all()
