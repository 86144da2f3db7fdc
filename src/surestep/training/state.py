"""A step's state dict: collecting it, checking that it is finite and fits, and restoring it whole or not at all."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from surestep import kernels
from surestep._torch_private import all_modules, is_dtensor
from surestep.kernels import layout
from surestep.runtime.random_state import RandomState
from surestep.runtime.ranks import names_on_any_rank, run_together
from surestep.training.batches import map_tensors, tensors_in
from surestep.training.buffers import BufferSnapshot, holds_more_than_a_mask
from surestep.training.components import Components
from surestep.training.divergence import DivergenceError, listing
from surestep.training.fitting import State, fitted_model, fitted_optimizer, mismatch, regrouped_scheduler
from surestep.training.wrappers import without_accelerate

FORMAT_VERSION = 1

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


def _refuse_partial_optimizer(own: Components) -> None:
    if hasattr(own.optimizer, "consolidate_state_dict"):
        raise ValueError(
            f"{type(own.optimizer).__name__} keeps each parameter's state on one rank, which a checkpoint of the step "
            "cannot hold. Shard with fully_shard instead, or save the model and the optimizer yourself."
        )


def collect(own: Components) -> State:
    _refuse_partial_optimizer(own)
    return {
        "version": FORMAT_VERSION,
        "model": own.names.model_state(),
        "optimizer": own.optimizer.state_dict(),
        "optimizer_type": _type_name(own.optimizer, "optimizer"),
        "parameter_names": own.names.of(own.parameters()),
        **_small_parts(own),
    }


def _small_parts(own: Components) -> State:
    device, scheduler = own.device(), own.ledger.scheduler
    return {
        "scheduler": scheduler and {"type": _type_name(scheduler, "scheduler"), "state": scheduler.state_dict()},
        "scale": own.scale and own.scale.state_dict(),
        "spikes": {} if own.spikes is None else own.spikes.state,
        "counters": own.ledger.state_dict(),
        "random": RandomState.capture(device, exact=True).state_dict(device),
    }


def _non_finite(named: Sequence[tuple[str, Tensor]]) -> list[str]:
    floats = [(name, t.detach()) for name, t in named if (t.is_floating_point() or t.is_complex()) and not t.is_meta]
    if not floats:
        return []
    finite = kernels.TensorList([tensor for _, tensor in floats]).square_sums(per_tensor=True).sum(1).isfinite()
    return [name for (name, _), is_finite in zip(floats, finite.tolist(), strict=True) if not is_finite]


def refuse_non_finite(own: Components) -> None:
    names, trained = own.names, {id(param) for param in own.parameters()}
    tensors = {name: value for name, value in names.model_state(keep_vars=True).items() if isinstance(value, Tensor)}

    def is_fault(name: str) -> bool:
        tensor = tensors[name]
        if id(tensor) in trained or tensor.requires_grad or layout.comparable_values(tensor).isnan().any():
            return True
        return bool(holds_more_than_a_mask(tensor)) and not names.began_infinite(tensor)

    bad = list(filter(is_fault, _non_finite(list(tensors.items()))))
    params = [param for param in own.parameters() if param in own.optimizer.state]
    bad += _non_finite(
        [
            (f"the optimizer's {key} for {name}", tensor)
            for name, param in zip(names.of(params), params, strict=True)
            for key, value in own.optimizer.state[param].items()
            for tensor in tensors_in(value)
        ]
    )
    if bad := names_on_any_rank(own.ranks, bad):
        message = f"Nothing was saved, because these are non-finite: {listing(bad)}. Load the previous checkpoint."
        raise DivergenceError(message, cause="state", parameters=bad)


def check_version(state: Any) -> None:
    if not isinstance(state, dict) or not isinstance(state.get("version"), int):
        raise ValueError("This is not a surestep checkpoint: it has no format version. Write one with step.save().")
    if state["version"] > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {state['version']}, newer than this surestep's ({FORMAT_VERSION}). "
            "Upgrade surestep."
        )


def _fit(own: Components, state: State, everywhere: set[str]) -> State:
    check_version(state)
    if missing := _KEYS - state.keys():
        raise ValueError(f"The checkpoint is incomplete: it lacks {listing(sorted(missing))}. Use another one.")
    kinds = {
        "optimizer": (state["optimizer_type"], _type_name(own.optimizer, "optimizer")),
        "scheduler": (
            state["scheduler"] and state["scheduler"]["type"],
            _type_name(own.ledger.scheduler, "scheduler"),
        ),
        "loss scale": (state["scale"] and state["scale"]["type"], _type_name(own.scale, "")),
    }
    for part, (saved, current) in kinds.items():
        if saved != current:
            raise mismatch(f"its {part} is {saved}, but the step's is {current}")
    model = fitted_model(state["model"], own.names.model_state(keep_vars=True), everywhere)
    whole = own.team is None or own.team.stages == 1
    optimizer, sources = fitted_optimizer(
        state["optimizer"],
        state["parameter_names"],
        own.optimizer,
        own.names,
        whole=whole,
        ordered=own.by_closure,
    )
    scheduler = state["scheduler"]
    if scheduler is not None and sources is not None:
        scheduler = {**scheduler, "state": regrouped_scheduler([(scheduler["state"], index) for index in sources])}
    return {**state, "model": model, "optimizer": optimizer, "scheduler": scheduler}


def _load_optimizer(optimizer: torch.optim.Optimizer, fitted: State, params: Sequence[Tensor]) -> None:
    optimizer.load_state_dict(fitted)
    # torch casts all state to the weight's dtype, which rounds NAdam's and ASGD's float32 scalars.
    if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
        for number, param in enumerate(params):
            for key, value in fitted["state"].get(number, {}).items():
                loaded = optimizer.state[param]
                if isinstance(value, Tensor) and key != "step" and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)


def _load_small_parts(own: Components, state: State) -> None:
    device = own.device()
    if own.ledger.scheduler is not None:
        own.ledger.scheduler.load_state_dict(copy.deepcopy(state["scheduler"]["state"]))
    if own.scale is not None:
        own.scale.load_state_dict(state["scale"])
    if own.spikes is not None:
        own.spikes.state = dict(state["spikes"])
    own.ledger.load_state_dict(state["counters"])
    if state["random"] is not None:  # A rank that the saved run did not have keeps its own streams.
        RandomState.from_state_dict(state["random"], device).restore(device)


def restore(own: Components, state: State) -> None:
    _refuse_partial_optimizer(own)
    ranks, optimizer = own.ranks, own.optimizer
    everywhere = set(names_on_any_rank(ranks, list(own.names.model_state())))
    old_optimizer = {"state": optimizer.state, "param_groups": optimizer.param_groups}
    before = {**_small_parts(own), "model": None}
    before["scheduler"] = copy.deepcopy(before["scheduler"])

    def load_all_but_the_model() -> State:
        try:
            fitted = _fit(own, state, everywhere)
            _load_optimizer(optimizer, fitted["optimizer"], own.parameters())
            _load_small_parts(own, fitted)
        except (KeyError, IndexError, TypeError, AttributeError, RuntimeError) as error:
            raise ValueError(f"The checkpoint is malformed ({error!r}). Use another one.") from error
        return fitted["model"]

    def load_model() -> None:
        before["model"] = map_tensors(_host_copy, own.names.model_state())
        try:
            own.names.load_model_state(model)
        except RuntimeError as error:
            raise mismatch(" ".join(str(error).split()).rstrip(".")) from error

    try:
        model = run_together(ranks, load_all_but_the_model)
        buffers = BufferSnapshot(all_modules(own.modules))
        run_together(ranks, load_model)  # A module's own loading code can still refuse.
    except BaseException:
        if before["model"] is not None:
            buffers.restore()
            with contextlib.suppress(RuntimeError):  # torch loads all other tensors before it reports those it can't.
                own.names.load_model_state(before["model"])
        if optimizer.state is not old_optimizer["state"]:
            optimizer.__setstate__(old_optimizer)
        _load_small_parts(own, before)
        raise


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if is_dtensor(tensor) or tensor.is_meta else tensor.to("cpu", copy=True)
