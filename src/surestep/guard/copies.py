"""Copies of buffers, kept from one step to the next so that taking them again costs little."""

import collections
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep._torch.lazy_copies import can_copy_lazily, is_lazily_copied, lazy_copy, still_shared
from surestep._torch.tensors import copy_each_, layout_check
from surestep.kernels import TensorList, layout
from surestep.runtime.readout import reads_are_free

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGE_BYTES = 2**20
# A write to a lazily copied buffer costs several plain copies, so one that was written waits this many steps.
_PATIENCE = 32


class Saved(NamedTuple):
    """A buffer, a view that remembers its memory and shape, and a copy of that view."""

    tensor: Tensor
    view: Tensor
    copy: Tensor

    def is_untouched(self) -> bool:
        """Whether the buffer is known, without a read, not to have changed."""
        return still_shared(self.tensor, self.copy)


def is_watched(tensor: Tensor) -> bool:
    """Training cannot write to inference tensors, and the kernels cannot read meta or nested ones."""
    return not (tensor.is_inference() or tensor.is_meta or tensor.is_nested)


def same_bits(values: Tensor, copy: Tensor) -> bool:
    if type(values) is not Tensor or values.is_neg() or values.is_quantized:
        return False
    bits = _INTEGERS[values.dtype.itemsize]
    return torch.equal(values.view(bits), copy.view(bits))


def by_kind(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[tuple[torch.device, list[tuple[Tensor, Tensor]]]]:
    kinds = collections.defaultdict(list)
    for pair in pairs:
        kinds[pair[0].device, pair[0].dtype].append(pair)
    return ((device, same) for (device, _), same in kinds.items())


def _is_large(tensor: Tensor) -> bool:
    """On an accelerator a copy takes little time, and CUDA graphs need memory to stay where it is."""
    return tensor.is_cpu and layout.is_plain(tensor) and tensor.nbytes >= _LARGE_BYTES and layout.addressable(tensor)


class _LargeCopy:
    """Once a buffer has stayed the same for a step, it shares its memory with the copy until either is written to."""

    def __init__(self, tensor: Tensor) -> None:
        view = tensor.detach()
        self.saved = Saved(tensor, view, lazy_copy(view) if is_lazily_copied(view) else view.clone())
        self._is_lazy, self._wait = self.saved.is_untouched(), 0

    def renew(self) -> None:
        tensor, view, copy = self.saved
        if self.saved.is_untouched():
            return
        self._wait, self._is_lazy = _PATIENCE if self._is_lazy else self._wait - 1, False
        if not same_bits(view, copy):
            self._wait = _PATIENCE
            copy.copy_(view)
        elif self._wait <= 0 and can_copy_lazily(tensor, views=1):
            self.saved, self._is_lazy = Saved(tensor, view, lazy_copy(view)), True


class BufferCopies:
    """`found` are the entries of modules' tables of buffers. Large ones take over their copies from `earlier`."""

    @torch.no_grad()
    def __init__(self, found: list[Tensor | None], earlier: "BufferCopies | None" = None) -> None:
        self._found = found
        tensors = {id(tensor): tensor for tensor in found if tensor is not None and is_watched(tensor)}
        kept: dict[int, _LargeCopy] = {} if earlier is None else earlier._large
        self._large: dict[int, _LargeCopy] = {
            key: kept.get(key) or _LargeCopy(t) for key, t in tensors.items() if _is_large(t)
        }
        self._small = [tensor for key, tensor in tensors.items() if key not in self._large]
        pairs = [(values.detach(), torch.empty_like(values)) for values in map(layout.writable_values, self._small)]
        self.saved = {id(t): Saved(t, t.detach(), copy) for t, (_, copy) in zip(self._small, pairs, strict=True)}
        self._batches = [tuple(zip(*same, strict=True)) for _, same in by_kind(pairs)]
        self._layouts_match = layout_check(self._small) if all(map(layout.is_plain, self._small)) else None
        self._addresses = [] if self._layouts_match is None else list(map(Tensor.data_ptr, self._small))
        self._floats: TensorList | None = None
        self._copy_small()
        for key in self._large:
            if key in kept:
                self._renew_large(key)
            self.saved[key] = self._large[key].saved

    def _copy_small(self) -> None:
        for sources, copies in self._batches:
            copy_each_(copies, sources)

    def _renew_large(self, key: int) -> None:
        tensor, view, _ = self._large[key].saved
        if tensor.dtype != view.dtype or not tensor.is_set_to(view):
            self._large[key] = _LargeCopy(tensor)
        else:
            self._large[key].renew()
        self.saved[key] = self._large[key].saved

    def _are_in_place(self, found: list[Tensor | None]) -> bool:
        return (
            self._layouts_match is not None
            and len(found) == len(self._found)
            and all(map(operator.is_, found, self._found))
            and self._layouts_match(*self._small)
            and list(map(Tensor.data_ptr, self._small)) == self._addresses
        )

    def renewed(self, found: list[Tensor | None]) -> "BufferCopies":
        """Return copies of these buffers as they are now. They may take this object's memory."""
        if not self._are_in_place(found):
            return BufferCopies(found, self)
        self._copy_small()
        for key in self._large:
            self._renew_large(key)
        return self

    def are_known_finite(self, found: list[Tensor | None]) -> bool:
        """The usual case at little cost: the same buffers as were copied, on the host, and none has gone wrong."""
        if not self._are_in_place(found) or not all(large.saved.is_untouched() for large in self._large.values()):
            return False
        if self._floats is None:
            floats = [tensor for tensor in self._small if tensor.is_floating_point()]
            self._floats = TensorList(floats or [torch.empty(0, device="cpu")])
        return reads_are_free(self._floats.tensors[0].device) and self._floats.is_finite()
