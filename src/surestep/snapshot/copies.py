"""Copies of tensors, kept from one step to the next so that taking them again costs little."""

import collections
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.tensors import copy_each_, layout_check
from surestep.kernels import TensorList, layout
from surestep.runtime.readout import reads_are_free

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
LARGE_BYTES = 2**20


class Saved(NamedTuple):
    """A tensor, a view that remembers its memory and shape, and a copy of that view."""

    tensor: Tensor
    view: Tensor
    copy: Tensor


def is_watched(tensor: Tensor) -> bool:
    """Training cannot write to inference tensors, and the kernels cannot read meta or nested ones."""
    return not (tensor.is_inference() or tensor.is_meta or tensor.is_nested)


def same_bits(values: Tensor, copy: Tensor) -> bool:
    if type(values) is not Tensor or values.dtype != copy.dtype or values.is_neg() or values.is_quantized:
        return False
    bits = _INTEGERS[values.dtype.itemsize]
    return torch.equal(values.view(bits), copy.view(bits))


def by_kind(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[tuple[torch.device, list[tuple[Tensor, Tensor]]]]:
    kinds = collections.defaultdict(list)
    for pair in pairs:
        kinds[pair[0].device, pair[0].dtype].append(pair)
    return ((device, same) for (device, _), same in kinds.items())


def _is_large(values: Tensor) -> bool:
    """On an accelerator, comparing would take as long as copying, and make the host wait."""
    return values.is_cpu and values.numel() * values.itemsize >= LARGE_BYTES


def _room_for(values: Tensor, earlier: Saved | None) -> Tensor:
    if earlier is not None and _is_large(values):
        copy = earlier.copy
        if (copy.shape, copy.dtype, copy.device) == (values.shape, values.dtype, values.device):
            return copy
    return torch.empty_like(values)


class TensorCopies:
    """Copies of the tensors among `found`. Large ones take over their memory from `earlier`.

    A large tensor is copied only if it differs. Copy-on-write would spare that read too, but it misses writes through
    a kept address, and breaks `resize_`.
    """

    def __init__(self, found: list[Tensor | None], earlier: Mapping[int, Saved] | None = None) -> None:
        self._found = found
        self._tensors = list({id(t): t for t in found if t is not None and is_watched(t)}.values())
        self.saved: dict[int, Saved] = {}
        small = []
        self._large = []
        for tensor in self._tensors:
            # Through `.data`, putting a weight back does not spoil a graph that another guard has yet to use.
            view = tensor.data if type(tensor) is nn.Parameter else tensor.detach()
            values = layout.writable_values(view)
            copy = _room_for(values, (earlier or {}).get(id(tensor)))
            self.saved[id(tensor)] = Saved(tensor, view, copy)
            if _is_large(values):
                self._large.append((values, copy))
            else:
                small.append((values, copy))
        self._batches = [tuple(zip(*same, strict=True)) for _, same in by_kind(small)]
        has_addresses = all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in self._tensors)
        self._layouts_match = layout_check(self._tensors) if has_addresses else None
        self._addresses = list(map(Tensor.data_ptr, self._tensors)) if has_addresses else []
        self._floats: list[TensorList] | None = None
        self._is_retained = False
        self._copy()

    def retain(self) -> None:
        """Keep these copies as they are for good: `renewed` will take other memory."""
        self._is_retained = True

    def _copy(self) -> None:
        for sources, copies in self._batches:
            copy_each_(copies, sources)
        for values, copy in self._large:
            if not same_bits(values, copy):
                copy.copy_(values)

    def _are_in_place(self, found: list[Tensor | None]) -> bool:
        return (
            self._layouts_match is not None
            and len(found) == len(self._found)
            and all(map(operator.is_, found, self._found))
            and self._layouts_match(*self._tensors)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )

    def renewed(self, found: list[Tensor | None]) -> "TensorCopies":
        """Return copies of these tensors as they are now. They may take this object's memory."""
        if self._is_retained:
            return TensorCopies(found)
        if not self._are_in_place(found):
            return TensorCopies(found, self.saved)
        self._copy()
        return self

    def are_known_finite(self, found: list[Tensor | None]) -> bool:
        """The usual case at little cost: the same tensors as were copied, on the host, and all finite."""
        if not self._are_in_place(found):
            return False
        if self._floats is None:
            values = (layout.writable_values(saved.view) for saved in self.saved.values())
            floats = [each for each in values if each.is_floating_point()]
            self._floats = [TensorList(floats)] if floats else []
        return all(reads_are_free(floats.tensors[0].device) and floats.is_finite() for floats in self._floats)
