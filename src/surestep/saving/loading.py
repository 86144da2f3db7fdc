"""Restores a step's state dict whole, or not at all."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from surestep._torch.tensors import is_dtensor
from surestep.checkpoint.frozen import with_frozen
from surestep.checkpoint.matching import (
    OPTIMIZER_KEYS,
    State,
    matched_model,
    matched_optimizer,
    mismatch,
    optimizer_parts,
    regrouped_scheduler,
    unless_malformed,
)
from surestep.checkpoint.names import OUTSIDE
from surestep.engine.engine import Engine
from surestep.engine.state import TrainingState
from surestep.optim.fused import FusedOptimizer
from surestep.plugins.ema import EMA
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.random_state import load_random_state
from surestep.runtime.text import listing, warn
from surestep.runtime.trees import map_tensors
from surestep.runtime.wrappers import trained_parameters
from surestep.saving.collecting import prepare, small_parts
from surestep.saving.configuration import Configuration
from surestep.saving.resuming import Resumption
from surestep.snapshot.module_state import ModuleState
from surestep.snapshot.slots import Tracked
from surestep.snapshot.snapshot import Part, Snapshot
from surestep.snapshot.training import Loadable

_WRAPPER = re.compile("^(Fabric|Lightning)")  # They name their wrapper of an optimizer after it.
_KEYS = {"model", *OPTIMIZER_KEYS, "scale", "spikes", "counters", "random"}


def _load_small_parts(training: TrainingState, state: State) -> None:
    if training.scale is not None and state["scale"] is not None:  # The precision may have changed.
        training.scale.load_state_dict(state["scale"])
    training.counter.load_state_dict(state["counters"])
    if state["random"] is not None:  # A rank that the saved run did not have keeps its own streams.
        load_random_state(state["random"], training.device())


def _require_same(part: str, saved: str | None, current: str | None) -> None:
    if saved != current:
        raise mismatch(f"its {part} is {saved}, but the step's is {current}")


def _load_all_but_the_model(
    training: TrainingState, configurations: Mapping[str, Configuration], state: State, everywhere: set[str]
) -> tuple[State, Resumption]:
    """Return the model's part, matched to the model, and the rest of the work."""
    if missing := _KEYS - state.keys():
        raise ValueError(f"The checkpoint is incomplete: it lacks {listing(sorted(missing))}. Use another one.")
    parts = optimizer_parts(state)
    saved = (_WRAPPER.sub("", part["optimizer_type"]) for part in parts)
    current = (_WRAPPER.sub("", type(each).__name__) for each in training.optimizers)
    _require_same("optimizer", " and ".join(saved), " and ".join(current))
    if training.scale is not None and state["scale"] is not None:
        _require_same("loss scale", state["scale"]["type"], type(training.scale).__name__)
    tensors = training.names.model_state(keep_vars=True)
    model = matched_model(with_frozen(state, tensors), tensors, everywhere)
    whole = training.strategy.layout.stages == 1
    resumption = Resumption(training, configurations, state)
    for optimizer, part in zip(training.optimizers, parts, strict=True):
        scheduler = part["scheduler"]
        _require_same("scheduler", scheduler and scheduler["type"], training.schedules.type_name(optimizer))
        resumption.match_groups(optimizer, part)
        matched, sources = matched_optimizer(
            part["optimizer"],
            part["parameter_names"],
            optimizer,
            training.names,
            whole=whole,
            ordered=training.by_closure,
        )
        if scheduler is not None and sources is not None:
            scheduler = {**scheduler, "state": regrouped_scheduler([(scheduler["state"], index) for index in sources])}
        _load_optimizer(optimizer, matched)
        training.schedules.load_state_dict(optimizer, scheduler)
    _load_small_parts(training, state)
    for optimizer in training.optimizers:
        if resumption.apply_to(optimizer):  # A switch such as `fused` says where the state must live.
            _load_optimizer(optimizer, optimizer.state_dict())
    return model, resumption


def _load_optimizer(optimizer: torch.optim.Optimizer, matched: State) -> None:
    optimizer.load_state_dict(matched)
    if isinstance(optimizer, FusedOptimizer):
        return
    is_cast = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
    for number, param in enumerate(trained_parameters([optimizer])):
        loaded = optimizer.state.get(param, {})
        for key, value in matched.get("state", {}).get(number, {}).items():
            if not (isinstance(value, Tensor) and isinstance(loaded.get(key), Tensor)) or key == "step":
                continue
            # torch casts all state to the weight's dtype, which rounds NAdam's and ASGD's float32 scalars.
            if is_cast and loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)
            # Its fused kernels pair elements by their place in memory.
            if value.shape == param.shape and value.layout == torch.strided and value.stride() != param.stride():
                loaded[key] = torch.empty_like(param.detach(), dtype=loaded[key].dtype).copy_(loaded[key])


