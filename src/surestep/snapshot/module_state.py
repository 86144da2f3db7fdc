"""All that forward may write to some modules, noted so that a step can judge the changes and undo them."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import surestep.kernels as kernels
from surestep._torch.modules import all_modules, buffer_tables, own_parameters, parameter_table
from surestep._torch.tensors import is_dtensor, local_shard, max_of_each, stored_values
from surestep.kernels import layout, reference
from surestep.kernels.reference.buckets import buckets
from surestep.runtime.readout import reads_are_free
from surestep.snapshot.attributes import Attributes, is_alike
from surestep.snapshot.copies import Saved, TensorCopies, by_kind, is_watched, same_bits
from surestep.snapshot.slots import Slot, Tracked, is_parameter, tensors_at

# Noting the attributes of torch's own layers would only cost time. These few set some in forward.
_KEEPING_STATE = (nn.Embedding, nn.EmbeddingBag, nn.RNNBase)
_LAYERS = {kind for kind in vars(nn).values() if isinstance(kind, type) and not issubclass(kind, _KEEPING_STATE)}
_STATELESS = _LAYERS - {nn.Module} | {DistributedDataParallel}

_LOOSE = 0  # The key of the tracked tensors that have no place in a table of torch's.


def _is_writable_float(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and is_watched(tensor)


def _has_new_values(before: Tensor, sparse: Tensor) -> bool:
    """An in-place operation on a sparse tensor may swap its indices and values for others."""
    return not before.is_sparse or not stored_values(before).is_set_to(stored_values(sparse))


def _defects(tensors: Sequence[Tensor]) -> Tensor:
    """Return for each tensor whether it holds anything non-finite, a NaN, and a +inf."""
    totals = kernels.TensorList(tensors).square_sums(per_tensor=True).sum(1)
    values = [view if view.numel() else view.new_zeros(1) for view in map(layout.comparable_values, tensors)]
    peaks = torch.stack([peak.to(totals.device) for peak in max_of_each(values)])
    return torch.stack([~totals.isfinite(), totals.isnan(), peaks.isposinf()], dim=1)


def _write_back(values: Tensor, saved: Tensor) -> None:
    """Leave unchanged host memory alone. It may be a read-only file mapping, and writing to that is a crash."""
    if not (values.is_cpu and same_bits(values, saved)):
        values.copy_(saved)


def float_buffers(modules: Sequence[nn.Module]) -> dict[int, Tensor]:
    """Return each floating-point buffer by its id."""
    buffers = (buffer for module in modules for buffer in module.buffers(recurse=False))
    return {id(buffer): buffer for buffer in buffers if _is_writable_float(buffer)}


class _SomeParameters:
    """A live view of those entries of a module's table of parameters that are tracked."""

    def __init__(self, module: nn.Module) -> None:
        self._table = parameter_table(module)
        self.names: list[str] = []

    def items(self) -> list[tuple[str, Tensor | None]]:
        return [(name, self._table[name]) for name in self.names if name in self._table]

    def values(self) -> list[Tensor | None]:
        return [param for _, param in self.items()]

    def __setitem__(self, name: str, param: Tensor) -> None:
        self._table[name] = param


