"""Leaves frozen weights out of a checkpoint, and keeps a fingerprint to tell that those in place are the same."""

import zlib

import torch
from torch import Tensor

from surestep.checkpoint.matching import State, optimizer_parts, with_optimizer_parts
from surestep.checkpoint.names import Names
from surestep.distributed.checksums import Checksum, checksum, has_plain_bits
from surestep.distributed.dtensors import whole
from surestep.distributed.ranks import Ranks
from surestep.runtime.text import listing


def fingerprint(tensor: Tensor) -> str:
    """Return the dtype, the shape and a checksum of the values, however they are sharded or laid out."""
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(whole(tensor.detach()).to_dense())
    return f"{values.dtype} {list(values.shape)} {zlib.crc32(values.view(-1).view(torch.uint8).numpy().data):08x}"


def _local_checksum(tensor: Tensor) -> Checksum:
    """Quantized weights of a class of their own have no plain bits, and nothing trains them in place."""
    return checksum(tensor) if has_plain_bits(tensor) else 0


class InitialWeights:
    """Checksums of the weights that the script supplies. Those of a resumed script will be the same."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._checksums = {id(param): _local_checksum(param) for param in names.trainable().values()}

    def left_out(self, state: State, ranks: Ranks) -> State:
        """Return the state without the frozen weights. One that has moved, by training or otherwise, stays."""
        frozen = {name: param for name, param in self._names.saved_parameters().items() if not param.requires_grad}
        moved = [name for name, param in frozen.items() if self._has_moved(param)]
        kept = set(ranks.union(moved))
        prints = {name: fingerprint(param) for name, param in frozen.items() if name not in kept}
        model = {name: value for name, value in state["model"].items() if name not in prints}
        return with_optimizer_parts({**state, "version": 3, "model": model, "frozen": prints}, optimizer_parts(state))

    def _has_moved(self, param: Tensor) -> bool:
        return id(param) not in self._checksums or int(_local_checksum(param)) != int(self._checksums[id(param)])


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
