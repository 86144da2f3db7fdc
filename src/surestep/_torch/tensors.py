"""Tensors' layouts, version counters and shards, and operations on lists of them."""

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode  # noqa: F401

copy_each_, max_of_each, norm_of_each = torch._foreach_copy_, torch._foreach_max, torch._foreach_norm
add_each_, multiply_each_ = torch._foreach_add_, torch._foreach_mul_


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a check that its arguments match these strided tensors in type, device, dtype, shape and strides.

    It keeps no tensor alive, fails for a tensor given twice, and is five times faster than comparing in Python.
    """
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check


def share_version_counter(tensor: Tensor, owner: Tensor) -> Tensor:
    """Return `tensor`'s data as a tensor whose in-place changes are counted together with `owner`'s."""
    alias = owner.detach()
    alias.data = tensor
    return alias


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Return how often each tensor was changed in place. Inference tensors keep no count."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def is_known_zero(tensor: Tensor) -> bool:
    """Whether this is one of autograd's zeros, which have no memory. Reading one in a dispatch mode crashes."""
    return tensor._is_zerotensor()


def stored_values(sparse: Tensor) -> Tensor:
    """Return the values that a sparse tensor stores, as a view, without summing repeated indices."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def is_dtensor(tensor: object) -> bool:
    # Nobody can hold a DTensor before its module is imported, and importing it is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, the same object on every call, or a plain tensor itself."""
    if type(tensor) is Tensor or not is_dtensor(tensor):
        return tensor
    return tensor._local_tensor  # type: ignore[attr-defined]
