"""Writes checkpoints on a thread, from a copy in host memory."""

import collections
import copy
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surestep.checkpoint import location
from surestep.checkpoint.matching import State
from surestep.checkpoint.run_folder import BEST
from surestep.distributed.ranks import Ranks
from surestep.run.folder import drop_old, name_for_step
from surestep.runtime.trees import tensors_in


def _layout(tensor: Tensor) -> tuple[Any, ...] | None:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    return (tensor.dtype, tensor.shape, tensor.stride()) if is_plain else None


class Writer:
    """Writes one checkpoint at a time in the background.

    Its ranks need a group of their own, since training's collectives go on meanwhile.
    """

    def __init__(self, folder: Path, keep: int, ranks: Ranks) -> None:
        self._folder = folder
        self._keep = keep
        self._ranks = ranks
        self._thread = ThreadPoolExecutor(1, "surestep-save")
        self._pending: Future[None] | None = None
        self._memory: dict[Any, list[Tensor]] = {}

    def staged(self, state: State) -> State:
        """Return a copy that training cannot change, once the last is written. Tied weights stay one tensor.

        It takes over the last copy's memory, since touching new pages can take longer than writing them to a disk.
        """
        spare = self._memory
        self._memory = collections.defaultdict(list)
        copies: dict[Any, Tensor] = {}
        memo = {}
        for tensor in tensors_in(state):
            layout = _layout(tensor)
            values = tensor.detach()
            key = id(tensor) if layout is None else (tensor.device, tensor.data_ptr(), layout)
            if key not in copies:
                copies[key] = spare[layout].pop().copy_(values) if spare.get(layout) else values.to("cpu", copy=True)
                if layout is not None:
                    self._memory[layout].append(copies[key])
            memo[id(tensor)] = copies[key]
        return copy.deepcopy(state, memo)

    def write(self, state: State, parameter_keys: set[str], *, as_best: bool, rotates: bool, wait: bool) -> None:
        """With `wait`, write on the calling thread, which also works while Python shuts down."""

        def write() -> None:
            ranks = self._ranks
            name = BEST if as_best else ranks.on_first(lambda: name_for_step(self._folder, state["counters"]["steps"]))
            location.save(self._folder / name, {**state, "name": name}, parameter_keys, ranks)
            if rotates:
                ranks.on_first(lambda: drop_old(self._folder, self._keep, name))

        if wait:
            write()
        else:
            self._pending = self._thread.submit(write)

    def join(self) -> None:
        """Wait for the latest write, and leave its error to `wait`."""
        if self._pending is not None:
            self._pending.exception()

    @property
    def has_failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Wait for the latest write, and raise its error if it failed."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self._memory = {}
