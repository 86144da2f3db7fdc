"""The parts of a snapshot beside the modules' state: weights, optimizer state, gradients, modes and random streams."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.modules import all_modules, own_parameters, parameter_table
from surestep._torch.tensors import copy_each_, is_dtensor, local_shard
from surestep.distributed.dtensors import from_shard
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.random_state import RandomState
from surestep.runtime.trees import tensors_in

_PLAIN = (Tensor, nn.Parameter)

Table = dict[Any, Any]  # Such as an optimizer's `state`.


@torch.no_grad()
def _copies(tensors: Sequence[Tensor], on_host: bool, spare: Sequence[Tensor]) -> list[Tensor]:
    shards = [tensor if type(tensor) in _PLAIN else local_shard(tensor).detach() for tensor in tensors]
    fits = len(spare) == len(shards) and all(
        type(a) in _PLAIN and a.layout == torch.strided and a.dtype == b.dtype and a.is_same_size(b)
        for a, b in zip(shards, spare, strict=True)
    )
    if not (fits and spare):
        return [shard.to("cpu", copy=True) if on_host and not shard.is_meta else shard.clone() for shard in shards]
    copy_each_(list(spare), shards)
    return list(spare)


@uninterrupted
def fill(params: Sequence[Tensor], values: Iterable[Tensor]) -> None:
    for param, value in zip(params, values, strict=True):  # `.data` leaves the version counters alone.
        local_shard(param).data.copy_(value)
    torch.clear_autocast_cache()


class Weights:
    """Copies of these tensors' values, which may take over the memory of `spare` ones."""

    def __init__(self, params: Sequence[Tensor], *, on_host: bool, spare: "Weights | None" = None) -> None:
        self.params = list(params)
        self.values: list[Tensor] = _copies(params, on_host, spare.values if spare else ())
        self._on_host = on_host

    def include(self, params: Sequence[Tensor]) -> None:
        """Add those that are missing, with their present values."""
        known = set(map(id, self.params))
        added = [param for param in params if id(param) not in known]
        self.params += added
        self.values += _copies(added, self._on_host, ())

    def restore(self, only: Collection[int] | None = None) -> None:
        """`only` has the ids of the tensors to put back."""
        chosen = [index for index, param in enumerate(self.params) if only is None or id(param) in only]
        fill([self.params[index] for index in chosen], [self.values[index] for index in chosen])


class Tables:
    """Copies of what `live` returns: tables of state, whose keys stay as they are.

    With `shares_lists`, the tensors in a list are not copied. torch's L-BFGS never writes to those of its history.
    """

    def __init__(
        self,
        live: Callable[[], list[Table]],
        params: Sequence[Tensor],
        *,
        on_host: bool,
        shares_lists: bool = False,
        spare: "Tables | None" = None,
    ) -> None:
        self._live = live
        self._params = params
        self._shares_lists = shares_lists
        tables = [dict(table) for table in live()]
        entries = [entry.values() if type(entry) is dict else [entry] for table in tables for entry in table.values()]
        values = [value for entry in entries for value in entry if not (shares_lists and type(value) is list)]
        tensors = list(tensors_in(values))
        self.values: list[Tensor] = _copies(tensors, on_host, spare.values if spare else ())
        self._places = [
            (tensor.device, tensor if type(tensor) is not Tensor and is_dtensor(tensor) else None) for tensor in tensors
        ]
        self._tables = self._with(tables, tensors, self.values)

    def _with(self, tables: list[Table], tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Table]:
        """Copy the tables, with other tensors in place of these."""
        memo = {id(param): param for param in self._params} | dict(zip(map(id, tensors), others, strict=True))

        def copied(value: Any) -> Any:  # A third of the cost of one deep copy.
            if type(value) is dict:
                return {key: copied(item) for key, item in value.items()}
            if self._shares_lists and type(value) is list:
                return list(value)
            return memo[id(value)] if id(value) in memo else copy.deepcopy(value, memo)

        return list(map(copied, tables))

    @torch.no_grad()
    def restore(self) -> None:
        live = self._live()
        for table in live:
            table.clear()
        tensors = [
            from_shard(value.to(device, copy=True), pattern)
            for value, (device, pattern) in zip(self.values, self._places, strict=True)
        ]
        for table, saved in zip(live, self._with(self._tables, self.values, tensors), strict=True):
            table.update(saved)


class Gradients:
    """With `clones`, for gradients that may be views of DDP's buckets, which any backward fills."""

    def __init__(self, leaves: Sequence[Tensor], *, clones: bool) -> None:
        self._leaves = leaves
        self._grads = [leaf.grad.clone() if clones and leaf.grad is not None else leaf.grad for leaf in leaves]

    def restore(self) -> None:
        for leaf, grad in zip(self._leaves, self._grads, strict=True):
            leaf.grad = grad


class ParameterTables:
    """Which tensors are these modules' parameters, and which of them require gradients. It keeps no values."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._tables = [(table, dict(table.items())) for table in map(parameter_table, modules)]
        self._flags = [(param, param.requires_grad) for param in own_parameters(modules)]

    def restore(self) -> None:
        for table, params in self._tables:
            for name, param in params.items():
                if table[name] is not param:
                    table[name] = param
        for param, flag in self._flags:
            if param.requires_grad != flag:
                param.requires_grad_(flag)


class Modes:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modes = {module: module.training for module in modules}

    def restore(self) -> None:
        for module, mode in self._modes.items():
            if module.training != mode:
                module.training = mode


@contextlib.contextmanager
def in_evaluation_mode(roots: Sequence[nn.Module]) -> Iterator[None]:
    """It comes back by `train`, in which some modules do more than set the flag: an adapter may unmerge itself."""
    modes = Modes(all_modules(roots))
    own = [root.training for root in roots]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for root, mode in zip(roots, own, strict=True):
            root.train(mode)
        modes.restore()


class RandomStreams(NamedTuple):
    state: RandomState
    device: torch.device

    @classmethod
    def now(cls, device: torch.device, *, exact: bool = False) -> "RandomStreams":
        return cls(RandomState.capture(device, exact=exact), device)

    def restore(self) -> None:
        self.state.restore(self.device)


class Loadable(NamedTuple):
    """A value that only its owner's own `load` can put back."""

    load: Callable[[Any], object]
    value: Any

    def restore(self) -> None:
        self.load(self.value)
