"""Weights, optimizer state and average in host memory, and the buffers that go with them."""

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from surestep._torch.modules import all_modules, buffer_tables
from surestep._torch.tensors import copy_each_, is_dtensor, local_shard
from surestep.distributed.dtensors import from_shard
from surestep.engine.engine import Engine
from surestep.kernels import TensorList
from surestep.kernels.interface import BIN_UNIT
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.trees import tensors_in
from surestep.snapshot.copies import is_watched
from surestep.snapshot.module_state import ModuleState

# Training does not make a tensor this much larger between two snapshots. A flipped exponent bit does.
_IMPOSSIBLE_GROWTH = 1e12
_PLAIN = (Tensor, nn.Parameter)

Norms = dict[object, float]
Scalar = tuple[dict[str, Any], str, Tensor]


def norms_of(core: Engine) -> Norms:
    """Return the norms of this rank's weights and buffers. The host waits."""
    tensors: dict[object, Tensor] = {id(param): param for param in core.parameters()}
    for key, table in buffer_tables(all_modules(core.modules)).items():
        for name, found in table.items():
            if found is not None and found.is_floating_point() and is_watched(found):
                tensors[key, name] = found
    if not tensors:
        return {}
    rows = TensorList([*tensors.values()]).square_sums(per_tensor=True)
    norms = (math.sqrt(mid) + math.sqrt(high) * BIN_UNIT[rows.dtype] for _, mid, high in rows.tolist())
    return dict(zip(tensors, norms, strict=True))


@torch.no_grad()
def _on_host(tensors: Sequence[Tensor], spare: Sequence[Tensor]) -> list[Tensor]:
    shards = [tensor if type(tensor) in _PLAIN else local_shard(tensor).detach() for tensor in tensors]
    fits = len(spare) == len(shards) and all(
        type(a) in _PLAIN and a.layout == torch.strided and a.dtype == b.dtype and a.is_same_size(b)
        for a, b in zip(shards, spare, strict=True)
    )
    if not (fits and spare):
        return [shard.to("cpu", copy=True) for shard in shards]
    copy_each_(list(spare), shards)
    return list(spare)


def _values(entry: Any) -> Iterable[Any]:
    return entry.values() if type(entry) is dict else [entry]


def _states(core: Engine) -> list[dict[Any, Any]]:
    """A solver's curvature is large, and is learnt again within a few iterations."""
    optimizers = [] if core.by_closure else [optimizer.state for optimizer in core.optimizers]
    return optimizers + ([] if core.average is None else [core.average.states])


class Snapshot:
    """`level` is the loss around its step. It takes over the memory of a `spare` one."""

    def __init__(
        self, core: Engine, buffers: ModuleState, norms: Norms, level: float, lr: float, spare: "Snapshot | None"
    ) -> None:
        self.step = core.counter.steps
        self.level = level
        self.lr = lr
        self._buffers = buffers
        self._norms = norms
        self._params = core.parameters()
        states = [dict(state) for state in _states(core)]
        tensors = list(tensors_in([value for state in states for entry in state.values() for value in _values(entry)]))
        self.memory: list[Tensor] = _on_host(self._params + tensors, spare.memory if spare else ())
        self._weights = self.memory[: len(self._params)]
        self._moments = self.memory[len(self._params) :]
        self._places = [
            (tensor.device, tensor if type(tensor) is not Tensor and is_dtensor(tensor) else None) for tensor in tensors
        ]
        self._states = self._with(states, tensors, self._moments)
        # Some libraries count steps there. All else in a group may be a hyperparameter.
        groups = (group for optimizer in core.optimizers for group in optimizer.param_groups)
        self._group_steps = [copy.deepcopy(group.get("step")) for group in groups]
        self._spikes = None if core.judge.spikes is None else dict(core.judge.spikes.state)

    def _with(self, states: Any, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[dict[Any, Any]]:
        """Copy the states, with other tensors in place of these."""
        memo = {id(param): param for param in self._params} | dict(zip(map(id, tensors), others, strict=True))

        def copied(value: Any) -> Any:  # A third of the cost of one deep copy.
            if type(value) is dict:
                return {key: copied(item) for key, item in value.items()}
            return memo[id(value)] if id(value) in memo else copy.deepcopy(value, memo)

        return list(map(copied, states))

    def rules_out(self, norms: Norms) -> bool:
        """Whether training cannot have led from here to these norms. A buffer may become a mask."""
        return any(
            not now <= _IMPOSSIBLE_GROWTH * (1 + before) and not (now == math.inf and isinstance(key, tuple))
            for key, now in norms.items()
            if math.isfinite(before := self._norms.get(key, math.inf))
        )

    @uninterrupted
    def show(self, scalars: Sequence[Scalar] = ()) -> None:
        """Put the weights and buffers in place, but for these scalars."""
        _fill(self._params, self._weights)
        self._buffers.restore()
        for table, name, value in scalars:
            table[name] = value.clone()

    @uninterrupted
    def restore(self, core: Engine) -> None:
        self.show()
        increment_version(self._params)
        live = _states(core)
        for state in live:
            state.clear()
        moments = [
            from_shard(moment.to(device, copy=True), pattern)
            for moment, (device, pattern) in zip(self._moments, self._places, strict=True)
        ]
        for state, saved in zip(live, self._with(self._states, self._moments, moments), strict=True):
            state.update(saved)
        groups = (group for optimizer in core.optimizers for group in optimizer.param_groups)
        for group, step in zip(groups, self._group_steps, strict=False):
            if "step" in group:
                group["step"] = copy.deepcopy(step or 0)
        if core.by_closure:
            core.optimizers[0].state.clear()
        if core.judge.spikes is not None:
            core.judge.spikes.state = dict(self._spikes or {})


@uninterrupted
def _fill(params: Sequence[Tensor], values: Iterable[Tensor]) -> None:
    for param, value in zip(params, values, strict=True):  # `.data` leaves the version counters alone.
        local_shard(param).data.copy_(value)
    torch.clear_autocast_cache()


def scalar_buffers(core: Engine) -> list[Scalar]:
    """Such a buffer may be an annealed weight in the loss, and then both sides of a comparison need the present one."""
    tables = buffer_tables(all_modules(core.modules)).values()
    found = ((table, name, value) for table in tables for name, value in table.items() if value is not None)
    return [(table, name, value.detach().clone()) for table, name, value in found if value.numel() == 1]


@contextlib.contextmanager
def weights_kept(core: Engine) -> Iterator[None]:
    """For trying other weights. Afterwards the present weights and buffers are back, bit for bit."""
    params = core.parameters()
    kept = _on_host(params, ())
    buffers = ModuleState(all_modules(core.modules))
    try:
        yield
    finally:
        _fill(params, kept)
        buffers.restore()


def shrink_weights(core: Engine) -> None:
    """Make the model as good as untrained. Zeros could make a scale or a matrix singular."""
    params = [param for param in core.parameters() if param.requires_grad]
    _fill(params, (local_shard(param).detach() / 100 for param in params))
