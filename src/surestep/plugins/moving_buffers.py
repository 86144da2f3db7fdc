"""Finds the buffers that an average of the weights must follow."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.modules import all_modules, buffer_tables
from surestep.kernels import layout
from surestep.optim.state import State
from surestep.snapshot.copies import LARGE_BYTES, is_watched, same_bits
from surestep.snapshot.module_state import ModuleState

# A buffer goes by its place, since forward may put another tensor there.
Slot = tuple[nn.Module, str]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class MovingBuffers:
    """Only a large buffer on the CPU must be seen to move. Following a constant leaves it as it is."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._roots = roots
        self._is_saved: dict[Slot, bool] = {}

    def present(self) -> dict[Slot, Tensor]:
        """Return the floating-point buffers that a state dict holds. Others are caches."""
        modules = all_modules(self._roots)
        tables = buffer_tables(modules)
        found = {
            (module, name): tensor
            for module in modules
            for name, tensor in tables[id(module)].items()
            if tensor is not None and tensor.dtype in _FLOATS and is_watched(tensor) and layout.is_plain(tensor)
        }
        for module, name in found.keys() - self._is_saved.keys():
            self._is_saved[module, name] = name in module.state_dict(keep_vars=True)
        return {slot: tensor for slot, tensor in found.items() if self._is_saved[slot]}

    def newcomers(self, known: Mapping[Any, State], noted: ModuleState | None) -> Iterator[tuple[Slot, Tensor, Tensor]]:
        """Yield each further buffer to follow, and its value as `noted` when the latest step began."""
        if noted is None or noted.is_empty():
            return
        for slot, tensor in self.present().items():
            if slot in known and known[slot]["average"].shape == tensor.shape:
                continue
            before = noted.value_of(*slot)
            if before is None or (before.shape, before.dtype) != (tensor.shape, tensor.dtype):
                continue
            if (
                slot in known
                or is_always_followed(tensor)
                or (before.is_cpu and not same_bits(tensor.detach(), before))
            ):
                yield slot, tensor, before


def is_always_followed(tensor: Tensor) -> bool:
    """Following a small buffer costs less than looking at it, and the host would wait to look at an accelerator's."""
    return not tensor.is_cpu or tensor.numel() * tensor.itemsize < LARGE_BYTES
