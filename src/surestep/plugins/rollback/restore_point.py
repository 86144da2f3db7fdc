"""A snapshot that rollback can go back to, with what is known of its quality."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from surestep._torch.modules import all_modules, buffer_tables
from surestep.engine.state import TrainingState
from surestep.kernels import TensorList
from surestep.kernels.interface import BIN_UNIT
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.wrappers import parameter_groups
from surestep.snapshot.copies import is_watched
from surestep.snapshot.snapshot import Snapshot
from surestep.snapshot.training import Table, Tables, Weights

# Training does not make a tensor this much larger between two snapshots. A flipped exponent bit does.
_IMPOSSIBLE_GROWTH = 1e12

Norms = dict[object, float]


def norms_of(training: TrainingState) -> Norms:
    """Return the norms of this rank's weights and buffers. The host waits."""
    tensors: dict[object, Tensor] = {id(param): param for param in training.parameters()}
    for key, table in buffer_tables(all_modules(training.modules)).items():
        for name, found in table.items():
            if found is not None and found.is_floating_point() and is_watched(found):
                tensors[key, name] = found
    if not tensors:
        return {}
    rows = TensorList([*tensors.values()]).square_sums(per_tensor=True)
    norms = (math.sqrt(mid) + math.sqrt(high) * BIN_UNIT[rows.dtype] for _, mid, high in rows.tolist())
    return dict(zip(tensors, norms, strict=True))


class RestorePoint:
    """Weights and `tables` are in host memory, which it takes over from a `spare` one. `level` is the loss there."""

    def __init__(
        self,
        training: TrainingState,
        modules: Snapshot,
        tables: Callable[[], list[Table]],
        norms: Norms,
        level: float,
        lr: float,
        spare: "RestorePoint | None",
    ) -> None:
        self._training = training
        self.step = training.counter.steps
        self.level = level
        self.lr = lr
        self._norms = norms
        params = training.parameters()
        self.modules = modules
        self.weights: Weights = Weights(params, on_host=True, spare=spare.weights if spare else None)
        self.tables: Tables = Tables(tables, params, on_host=True, spare=spare.tables if spare else None)
        # Some libraries count steps there. All else in a group may be a hyperparameter.
        self._group_steps = [copy.deepcopy(group.get("step")) for group in parameter_groups(training.optimizers)]

    def include(self, params: Sequence[Tensor], norms: Norms) -> None:
        """Parameters that an optimizer has only just got were the same at this point."""
        self.weights.include(params)
        self._norms = norms | self._norms

    def rules_out(self, norms: Norms) -> bool:
        """Whether training cannot have led from here to these norms. A buffer may become a mask."""
        return any(
            not now <= _IMPOSSIBLE_GROWTH * (1 + before) and not (now == math.inf and isinstance(key, tuple))
            for key, now in norms.items()
            if math.isfinite(before := self._norms.get(key, math.inf))
        )

    @uninterrupted
    @torch.no_grad()
    def restore(self) -> None:
        self.modules.plus(self.weights, self.tables).restore()
        increment_version(self.weights.params)
        groups = parameter_groups(self._training.optimizers)
        for group, step in zip(groups, itertools.chain(self._group_steps, itertools.repeat(0)), strict=False):
            if "step" in group:
                group["step"] = copy.deepcopy(step or 0)
        if self._training.by_closure:
            self._training.optimizers[0].state.clear()
