"""A step's state dict: collecting it, checking that it is finite and fits, and restoring it whole or not at all."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.checkpoint.matching import (
    FORMAT_VERSION,
    State,
    check_version,
    matched_model,
    matched_optimizer,
    mismatch,
    regrouped_scheduler,
)
from surestep.guard.buffers import BufferSnapshot
from surestep.guard.core import GuardCore
from surestep.guard.divergence import DivergenceError
from surestep.kernels import layout
from surestep.runtime.random_state import RandomState
from surestep.runtime.text import listing
from surestep.runtime.trees import map_tensors, tensors_in
from surestep.runtime.wrappers import without_accelerate

_KEYS = {
    "model",
    "optimizer",
    "optimizer_type",
    "parameter_names",
    "scheduler",
    "scale",
    "spikes",
    "counters",
    "random",
}


def _type_name(value: Any, attribute: str) -> str | None:
    return None if value is None else type(without_accelerate(value, attribute)).__name__


def _prepare(core: GuardCore) -> None:
    core.settle()
    core.fsdp.reshard()
    if hasattr(core.optimizer, "consolidate_state_dict"):
        raise ValueError(
            f"{type(core.optimizer).__name__} keeps each parameter's state on one rank, which a checkpoint of the step "
            "cannot hold. Shard with fully_shard instead, or save the model and the optimizer yourself."
        )


def collect(core: GuardCore) -> State:
    _prepare(core)
    return {
        "version": FORMAT_VERSION,
        "model": core.names.model_state(),
        "optimizer": core.optimizer.state_dict(),
        "optimizer_type": _type_name(core.optimizer, "optimizer"),
        "parameter_names": core.names.of(core.parameters()),
        **_small_parts(core),
    }


def _small_parts(core: GuardCore) -> State:
    device, scheduler = core.device(), core.scheduler
    return {
        "scheduler": scheduler and {"type": _type_name(scheduler, "scheduler"), "state": scheduler.state_dict()},
        "scale": core.scale and core.scale.state_dict(),
        "spikes": {} if core.spikes is None else core.spikes.state,
        "counters": core.counter.state_dict(),
        "random": RandomState.capture(device, exact=True).state_dict(device),
    }


def _non_finite(named: Sequence[tuple[str, Tensor]]) -> list[str]:
    floats = [(name, t.detach()) for name, t in named if (t.is_floating_point() or t.is_complex()) and not t.is_meta]
    if not floats:
        return []
    finite = kernels.TensorList([tensor for _, tensor in floats]).square_sums(per_tensor=True).sum(1).isfinite()
    return [name for (name, _), is_finite in zip(floats, finite.tolist(), strict=True) if not is_finite]


def refuse_non_finite(core: GuardCore) -> None:
    names, trained = core.names, {id(param) for param in core.parameters()}
    tensors = {name: value for name, value in names.model_state(keep_vars=True).items() if isinstance(value, Tensor)}

    def is_fault(name: str) -> bool:
        tensor = tensors[name]
        if id(tensor) in trained or tensor.requires_grad or layout.comparable_values(tensor).isnan().any():
            return True
        return bool(layout.holds_more_than_a_mask(tensor)) and not names.began_infinite(tensor)

    bad = list(filter(is_fault, _non_finite(list(tensors.items()))))
    params = [param for param in core.parameters() if param in core.optimizer.state]
    bad += _non_finite(
        [
            (f"the optimizer's {key} for {name}", tensor)
            for name, param in zip(names.of(params), params, strict=True)
            for key, value in core.optimizer.state[param].items()
            for tensor in tensors_in(value)
        ]
    )
    if bad := core.ranks.union(bad):
        message = f"Nothing was saved, because these are non-finite: {listing(bad)}. Load the previous checkpoint."
        raise DivergenceError(message, cause="state", parameters=bad)


def _matched(core: GuardCore, state: State, everywhere: set[str]) -> State:
    check_version(state)
    if missing := _KEYS - state.keys():
        raise ValueError(f"The checkpoint is incomplete: it lacks {listing(sorted(missing))}. Use another one.")
    kinds = {
        "optimizer": (state["optimizer_type"], _type_name(core.optimizer, "optimizer")),
        "scheduler": (
            state["scheduler"] and state["scheduler"]["type"],
            _type_name(core.scheduler, "scheduler"),
        ),
        "loss scale": (state["scale"] and state["scale"]["type"], _type_name(core.scale, "")),
    }
    for part, (saved, current) in kinds.items():
        if saved != current:
            raise mismatch(f"its {part} is {saved}, but the step's is {current}")
    model = matched_model(state["model"], core.names.model_state(keep_vars=True), everywhere)
    whole = core.rank_layout.stages == 1
    optimizer, sources = matched_optimizer(
        state["optimizer"], state["parameter_names"], core.optimizer, core.names, whole=whole, ordered=core.by_closure
    )
    scheduler = state["scheduler"]
    if scheduler is not None and sources is not None:
        scheduler = {**scheduler, "state": regrouped_scheduler([(scheduler["state"], index) for index in sources])}
    return {**state, "model": model, "optimizer": optimizer, "scheduler": scheduler}


def _load_optimizer(optimizer: torch.optim.Optimizer, matched: State, params: Sequence[Tensor]) -> None:
    optimizer.load_state_dict(matched)
    # torch casts all state to the weight's dtype, which rounds NAdam's and ASGD's float32 scalars.
    if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
        for number, param in enumerate(params):
            for key, value in matched["state"].get(number, {}).items():
                loaded = optimizer.state[param]
                if isinstance(value, Tensor) and key != "step" and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)


def _load_small_parts(core: GuardCore, state: State) -> None:
    device = core.device()
    if core.scheduler is not None:
        core.scheduler.load_state_dict(copy.deepcopy(state["scheduler"]["state"]))
    if core.scale is not None:
        core.scale.load_state_dict(state["scale"])
    if core.spikes is not None:
        core.spikes.state = dict(state["spikes"])
    core.counter.load_state_dict(state["counters"])
    if state["random"] is not None:  # A rank that the saved run did not have keeps its own streams.
        RandomState.from_state_dict(state["random"], device).restore(device)


def restore(core: GuardCore, state: State) -> None:
    _prepare(core)
    ranks, optimizer = core.ranks, core.optimizer
    everywhere = set(ranks.union(core.names.model_state()))
    old_optimizer = {"state": optimizer.state, "param_groups": optimizer.param_groups}
    before = {**_small_parts(core), "model": None}
    before["scheduler"] = copy.deepcopy(before["scheduler"])

    def load_all_but_the_model() -> State:
        try:
            matched = _matched(core, state, everywhere)
            _load_optimizer(optimizer, matched["optimizer"], core.parameters())
            _load_small_parts(core, matched)
        except (KeyError, IndexError, TypeError, AttributeError, RuntimeError) as error:
            raise ValueError(f"The checkpoint is malformed ({error!r}). Use another one.") from error
        return matched["model"]

    def load_model() -> None:
        before["model"] = map_tensors(_host_copy, core.names.model_state())
        try:
            core.names.load_model_state(model)
        except RuntimeError as error:
            raise mismatch(" ".join(str(error).split()).rstrip(".")) from error

    try:
        model = ranks.together(load_all_but_the_model)
        buffers = BufferSnapshot(all_modules(core.modules))
        ranks.together(load_model)  # A module's own loading code can still refuse.
    except BaseException:
        if before["model"] is not None:
            buffers.restore()
            with contextlib.suppress(RuntimeError):  # torch loads all other tensors before it reports those it can't.
                core.names.load_model_state(before["model"])
        if optimizer.state is not old_optimizer["state"]:
            optimizer.__setstate__(old_optimizer)
        _load_small_parts(core, before)
        raise
    core.overflow = None


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if is_dtensor(tensor) or tensor.is_meta else tensor.to("cpu", copy=True)