@torch.no_grad()
def _keep_tensor_rates(old_groups: Sequence[State], groups: Sequence[State]) -> None:
    """The user, or a CUDA graph, may hold the tensor that is the learning rate."""
    for old, group in zip(old_groups, groups, strict=False):
        if isinstance(held := old.get("lr"), Tensor) and (loaded := group["lr"]) is not held:
            group["lr"] = held.copy_(torch.as_tensor(loaded, dtype=held.dtype).reshape(held.shape))


def _load_model(training: TrainingState, model: State) -> None:
    def load() -> None:
        try:
            training.names.load_model_state(model)
        except RuntimeError as error:
            raise mismatch(" ".join(str(error).split()).rstrip(".")) from error

    def load_again(before: State) -> None:
        with contextlib.suppress(RuntimeError):  # torch loads all other tensors before it reports those it can't.
            training.names.load_model_state(before)

    with training.snapshot(Loadable(load_again, map_tensors(_host_copy, training.names.model_state()))).on_error():
        training.ranks.together(load)  # A module's own loading code can still refuse.


class _Optimizer:
    """Loading gives an optimizer new tables, so the old ones need no copy."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._tables: State = {"state": optimizer.state, "param_groups": optimizer.param_groups}
        self._groups = list(optimizer.param_groups)

    def restore(self) -> None:
        if self._optimizer.state is not self._tables["state"]:
            self._optimizer.__setstate__(self._tables)
        self._optimizer.param_groups[:] = self._groups


def _all_but_the_model(training: TrainingState) -> Snapshot:
    parts: list[Part] = []
    for optimizer in training.optimizers:
        schedule = copy.deepcopy(training.schedules.state_dict(optimizer))
        parts += [
            _Optimizer(optimizer),
            Loadable(functools.partial(training.schedules.load_state_dict, optimizer), schedule),
        ]
    parts.append(Loadable(functools.partial(_load_small_parts, training), small_parts(training)))
    return Snapshot(ModuleState((), Tracked()), *parts)


@uninterrupted
def restore(engine: Engine, configurations: Mapping[str, Configuration], state: State) -> None:
    training = engine.training
    engine.require_own_weights()
    prepare(engine)
    everywhere = set(training.ranks.union(training.names.model_state()))
    old_groups = [optimizer.param_groups for optimizer in training.optimizers]

    @unless_malformed()
    def load_others() -> tuple[State, Resumption, list[Callable[[], None]]]:
        model, resumption = _load_all_but_the_model(training, configurations, state, everywhere)
        return model, resumption, [plugin.prepare_load(state) for plugin in engine.plugins]

    with _all_but_the_model(training).on_error():
        model, resumption, plugins_loads = training.ranks.together(load_others)
        _load_model(training, model)
    for optimizer, groups in zip(training.optimizers, old_groups, strict=True):
        _keep_tensor_rates(groups, optimizer.param_groups)
    engine.after_load(with_optimizers=True)
    with contextlib.ExitStack() as rest:  # A warning that is turned into an error must not cut these short.
        rest.callback(resumption.finish)
        for load in plugins_loads:
            rest.callback(load)
    if "average" in state and engine.plugin(EMA) is None:
        warn("The checkpoint has an average of the weights, which later ones will lack. To keep it, pass ema=.")


@uninterrupted
def restore_weights(engine: Engine, state: State) -> None:
    """The weights may change their floating-point type, and another optimizer may train other tensors beside them."""
    training = engine.training
    engine.require_own_weights()
    engine.flush()
    training.strategy.shards.reshard()
    current = training.names.model_state(keep_vars=True)
    everywhere = set(training.ranks.union(current))

    @unless_malformed()
    def match() -> tuple[State, list[str]]:
        saved = with_frozen(state, current)
        gone = [name for name in saved if OUTSIDE in name and name not in everywhere]
        new = {name: tensor for name, tensor in current.items() if OUTSIDE in name and name not in saved}
        return matched_model(saved | new, current, everywhere.union(gone), any_float=True), [*gone, *new]

    model, unmatched = training.ranks.together(match)
    _load_model(training, model)
    engine.after_load(with_optimizers=False)
    for plugin in engine.plugins:
        plugin.prepare_load({})()
    if unmatched:
        warn(
            f"Only one of the two optimizers trains these beside the model, so they were not loaded: "
            f"{listing(unmatched)}. Give both the same tensors, or make them parameters of the model."
        )


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if is_dtensor(tensor) or tensor.is_meta else tensor.to("cpu", copy=True)
