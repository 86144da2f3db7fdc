"""A step's state dict: collecting it, and checking that it is finite."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from surestep.checkpoint.matching import State, optimizer_parts, with_optimizer_parts
from surestep.checkpoint.storable import without_code
from surestep.engine.divergence import DivergenceError
from surestep.engine.engine import Engine
from surestep.engine.state import TrainingState
from surestep.kernels import layout
from surestep.kernels.tensor_list import non_finite
from surestep.runtime.random_state import RandomState
from surestep.runtime.text import listing, warn
from surestep.runtime.trees import tensors_in
from surestep.runtime.wrappers import trained_parameters
from surestep.saving.configuration import Configuration, flags_to_save


def prepare(engine: Engine) -> None:
    training = engine.training
    engine.flush()
    training.strategy.shards.reshard()
    for optimizer in training.optimizers:
        if hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(
                f"{type(optimizer).__name__} keeps each parameter's state on one rank, which a checkpoint of the step "
                "cannot hold. Shard with fully_shard instead, or save the model and the optimizer yourself."
            )


def collect(engine: Engine, configurations: Mapping[str, Configuration]) -> State:
    training = engine.training
    engine.require_whole_state()
    prepare(engine)
    parts = [
        {
            "optimizer": optimizer.state_dict(),
            "optimizer_type": type(optimizer).__name__,
            "parameter_names": training.names.of(trained_parameters([optimizer])),
            "scheduler": training.schedules.state_dict(optimizer),
        }
        for optimizer in training.optimizers
    ]
    state = {"model": without_code(training.names.model_state()), "spikes": {}, **small_parts(training)}
    for plugin in engine.plugins:
        state |= plugin.state_dict()
    if "average" in state:
        state["tied"] = training.names.second_names()
    state["configurations"] = {moment: each.record() for moment, each in configurations.items()}
    state["flags"] = flags_to_save(training.names, training.modules, engine.latest_modes)
    # The oldest version that can hold it.
    version = 2 if len(parts) > 1 or len(training.schedules) > 1 or "average" in state else 1
    return with_optimizer_parts({"version": version, **state}, parts)


def with_first_replicas_options(training: TrainingState, state: State) -> State:
    """Each rank loads the options that it saved, so those that differ would make the replicas drift again."""
    spread = training.strategy.layout
    if (ranks := spread.ranks if spread.stages == 1 else spread.copies and spread.copies.ranks) is None:
        return state
    parts = optimizer_parts(state)
    own = [(part["optimizer"].get("param_groups", []), part["scheduler"]) for part in parts]
    firsts, small = ranks.item_of(0, (own, {key: state[key] for key in ("scale", "counters", "configurations")}))
    for part, (groups, _), (first_groups, scheduler) in zip(parts, own, firsts, strict=True):
        for group, first in zip(groups, first_groups, strict=False):
            group |= {key: value for key, value in first.items() if key not in ("params", "param_names")}
        part["scheduler"] = scheduler
    return with_optimizer_parts(state | small, parts)


def small_parts(training: TrainingState) -> State:
    device = training.device()
    return {
        "scale": training.scale and training.scale.state_dict(),
        "counters": training.counter.state_dict(),
        "random": RandomState.capture(device, exact=True).state_dict(device),
    }


def _non_finite(named: Sequence[tuple[str, Tensor]]) -> list[str]:
    return [name for name, _ in itertools.compress(named, non_finite([tensor for _, tensor in named]))]


def refuse_non_finite(training: TrainingState, state: State) -> None:
    names = training.names
    trained = {id(param) for param in training.parameters()}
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
            for optimizer in training.optimizers
            for name, param in names.trained(optimizer).items()
            for key, value in optimizer.state.get(param, {}).items()
            for tensor in tensors_in(value)
        ]
    )
    averages = state.get("average", {})
    bad += _non_finite([(f"the average of {name}", averages[name]) for name in names.trained() if name in averages])
    if bad := training.ranks.union(bad):
        message = f"Nothing was saved, because these are non-finite: {listing(bad)}. Load the previous checkpoint."
        raise DivergenceError(message, cause="state", parameters=bad)


def tell_of_nan(values: object, what: str) -> None:
    """An infinity may be meant, as the best loss so far."""
    found = tensors_in(values, (Tensor, float, np.floating))
    if any(layout.comparable_values(v).isnan().any() if isinstance(v, Tensor) else math.isnan(v) for v in found):
        warn(f"The checkpoint was saved with a NaN in `{what}`, and a resumed run will get it back. Check its source.")
