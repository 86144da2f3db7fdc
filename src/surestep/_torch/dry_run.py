"""Runs a model without its weights, and follows what each value was computed from."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from surestep._torch.dispatch import DispatchMode
from surestep._torch.features import Feature

_feature = Feature("split_model")


def _memory_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


@_feature
def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _takes_only_the_shape(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


class DryRun(DispatchMode):
    """While active, an operation on a hollow tensor computes nothing, and gives zeros of the right shape.

    All else is computed on the CPU, so code that reads values runs too, as it would not on the meta device.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ambient: frozenset[Hashable] = frozenset()  # Sources of all that is computed from now on.
        self._sources: dict[StorageWeakRef, frozenset[Hashable]] = {}
        self._hollow: set[StorageWeakRef] = set()

    def hollow(self, like: Tensor) -> Tensor:
        """Return a tensor of this shape and dtype that takes no memory."""
        tensor = torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)
        self._hollow.add(_memory_of(tensor))
        return tensor

    def mark(self, tensor: Tensor, sources: Iterable[Hashable]) -> Tensor:
        self._sources[_memory_of(tensor)] = frozenset(sources)
        return tensor

    def sources(self, value: Any) -> frozenset[Hashable]:
        return frozenset().union(*(self._sources.get(_memory_of(tensor), ()) for tensor in _tensors(value)))

    @_feature
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors((args, kwargs))
        name = func.overloadpacket.__name__
        is_hollow = [tensor.numel() > 1 and _memory_of(tensor) in self._hollow for tensor in inputs]
        if func.is_view or not any(is_hollow):
            result = func(*args, **kwargs)
        elif func._schema.is_mutable:
            result = args[0]
        else:
            on_meta = torch.utils._pytree.tree_map_only(
                Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), (args, kwargs)
            )
            shapes = func(*on_meta[0], **on_meta[1] | ({"device": "meta"} if "device" in kwargs else {}))
            stays_hollow = all(is_hollow) and not _takes_only_the_shape(name)
            fill = self.hollow if stays_hollow else lambda like: torch.zeros_like(like, device="cpu")
            result = torch.utils._pytree.tree_map_only(Tensor, fill, shapes)
        sources = self.ambient | self.sources(() if _takes_only_the_shape(name) else inputs)
        shared = set() if func._schema.is_mutable else set(map(_memory_of, inputs))
        for tensor in _tensors(result):
            if _memory_of(tensor) not in shared:
                self.mark(tensor, sources)
        return result
