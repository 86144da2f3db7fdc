"""All that forward may write to some modules, noted so that a step can judge the changes and undo them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import surestep.kernels as kernels
from surestep._torch.modules import buffer_tables, parameter_table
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


def _write_back(values: Tensor, copy: Tensor) -> None:
    """Leave unchanged host memory alone. It may be a read-only file mapping, and writing to that is a crash."""
    if not (values.is_cpu and same_bits(values, copy)):
        values.copy_(copy)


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
    `spare` ones of an earlier step. With `all_attributes`, counters and modes go back too.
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
        self._attributes = Attributes(noted, tracked.assigned, everything=all_attributes)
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

    def _modules_at(self, keys: Iterable[int]) -> list[nn.Module]:
        wanted = set(keys)
        return [module for module in self.modules if id(module) in wanted]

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
        self.retake_values([tensor for slot in slots for tensor in tensors_at(slot)])

    def retake_values(self, tensors: Iterable[Tensor]) -> None:
        """Copy afresh those of these tensors that are covered."""
        self._saved = self._saved | TensorCopies([tensor for tensor in tensors if id(tensor) in self._saved]).saved

    @torch.no_grad()
    def have_buffers_changed(self) -> bool:
        """The host waits."""
        for key, name, _, now in self._slots():
            before = self._before.get(key, {}).get(name)
            if key > 0 and now is not before:
                return True
            saved = self._saved.get(id(before))
            if key > 0 and saved is not None and not same_bits(layout.writable_values(saved.tensor), saved.copy):
                return True
        return False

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
        replaced = []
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
                replaced.append(key)
        has_described_cache = bool(replaced) and any(map(self._attributes.changed, self._modules_at(replaced)))
        return has_described_cache or self._attributes.needs_the_host()

    @torch.no_grad()
    def restore(self) -> None:
        replaced = []
        for key, table in self._tables.items():
            before = self._before.get(key, {})
            now = dict(table.items())
            for name in [name for name in before | now if name not in before or before[name] is not now.get(name)]:
                replaced.append(key)
                if name in before:
                    table[name] = before[name]
                else:
                    del table[name]
        self._attributes.restore(self._modules_at(replaced))
        for tensor, view, copy in self._saved.values():
            if local_shard(tensor) is tensor and tensor.layout in (torch.strided, torch.sparse_coo):
                tensor.data = view
            _write_back(layout.writable_values(view), copy)

    @torch.no_grad()
    def restore_if(self, skipped: Tensor) -> None:
        """Undo the step by selects on the device. Nothing may have happened that `needs_the_host`."""
        pairs = {}
        for key, name, _, now in self._slots():
            saved = self._saved.get(id(self._before.get(key, {}).get(name)))
            if saved is not None and now is not None:
                if now is not saved.tensor:  # The new tensor may be part of the caller's batch.
                    copy = now.detach().clone()
                    now = self._tables[key][name] = nn.Parameter(copy, now.requires_grad) if key < 0 else copy
                pairs[id(now)] = layout.writable_values(now if key > 0 else local_shard(now).data), saved.copy
        for device, same in by_kind(list(pairs.values())):
            flag = reference.moved(skipped, device, torch.bool)
            for bucket in buckets(same, device):
                bucket.write(0, torch.where(flag, bucket.read(1), bucket.read(0)))
        self._attributes.restore_if(skipped)
