"""Copy-on-write tensors. Whoever asks torch for the writable address of one gets memory of their own first."""

import torch
from torch import Tensor

lazy_copy, is_lazily_copied = torch._lazy_clone, torch._C._is_cow_tensor  # type: ignore[attr-defined]


def can_copy_lazily(tensor: Tensor, views: int) -> bool:
    """Whether torch owns the memory, and nobody holds an address to write through, as NumPy and DLPack do.

    `views` is how many other tensors of the same memory the caller has.
    """
    storage = tensor.untyped_storage()
    is_own = storage.resizable() and not storage.is_shared() and not tensor.is_pinned()
    holders = tensor._use_count(), torch._C._storage_Use_Count(storage._cdata)  # type: ignore[attr-defined]
    return is_own and holders == (1, views + 2)  # The tensor and `storage` hold the memory too.


def still_shared(tensor: Tensor, copy: Tensor) -> bool:
    """Whether `copy` is a lazy copy of the tensor, and neither has been written to."""
    if type(copy) is not Tensor or tensor.layout != torch.strided or not is_lazily_copied(copy):
        return False
    return torch._C._data_address(tensor) == torch._C._data_address(copy)  # type: ignore[attr-defined]
