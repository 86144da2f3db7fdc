"""Restores a step's state dict whole, or not at all."""

import contextlib
import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.checkpoint.frozen import InitialWeights, with_frozen
from surestep.checkpoint.matching import (
    OPTIMIZER_KEYS,
    State,
    check_version,
    matched_model,
    matched_optimizer,
    mismatch,
    optimizer_parts,
    regrouped_scheduler,
    unless_malformed,
)
from surestep.checkpoint.names import OUTSIDE
from surestep.engine.engine import Engine
from surestep.optim.fused import FusedOptimizer
from surestep.plugins.ema import NOT_SAVED
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.random_state import RandomState
from surestep.runtime.text import listing, warn
from surestep.runtime.trees import map_tensors
from surestep.runtime.wrappers import trained_parameters
from surestep.saving.resuming import Resumption
from surestep.saving.state import prepare, small_parts
from surestep.snapshot.module_state import ModuleState

_KEYS = {"model", *OPTIMIZER_KEYS, "scale", "spikes", "counters", "random"}


def _load_small_parts(core: Engine, state: State) -> None:
    device = core.device()
    if core.judge.scale is not None and state["scale"] is not None:  # The precision may have changed.
        core.judge.scale.load_state_dict(state["scale"])
    if core.judge.spikes is not None:
        core.judge.spikes.state = dict(state["spikes"])
    core.counter.load_state_dict(state["counters"])
    if state["random"] is not None:  # A rank that the saved run did not have keeps its own streams.
        RandomState.from_state_dict(state["random"], device).restore(device)


def _require_same(part: str, saved: str | None, current: str | None) -> None:
    if saved != current:
        raise mismatch(f"its {part} is {saved}, but the step's is {current}")


def _load_all_but_the_model(core: Engine, state: State, everywhere: set[str]) -> tuple[State, Resumption]:
    """Return the model's part, matched to the model, and the rest of the work."""
    check_version(state)
    if missing := _KEYS - state.keys():
        raise ValueError(f"The checkpoint is incomplete: it lacks {listing(sorted(missing))}. Use another one.")
    if state["version"] > 1 and "further_optimizers" not in state:
        raise ValueError(
            "The checkpoint has version 2 or 3, but is incomplete or from a newer release. Upgrade surestep."
        )
    parts = optimizer_parts(state)
    saved = (part["optimizer_type"] for part in parts)
    current = (type(each).__name__ for each in core.optimizers)
    _require_same("optimizer", " and ".join(saved), " and ".join(current))
    if core.judge.scale is not None and state["scale"] is not None:
        _require_same("loss scale", state["scale"]["type"], type(core.judge.scale).__name__)
    tensors = core.names.model_state(keep_vars=True)
    model = matched_model(with_frozen(state, tensors), tensors, everywhere)
    whole = core.rank_layout.stages == 1
    resumption = Resumption(core, state)
    for optimizer, part in zip(core.optimizers, parts, strict=True):
        scheduler = part["scheduler"]
        _require_same("scheduler", scheduler and scheduler["type"], core.schedules.type_name(optimizer))
        resumption.match_groups(optimizer, part)
        matched, sources = matched_optimizer(
            part["optimizer"], part["parameter_names"], optimizer, core.names, whole=whole, ordered=core.by_closure
        )
        if scheduler is not None and sources is not None:
            scheduler = {**scheduler, "state": regrouped_scheduler([(scheduler["state"], index) for index in sources])}
        _load_optimizer(optimizer, matched)
        core.schedules.load_state_dict(optimizer, scheduler)
    _load_small_parts(core, state)
    for optimizer in core.optimizers:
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


def _load_model(core: Engine, model: State) -> None:
    before = map_tensors(_host_copy, core.names.model_state())
    buffers = ModuleState(all_modules(core.modules))

    def load() -> None:
        try:
            core.names.load_model_state(model)
        except RuntimeError as error:
            raise mismatch(" ".join(str(error).split()).rstrip(".")) from error

    try:
        core.ranks.together(load)  # A module's own loading code can still refuse.
    except BaseException:
        buffers.restore()
        with contextlib.suppress(RuntimeError):  # torch loads all other tensors before it reports those it can't.
            core.names.load_model_state(before)
        raise


@uninterrupted
def restore(core: Engine, state: State) -> None:
    core.refuse_averaged()
    prepare(core)
    everywhere = set(core.ranks.union(core.names.model_state()))
    old_optimizers: list[State] = [{"state": each.state, "param_groups": each.param_groups} for each in core.optimizers]
    old_groups = [list(each.param_groups) for each in core.optimizers]
    old_schedules = copy.deepcopy(list(map(core.schedules.state_dict, core.optimizers)))
    before = small_parts(core)

    @unless_malformed()
    def load_others() -> tuple[State, Resumption, dict[Tensor, State]]:
        model, resumption = _load_all_but_the_model(core, state, everywhere)
        average = {} if core.average is None else core.average.matched(state, core.names)
        return model, resumption, average

    try:
        model, resumption, average = core.ranks.together(load_others)
        _load_model(core, model)
    except BaseException:
        for optimizer, old, groups, schedule in zip(
            core.optimizers, old_optimizers, old_groups, old_schedules, strict=True
        ):
            if optimizer.state is not old["state"]:
                optimizer.__setstate__(old)
            optimizer.param_groups[:] = groups
            core.schedules.load_state_dict(optimizer, schedule)
        _load_small_parts(core, before)
        raise
    for optimizer, old in zip(core.optimizers, old_optimizers, strict=True):
        _keep_tensor_rates(old["param_groups"], optimizer.param_groups)
    core.start_afresh(state.get("rollback"))
    core.ever_trained.update(id(param) for each in core.optimizers for param, own in each.state.items() if own)
    if core.average is not None:
        core.average.take(average)
    resumption.finish()
    if core.average is None and "average" in state:
        warn("The checkpoint has an average of the weights, which later ones will lack. To keep it, pass ema=.")
    elif core.average is not None and "average" not in state:
        warn(NOT_SAVED)


@uninterrupted
def restore_weights(core: Engine, state: State) -> None:
    """The weights may change their floating-point type, and another optimizer may train other tensors beside them."""
    core.refuse_averaged()
    core.settle()
    core.fsdp.reshard()
    current = core.names.model_state(keep_vars=True)
    everywhere = set(core.ranks.union(current))

    @unless_malformed()
    def match() -> tuple[State, list[str]]:
        saved = with_frozen(state, current)
        gone = [name for name in saved if OUTSIDE in name and name not in everywhere]
        new = {name: tensor for name, tensor in current.items() if OUTSIDE in name and name not in saved}
        return matched_model(saved | new, current, everywhere.union(gone), any_float=True), [*gone, *new]

    model, unmatched = core.ranks.together(match)
    _load_model(core, model)
    if not core.steps:  # The script will load these again before it resumes.
        core.initial_weights = InitialWeights(core.names)
    torn_by = core.updater.torn_by  # The optimizer's state is as it was.
    core.start_afresh()
    core.updater.torn_by = torn_by
    if core.average is not None:
        core.average.take({})
    if unmatched:
        warn(
            f"Only one of the two optimizers trains these beside the model, so they were not loaded: "
            f"{listing(unmatched)}. Give both the same tensors, or make them parameters of the model."
        )


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if is_dtensor(tensor) or tensor.is_meta else tensor.to("cpu", copy=True)
