"""A step's state dict: collecting it, checking that it is finite and fits, and restoring it whole or not at all."""

import contextlib
import copy
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.checkpoint.matching import (
    FORMAT_VERSION,
    OPTIMIZER_KEYS,
    State,
    check_version,
    matched_model,
    matched_optimizer,
    mismatch,
    optimizer_parts,
    regrouped_scheduler,
    with_optimizer_parts,
)
from surestep.guard.average import NOT_SAVED
from surestep.guard.buffers import BufferSnapshot
from surestep.guard.core import GuardCore
from surestep.guard.divergence import DivergenceError
from surestep.kernels import layout
from surestep.kernels.tensor_list import non_finite
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.random_state import RandomState
from surestep.runtime.text import listing, warn
from surestep.runtime.trees import map_tensors, tensors_in
from surestep.runtime.wrappers import trained_parameters

_KEYS = {"model", *OPTIMIZER_KEYS, "scale", "spikes", "counters", "random"}


def _prepare(core: GuardCore) -> None:
    core.settle()
    core.fsdp.reshard()
    for optimizer in core.optimizers:
        if hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(
                f"{type(optimizer).__name__} keeps each parameter's state on one rank, which a checkpoint of the step "
                "cannot hold. Shard with fully_shard instead, or save the model and the optimizer yourself."
            )


def collect(core: GuardCore) -> State:
    core.require_whole_state()
    _prepare(core)
    parts = [
        {
            "optimizer": optimizer.state_dict(),
            "optimizer_type": type(optimizer).__name__,
            "parameter_names": core.names.of(trained_parameters([optimizer])),
            "scheduler": core.schedules.state_dict(optimizer),
        }
        for optimizer in core.optimizers
    ]
    average = {} if core.average is None else {"average": core.average.tensors(core.names)}
    # The oldest that can hold it.
    version = FORMAT_VERSION if len(parts) > 1 or len(core.schedules) > 1 or average else 1
    state = {"version": version, "model": core.names.model_state(), **average, **_small_parts(core)}
    return with_optimizer_parts(state, parts)


def _small_parts(core: GuardCore) -> State:
    device = core.device()
    return {
        "scale": core.judge.scale and core.judge.scale.state_dict(),
        "spikes": {} if core.judge.spikes is None else core.judge.spikes.state,
        "counters": core.counter.state_dict(),
        "random": RandomState.capture(device, exact=True).state_dict(device),
    }


def _load_small_parts(core: GuardCore, state: State) -> None:
    device = core.device()
    if core.judge.scale is not None:
        core.judge.scale.load_state_dict(state["scale"])
    if core.judge.spikes is not None:
        core.judge.spikes.state = dict(state["spikes"])
    core.counter.load_state_dict(state["counters"])
    if state["random"] is not None:  # A rank that the saved run did not have keeps its own streams.
        RandomState.from_state_dict(state["random"], device).restore(device)


def _non_finite(named: Sequence[tuple[str, Tensor]]) -> list[str]:
    return [name for name, _ in itertools.compress(named, non_finite([tensor for _, tensor in named]))]


def refuse_non_finite(core: GuardCore) -> None:
    names, trained = core.names, {id(param) for param in core.parameters()}
    tensors = {name: value for name, value in names.model_state(keep_vars=True).items() if isinstance(value, Tensor)}

    def is_fault(name: str) -> bool:
        tensor = tensors[name]
        if id(tensor) in trained or tensor.requires_grad or layout.comparable_values(tensor).isnan().any():
            return True
        return bool(layout.holds_more_than_a_mask(tensor)) and not names.began_infinite(tensor)

    bad = list(filter(is_fault, _non_finite(list(tensors.items()))))
    bad += _non_finite(
        [
            (f"the optimizer's {key} for {name}", tensor)
            for optimizer in core.optimizers
            for name, param in names.trained(optimizer).items()
            for key, value in optimizer.state.get(param, {}).items()
            for tensor in tensors_in(value)
        ]
    )
    if core.average is not None:
        bad += _non_finite([(f"the average of {name}", t) for name, t in core.average.tensors(names).items()])
    if bad := core.ranks.union(bad):
        message = f"Nothing was saved, because these are non-finite: {listing(bad)}. Load the previous checkpoint."
        raise DivergenceError(message, cause="state", parameters=bad)


def _require_same(part: str, saved: str | None, current: str | None) -> None:
    if saved != current:
        raise mismatch(f"its {part} is {saved}, but the step's is {current}")