class ModuleState:
    """These modules' buffers, the `tracked` parameters and tensor attributes, and what their attributes point to.

    All buffers are copied, since batch norm and `.data` write without leaving a mark. The copies may overwrite the
    `spare` ones of an earlier step. With `all_attributes`, counters go back too.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        tracked: Tracked,
        *,
        all_attributes: bool = False,
        spare: TensorCopies | None = None,
    ) -> None:
        self.modules = modules
        self.tracked = tracked
        # A module's id is the key of its buffers, and the negative id that of its parameters.
        self._tables: dict[int, Any] = buffer_tables(modules)
        noted = [each for each in modules if all_attributes or type(each) not in _STATELESS or self._tables[id(each)]]
        self._attributes = Attributes(noted, tracked.assigned)
        self.all_attributes = all_attributes
        self._spans_steps = False
        for slot in tracked.copied:
            self._track(slot)
        self._before = {key: dict(table.items()) for key, table in self._tables.items() if table}
        self.copies: TensorCopies | None = None
        self._saved: dict[int, Saved] = {}
        if self._before:
            self.copies = TensorCopies(self._entries()) if spare is None else spare.renewed(self._entries())
            self._saved = self.copies.saved

    def _track(self, slot: Slot) -> None:
        module, name = slot
        tensors = tensors_at(slot)
        if is_parameter(slot) and not any(map(is_dtensor, tensors)):  # FSDP2 swaps its parameters by itself.
            self._tables.setdefault(-id(module), _SomeParameters(module)).names.append(name)
        else:
            self._tables.setdefault(_LOOSE, {}).update((id(tensor), tensor) for tensor in tensors)

    def _entries(self) -> list[Tensor | None]:
        return [entry for table in self._tables.values() if table for entry in table.values()]

    def is_empty(self) -> bool:
        return not self._before

    def noted_buffers(self) -> dict[int, Tensor]:
        """Return each floating-point buffer's values as they were noted, by its id."""
        ids = (id(buffer) for key, table in self._before.items() if key > 0 for buffer in table.values())
        saved = (self._saved[each] for each in ids if each in self._saved)
        return {id(tensor): copy for tensor, _, copy in saved if _is_writable_float(tensor)}

    def ids(self) -> set[int]:
        """Return those of the tensors that have a copy."""
        return set(self._saved)

    def value_of(self, module: nn.Module, name: str) -> Tensor | None:
        """Return the copy of one buffer's stored values."""
        saved = self._saved.get(id(self._before.get(id(module), {}).get(name)))
        return None if saved is None else saved.copy

    def retake(self, modules: Sequence[nn.Module]) -> None:
        """Note afresh those of these modules that are covered."""
        shared = [module for module in modules if id(module) in self._tables]
        self._attributes.retake(shared)
        keys = [key for module in shared for key in (id(module), -id(module)) if self._tables.get(key)]
        self._before |= {key: dict(self._tables[key].items()) for key in keys}
        kept = {id(tensor) for table in self._before.values() for tensor in table.values()}
        retaken = TensorCopies([entry for key in keys for entry in self._before[key].values()])
        self._saved = {key: saved for key, saved in self._saved.items() if key in kept} | retaken.saved
        slots = [slot for slot in self.tracked.copied if slot[0] in shared]
        loose = [tensor for slot in slots for tensor in tensors_at(slot) if id(tensor) in self._before.get(_LOOSE, ())]
        self._saved |= TensorCopies(list(loose)).saved

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """Leave the values of these tensors alone from now on."""
        ids = set(map(id, tensors))
        self._saved = {key: saved for key, saved in self._saved.items() if key not in ids}

    def keep_for_later(self, *, only_buffers: bool) -> None:
        """Any amount of the user's code may run before `restore`, so leave attributes alone, and keep the memory."""
        if self.copies is not None:
            self.copies.retain()
        self.copies = None
        self._spans_steps = True
        self._tables = {key: table for key, table in self._tables.items() if key > 0 or (key and not only_buffers)}
        self._before = {key: table for key, table in self._before.items() if key in self._tables}
        ids = {id(tensor) for table in self._before.values() for tensor in table.values()}
        self._saved = {key: saved for key, saved in self._saved.items() if key in ids}

    def _have_changed(self, tensors: Iterable[Tensor | None]) -> bool:
        """The host waits."""
        found = (self._saved[id(tensor)] for tensor in tensors if id(tensor) in self._saved)
        return not all(same_bits(layout.writable_values(saved.tensor.detach()), saved.copy) for saved in found)

    def _described_by(self, module: nn.Module, names: list[str]) -> list[Tensor | None]:
        """Return the tensors whose writing these attributes may record, as `initialized` does."""
        inside = set(all_modules([module]))
        tensors: list[Tensor | None] = [
            t for slot in self.tracked.copied if slot[0] in inside for t in tensors_at(slot)
        ]
        has_flag = any(isinstance(vars(module).get(name), bool) for name in names)
        return tensors + list(self._before.get(id(module), {}).values()) * has_flag

    @torch.no_grad()
    def have_buffers_changed(self) -> bool:
        """The host waits."""
        slots = [(self._before.get(key, {}).get(name), now) for key, name, _, now in self._slots() if key > 0]
        return any(before is not now for before, now in slots) or self._have_changed(now for _, now in slots)

    def _slots(self) -> Iterator[tuple[int, str, Tensor | None, Tensor | None]]:
        """Yield each tensor's key and name, a view of the tensor that was there, and the one that is."""
        for key, table in self._tables.items():
            for name, now in table.items() if table else ():
                before = self._before.get(key, {}).get(name)
                yield key, name, self._saved[id(before)].view if id(before) in self._saved else before, now

    def is_spoiled(self) -> bool:
        """The host waits."""
        _, flags = self.spoiled()
        return flags is not None and not flags.is_meta and bool(flags.any())

    def spoiled(self) -> tuple[list[tuple[int, str]], Tensor | None]:
        """Return the buffers and parameters that may have turned non-finite, and for each whether it has.

        They go by their module's id and their name. An attribute is not judged: it may be a metric, where NaN is usual.
        """
        if not any(self._tables.values()) or (self.copies and self.copies.are_known_finite(self._entries())):
            return [], None
        return self._spoiled()

    @torch.no_grad()
    def _spoiled(self) -> tuple[list[tuple[int, str]], Tensor | None]:
        floats = [
            (key, name, before, now)
            for key, name, before, now in self._slots()
            if key != _LOOSE and now is not None and _is_writable_float(now)
        ]
        current = [now for *_, now in floats]
        if not current or (reads_are_free(current[0].device) and kernels.TensorList(current).is_finite()):
            return [], None
        kept: dict[tuple[int, str], tuple[Tensor, Tensor]] = {}
        fresh: dict[tuple[int, str], Tensor] = {}
        for key, name, before, now in floats:
            saved = self._saved.get(id(self._before.get(key, {}).get(name)))
            if saved is not None and is_alike(before, now):
                kept[abs(key), name] = saved.copy, now.detach()
            else:
                fresh[abs(key), name] = layout.holds_more_than_a_mask(now)[None]
        flags = list(fresh.values())
        if kept:
            earlier, later = map(_defects, zip(*kept.values(), strict=True))
            flags.append((later & ~earlier.to(later.device)).any(1))
        return [*fresh, *kept], torch.cat([flag.to(flags[0].device) for flag in flags])

    def needs_the_host(self) -> bool:
        """Whether a tensor came, changed shape, or changed along with an attribute. No select can undo that."""
        replaced = set()
        moved = []
        for key, name, before, now in self._slots():
            if not is_alike(before, now):
                return True
            if before is None or now is None:
                continue
            if now.is_sparse and _has_new_values(before, now):
                return True
            if now is not self._before[key][name]:
                if not all(layout.is_plain(tensor) and not tensor.is_inference() for tensor in (before, now)):
                    return True
                replaced.add(key)
            elif layout.is_plain(now) and now.data_ptr() != before.data_ptr():
                moved.append(now)
        if moved and self._share_memory(moved):
            return True
        return self._attributes.needs_the_host(
            lambda module, names: id(module) in replaced or bool(self._described_by(module, names))
        )

    def _share_memory(self, tensors: Sequence[Tensor]) -> bool:
        """As after `teacher.data = student.data`, where a select would write to both."""
        params = {id(param): param for param in (*own_parameters(self.modules), *tensors) if layout.is_plain(param)}
        holders = collections.Counter(param.untyped_storage().data_ptr() for param in params.values())
        return any(holders[tensor.untyped_storage().data_ptr()] > 1 for tensor in tensors)

    @torch.no_grad()
    def restore(self) -> None:
        replaced = set()
        for key, table in self._tables.items():
            before = self._before.get(key, {})
            now = dict(table.items())
            for name in [name for name in before | now if name not in before or before[name] is not now.get(name)]:
                replaced.add(key)
                if name in before:
                    table[name] = before[name]
                else:
                    del table[name]

        def goes_back(module: nn.Module, names: list[str]) -> bool:
            if self.all_attributes or id(module) in replaced:
                return True
            if self._spans_steps:
                return False
            has_replaced_state = -id(module) in replaced or self._attributes.holds_other_tensors(module, names)
            return has_replaced_state or self._have_changed(self._described_by(module, names))

        self._attributes.restore(goes_back, with_containers=not self._spans_steps)
        for tensor, view, values in self._saved.values():
            if local_shard(tensor) is tensor and tensor.layout in (torch.strided, torch.sparse_coo):
                tensor.data = view
            _write_back(layout.writable_values(view), values)

    @torch.no_grad()
    def restore_if(self, skipped: Tensor) -> None:
        """Undo the step by selects on the device. Nothing may have happened that `needs_the_host`."""
        pairs = {}
        for key, name, _, now in self._slots():
            saved = self._saved.get(id(self._before.get(key, {}).get(name)))
            if saved is None or now is None:
                continue
            if now is not saved.tensor:  # The new tensor may be part of the caller's batch.
                own = now.detach().clone()
                now = self._tables[key][name] = nn.Parameter(own, now.requires_grad) if key < 0 else own
            values = layout.writable_values(now if key > 0 else local_shard(now).data)
            if not (values.is_cpu and same_bits(values, saved.copy)):
                pairs[id(now)] = values, saved.copy
        for device, same in by_kind(list(pairs.values())):
            flag = reference.moved(skipped, device, torch.bool)
            for bucket in buckets(same, device):
                bucket.write(0, torch.where(flag, bucket.read(1), bucket.read(0)))
        self._attributes.restore_if(skipped)
