"""Tensors' layouts, version counters and shards, and operations on lists of them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep._torch.features import Feature

_feature = Feature("the optimizers and the guard")


def _foreach(name: str) -> Any:
    """From torch 2.16 on, the operations on lists are public."""
    public = vars(torch).get("foreach")
    return getattr(torch, f"_foreach_{name}") if public is None else getattr(public, name)


@_feature
def copy_each_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    _foreach("copy_")(targets, sources)


@_feature
def add_each_(targets: list[Tensor], terms: list[Tensor], alpha: float) -> None:
    _foreach("add_")(targets, terms, alpha=alpha)


@_feature
def multiply_each_(targets: list[Tensor], factor: float) -> None:
    _foreach("mul_")(targets, factor)


@_feature
def max_of_each(tensors: list[Tensor]) -> Sequence[Tensor]:
    return _foreach("max")(tensors)


@_feature
def norm_of_each(tensors: Sequence[Tensor], order: float) -> Sequence[Tensor]:
    return _foreach("norm")(tensors, ord=order)


@_feature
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


@_feature
def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Return how often each tensor was changed in place. Inference tensors keep no count."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


@Feature("explain()")
def is_known_zero(tensor: Tensor) -> bool:
    """Whether this is one of autograd's zeros, which have no memory. Reading one in a dispatch mode crashes."""
    return tensor._is_zerotensor()


@Feature("sparse tensors")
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
    return _local_tensor(tensor)


@Feature("sharded tensors")
def _local_tensor(sharded: Any) -> Tensor:
    return sharded._local_tensor
