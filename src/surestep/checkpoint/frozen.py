"""Leaves frozen weights out of a checkpoint, and keeps a fingerprint to tell that those in place are the same."""

import zlib
from collections.abc import Container

import torch
from torch import Tensor, nn

from surestep.checkpoint.matching import State, with_version
from surestep.checkpoint.names import Names
from surestep.distributed.dtensors import whole
from surestep.runtime.text import listing


def fingerprint(tensor: Tensor) -> str:
    """It does not depend on how the tensor is sharded or laid out."""
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(whole(tensor.detach()).to_dense())
    return f"{values.dtype} {list(values.shape)} {zlib.crc32(values.view(-1).view(torch.uint8).numpy().data):08x}"


def without_frozen(state: State, names: Names, ever_trained: Container[int]) -> State:
    """A weight that was trained before it was frozen stays."""
    frozen = {
        name: fingerprint(value)
        for name, value in names.model_state(keep_vars=True).items()
        if isinstance(value, nn.Parameter) and not (value.requires_grad or id(value) in ever_trained)
    }
    model = {name: value for name, value in state["model"].items() if name not in frozen}
    return with_version({**state, "model": model, "frozen": frozen}, 3)


def with_frozen(state: State, current: State) -> State:
    """Return the saved model, completed by the weights in place."""
    left_out = state.get("frozen", {})
    found = {name: fingerprint(tensor) for name, tensor in current.items() if name in left_out}
    if changed := [name for name in found if found[name] != left_out[name]]:
        raise ValueError(
            f"The checkpoint left out frozen weights, and these are not the ones it was trained with: "
            f"{listing(changed)}. Load the same base model first, in the same dtype."
        )
    return {**state["model"], **{name: current.get(name) for name in left_out}}
