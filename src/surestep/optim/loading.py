"""Loads optimizer state past torch, which would cast it to the weights' dtype, but inside the user's hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

# From a state dict: the parameter groups, and the state by parameter. It must change nothing.
Reader = Callable[[dict[str, Any]], tuple[list[dict[str, Any]], dict[Tensor, Any]]]


@torch.inference_mode(False)
def load_uncast(optimizer: Optimizer, state_dict: dict[str, Any], read: Reader) -> None:
    loaded: dict[Tensor, Any] = {}

    def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        groups, states = read(saved)
        loaded.update(states)
        return {"state": {}, "param_groups": groups}

    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(lambda _: optimizer.state.update(loaded), prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, state_dict)