def _load_all_but_the_model(core: GuardCore, state: State, everywhere: set[str]) -> State:
    """Return the model's part, matched to the model."""
    check_version(state)
    if missing := _KEYS - state.keys():
        raise ValueError(f"The checkpoint is incomplete: it lacks {listing(sorted(missing))}. Use another one.")
    if state["version"] > 1 and "further_optimizers" not in state:
        raise ValueError("The checkpoint has version 2, but is incomplete or from a newer release. Upgrade surestep.")
    parts = optimizer_parts(state)
    saved, current = (part["optimizer_type"] for part in parts), (type(each).__name__ for each in core.optimizers)
    _require_same("optimizer", " and ".join(saved), " and ".join(current))
    _require_same(
        "loss scale",
        state["scale"] and state["scale"]["type"],
        None if core.judge.scale is None else type(core.judge.scale).__name__,
    )
    model = matched_model(state["model"], core.names.model_state(keep_vars=True), everywhere)
    whole = core.rank_layout.stages == 1
    for optimizer, part in zip(core.optimizers, parts, strict=True):
        scheduler = part["scheduler"]
        _require_same("scheduler", scheduler and scheduler["type"], core.schedules.type_name(optimizer))
        matched, sources = matched_optimizer(
            part["optimizer"], part["parameter_names"], optimizer, core.names, whole=whole, ordered=core.by_closure
        )
        if scheduler is not None and sources is not None:
            scheduler = {**scheduler, "state": regrouped_scheduler([(scheduler["state"], index) for index in sources])}
        _load_optimizer(optimizer, matched)
        core.schedules.load_state_dict(optimizer, scheduler)
    _load_small_parts(core, state)
    return model


def _load_optimizer(optimizer: torch.optim.Optimizer, matched: State) -> None:
    optimizer.load_state_dict(matched)
    # torch casts all state to the weight's dtype, which rounds NAdam's and ASGD's float32 scalars.
    if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
        for number, param in enumerate(trained_parameters([optimizer])):
            for key, value in matched["state"].get(number, {}).items():
                loaded = optimizer.state[param]
                if isinstance(value, Tensor) and key != "step" and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)


@uninterrupted
def restore(core: GuardCore, state: State) -> None:
    core.refuse_averaged()
    _prepare(core)
    everywhere = set(core.ranks.union(core.names.model_state()))
    old_optimizers = [
        {"state": optimizer.state, "param_groups": optimizer.param_groups} for optimizer in core.optimizers
    ]
    old_schedules = copy.deepcopy(list(map(core.schedules.state_dict, core.optimizers)))
    before = {**_small_parts(core), "model": None}

    def load_others() -> tuple[State, dict[Tensor, State]]:
        try:
            model = _load_all_but_the_model(core, state, everywhere)
            return model, {} if core.average is None else core.average.matched(state.get("average", {}), core.names)
        except (KeyError, IndexError, TypeError, AttributeError, RuntimeError) as error:
            raise ValueError(f"The checkpoint is malformed ({error!r}). Use another one.") from error

    def load_model() -> None:
        before["model"] = map_tensors(_host_copy, core.names.model_state())
        try:
            core.names.load_model_state(model)
        except RuntimeError as error:
            raise mismatch(" ".join(str(error).split()).rstrip(".")) from error

    try:
        model, average = core.ranks.together(load_others)
        buffers = BufferSnapshot(all_modules(core.modules))
        core.ranks.together(load_model)  # A module's own loading code can still refuse.
    except BaseException:
        if before["model"] is not None:
            buffers.restore()
            with contextlib.suppress(RuntimeError):  # torch loads all other tensors before it reports those it can't.
                core.names.load_model_state(before["model"])
        for optimizer, old, schedule in zip(core.optimizers, old_optimizers, old_schedules, strict=True):
            if optimizer.state is not old["state"]:
                optimizer.__setstate__(old)
            core.schedules.load_state_dict(optimizer, schedule)
        _load_small_parts(core, before)
        raise
    core.start_afresh()
    if core.average is not None:
        core.average.take(average)
    if core.average is None and "average" in state:
        warn("The checkpoint has an average of the weights, which later ones will lack. To keep it, pass ema=.")
    elif core.average is not None and "average" not in state:
        warn(NOT_SAVED)


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if is_dtensor(tensor) or tensor.is_meta else tensor.to("cpu", copy=True)
