"""Writes checkpoints on a thread, from a copy in host memory."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surestep.checkpoint import location
from surestep.checkpoint.matching import State
from surestep.distributed.ranks import Ranks
from surestep.run.folder import drop_old
from surestep.runtime.trees import tensors_in


def staged(state: State) -> State:
    """Return a copy that training cannot change. Tied weights stay one tensor."""
    copies: dict[Any, Tensor] = {}
    memo = {}
    for tensor in tensors_in(state):
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        key = (
            (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if is_plain else id(tensor)
        )
        if key not in copies:
            copies[key] = tensor.detach().to("cpu", copy=True)
        memo[id(tensor)] = copies[key]
    return copy.deepcopy(state, memo)


class Writer:
    """Its ranks have a group of their own, since training's collectives go on meanwhile."""

    def __init__(self, folder: Path, keep: int, ranks: Ranks) -> None:
        self._folder, self._keep, self._ranks = folder, keep, ranks.apart()
        self._thread = ThreadPoolExecutor(1, "surestep-save")
        self._pending: Future[None] | None = None

    def start(self, step: int, state: State, parameter_keys: set[str]) -> None:
        self._pending = self._thread.submit(self._write, step, state, parameter_keys)

    def _write(self, step: int, state: State, parameter_keys: set[str]) -> None:
        location.save(self._folder / location.name_in_a_run(step), state, parameter_keys, self._ranks)
        self._ranks.together(lambda: None if self._ranks.rank else drop_old(self._folder, self._keep))

    @property
    def has_failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Raise what the latest write has raised."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
