"""A snapshot of a model's buffers, to judge what a step did to them and to undo it."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

import surestep.kernels as kernels
from surestep._torch.modules import buffer_tables
from surestep._torch.tensors import local_shard, max_of_each, stored_values
from surestep.kernels import layout, reference
from surestep.kernels.reference.buckets import buckets
from surestep.runtime.readout import reads_are_free
from surestep.snapshot.copies import Saved, TensorCopies, by_kind, is_watched, same_bits

# torch's own layers set no attribute in forward, except these.
_KEEPING_STATE = (nn.Embedding, nn.EmbeddingBag, nn.RNNBase)
_STATELESS = {kind for kind in vars(nn).values() if isinstance(kind, type) and not issubclass(kind, _KEEPING_STATE)} - {
    nn.Module
}


def _is_writable_float(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and is_watched(tensor)


def _alike(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.is_nested or second.is_nested:
        return first is second
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _has_new_values(before: Tensor, sparse: Tensor) -> bool:
    """An in-place operation on a sparse tensor may swap its indices and values for others."""
    return not before.is_sparse or not stored_values(before).is_set_to(stored_values(sparse))


def _defects(tensors: Sequence[Tensor]) -> Tensor:
    """Return for each tensor whether it holds anything non-finite, a NaN, and a +inf."""
    totals = kernels.TensorList(tensors).square_sums(per_tensor=True).sum(1)
    values = [view if view.numel() else view.new_zeros(1) for view in map(layout.comparable_values, tensors)]
    peaks = torch.stack([peak.to(totals.device) for peak in max_of_each(values)])
    return torch.stack([~totals.isfinite(), totals.isnan(), peaks.isposinf()], dim=1)


def _write_back(values: Tensor, copy: Tensor) -> None:
    """Leave unchanged host memory alone. It may be a read-only file mapping, and writing to that is a crash."""
    if not (values.is_cpu and same_bits(values, copy)):
        values.copy_(copy)


def _renormalises(module: nn.Module) -> bool:
    """Whether this is an embedding with `max_norm`, whose forward writes to its weight."""
    return vars(module).get("max_norm") is not None and type(getattr(module, "weight", None)) is nn.Parameter


def current_values(modules: Sequence[nn.Module]) -> dict[int, Tensor]:
    """Return each floating-point buffer by its id."""
    buffers = (buffer for module in modules for buffer in module.buffers(recurse=False))
    return {id(buffer): buffer for buffer in buffers if _is_writable_float(buffer)}


class ModuleState:
    """These modules' own buffers. All are copied, since batch norm and `.data` write without leaving a mark.

    The snapshot may overwrite the `spare` copies of an earlier one.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        *,
        with_weights: bool = False,
        all_attributes: bool = False,
        spare: TensorCopies | None = None,
    ) -> None:
        self._tables = buffer_tables(modules)
        # A cache is a buffer and the attributes that describe it, so they go back together.
        self._attributes = {
            id(module): (module, vars(module).copy())
            for module in modules
            if all_attributes or type(module) not in _STATELESS or self._tables[id(module)]
        }
        self._all_attributes = all_attributes
        if with_weights:
            writers = (
                module for module, found in self._attributes.values() if "max_norm" in found and _renormalises(module)
            )
            self._tables |= {-id(module): {"weight": module.get_parameter("weight")} for module in writers}
        self._before = {key: dict(table.items()) for key, table in self._tables.items() if table}
        self.copies: TensorCopies | None = None
        self._saved: dict[int, Saved] = {}
        if self._before:
            self.copies = TensorCopies(self._entries()) if spare is None else spare.renewed(self._entries())
            self._saved = self.copies.saved

    def _entries(self) -> list[Tensor | None]:
        return [entry for table in self._tables.values() if table for entry in table.values()]

    def is_spoiled(self) -> bool:
        """The host waits."""
        _, flags = self.spoiled()
        return flags is not None and not flags.is_meta and bool(flags.any())

    def noted_values(self) -> dict[int, Tensor]:
        """Return each floating-point buffer's values as they were noted, by its id."""
        return {key: copy for key, (tensor, _, copy) in self._saved.items() if _is_writable_float(tensor)}

    def value_of(self, module: nn.Module, name: str) -> Tensor | None:
        """Return the copy of one buffer's stored values."""
        saved = self._saved.get(id(self._before.get(id(module), {}).get(name)))
        return None if saved is None else saved.copy

    def is_empty(self) -> bool:
        return not self._before

    def retake(self, modules: Sequence[nn.Module]) -> None:
        """Note afresh those of these modules that the snapshot covers."""
        shared = [module for module in modules if id(module) in self._tables]
        self._attributes |= {id(module): (module, vars(module).copy()) for module in shared}
        keys = [key for module in shared for key in (id(module), -id(module)) if self._tables.get(key)]
        self._before |= {key: dict(self._tables[key].items()) for key in keys}
        kept = {id(tensor) for table in self._before.values() for tensor in table.values()}
        retaken = TensorCopies([entry for key in keys for entry in self._before[key].values()])
        self._saved = {key: saved for key, saved in self._saved.items() if key in kept} | retaken.saved

    @torch.no_grad()
    def has_changed(self) -> bool:
        """The host waits."""
        if any(now is not self._before.get(key, {}).get(name) for key, name, _, now in self._slots()):
            return True
        pairs = ((layout.writable_values(tensor), copy) for tensor, _, copy in self._saved.values())
        return not all(itertools.starmap(same_bits, pairs))

    def _slots(self) -> Iterator[tuple[int, str, Tensor | None, Tensor | None]]:
        """Yield each buffer's module id and name, a view of the tensor that was there, and the one that is."""
        for key, table in self._tables.items():
            for name, now in table.items() if table else ():
                before = self._before.get(key, {}).get(name)
                yield key, name, self._saved[id(before)][1] if id(before) in self._saved else before, now

    def spoiled(self) -> tuple[list[tuple[int, str]], Tensor | None]:
        """Return the buffers that may have turned non-finite, and for each whether it has."""
        if not any(self._tables.values()) or (self.copies and self.copies.are_known_finite(self._entries())):
            return [], None
        return self._spoiled()

    @torch.no_grad()
    def _spoiled(self) -> tuple[list[tuple[int, str]], Tensor | None]:
        floats = [slot for slot in self._slots() if slot[3] is not None and _is_writable_float(slot[3])]
        current = [now for *_, now in floats if now is not None]
        if not current or (reads_are_free(current[0].device) and kernels.TensorList(current).is_finite()):
            return [], None
        kept: dict[tuple[int, str], tuple[Tensor, Tensor]] = {}
        fresh: dict[tuple[int, str], Tensor] = {}
        for (key, name, before, _), now in zip(floats, current, strict=True):
            saved = self._saved.get(id(self._before.get(key, {}).get(name)))
            if saved is not None and _alike(before, now):
                kept[key, name] = saved[2], now
            else:
                fresh[key, name] = layout.holds_more_than_a_mask(now)[None]
        flags = list(fresh.values())
        if kept:
            earlier, later = map(_defects, zip(*kept.values(), strict=True))
            flags.append((later & ~earlier.to(later.device)).any(1))
        return [*fresh, *kept], torch.cat([flag.to(flags[0].device) for flag in flags])

    def reshaped(self) -> bool:
        """Whether a buffer came, changed shape, or changed along with an attribute. No select can undo that."""
        for key, name, before, now in self._slots():
            replaced = now is not self._before.get(key, {}).get(name)
            if not _alike(before, now) or (replaced and key in self._attributes and self._changed_attributes(key)):
                return True
            if before is not None and now is not None and now.is_sparse and _has_new_values(before, now):
                return True
            if replaced and not all(
                t is not None and layout.is_plain(t) and not t.is_inference() for t in (before, now)
            ):
                return True
        return False

    def _changed_attributes(self, key: int) -> list[str]:
        module, before = self._attributes[key]
        return [name for name, value in vars(module).items() if name not in before or before[name] is not value]

    def _restore_attributes(self, key: int) -> None:
        module, before = self._attributes[key]
        for name in self._changed_attributes(key):
            del vars(module)[name]
        vars(module).update(before)

    @torch.no_grad()
    def restore(self) -> None:
        for key, table in self._tables.items():
            before = self._before.get(key, {})
            now = dict(table.items())
            changed = [name for name in before | now if name not in before or before[name] is not now.get(name)]
            for name in changed:
                if name in before:
                    table[name] = before[name]
                else:
                    del table[name]
            if key in self._attributes and (changed or self._all_attributes):
                self._restore_attributes(key)
        for tensor, view, copy in self._saved.values():
            if local_shard(tensor) is tensor and tensor.layout in (torch.strided, torch.sparse_coo):
                tensor.data = view
            _write_back(layout.writable_values(view), copy)

    @torch.no_grad()
    def restore_if(self, skipped: Tensor) -> None:
        """Undo the step by selects on the device. No buffer may have been `reshaped`."""
        pairs = []
        for key, name, _, now in self._slots():
            saved = self._saved.get(id(self._before.get(key, {}).get(name)))
            if saved is not None and now is not None:
                if now is not saved[0]:  # The new tensor may be part of the caller's batch.
                    now = self._tables[key][name] = now.detach().clone()
                pairs.append((layout.writable_values(now), saved[2]))
        for device, same in by_kind(pairs):
            flag = reference.moved(skipped, device, torch.bool)
            for bucket in buckets(same, device):
                bucket.write(0, torch.where(flag, bucket.read(1), bucket.read(0)))
