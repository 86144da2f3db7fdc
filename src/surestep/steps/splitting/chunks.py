"""Splits the model's calls and not the loss, which is exact for any loss.

The loss function runs once, on the whole batch. Each outermost call of a module runs in chunks of rows, under
activation checkpointing. A call that does not work row by row counts as part of the loss, and the calls inside it are
split. This is GradCache (Gao et al., arXiv 2101.06983), for any module.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from surestep._torch.autograd import next_node_number, running_node
from surestep._torch.dispatch import is_under
from surestep._torch.fsdp import is_fsdp
from surestep._torch.modules import all_modules, is_transformed, own_parameters
from surestep.diagnose.neutral import NoBatchStatistics
from surestep.diagnose.replay import LossCheck
from surestep.engine.state import TrainingState
from surestep.loss.batches import Batch, lengths_in, row_ranges, splittable
from surestep.loss.stated import Whole
from surestep.runtime.eager import eager
from surestep.runtime.text import printable
from surestep.runtime.trees import tensors_in
from surestep.snapshot.module_state import ModuleState
from surestep.snapshot.snapshot import Snapshot
from surestep.snapshot.training import Modes, ParameterTables, RandomStreams
from surestep.steps.splitting.calls import Call, Probe, joined, probe
from surestep.steps.splitting.escapes import SplitCalls


class CannotSplit(ValueError):
    """Neither the loss nor the model's calls can be split exactly."""


class ModelChunks:
    """Remembers how each kind of call splits. Calls inside fewer than `depth` others stay whole.

    A call that mixes the rows, and has none inside it to split, stays whole too. An audit refuses that instead, for
    calls with one of the `refused` numbers of rows.
    """

    def __init__(self, training: TrainingState, depth: int, refused: Collection[int] = ()) -> None:
        self.training = training
        self.depth = depth
        self.refused = refused
        self.probes: dict[Hashable, Probe] = {}
        self.attempts = 0  # The calls that were run in chunks, or that failed in them.
        self.split_calls = 0

    @contextlib.contextmanager
    def splitting(self, count: int, batch: Batch) -> Iterator[LossCheck]:
        """Split calls into `count` chunks. Backward belongs in the block, since the user's checkpoints repeat calls."""
        interception = _Interception(self, count, batch)
        modules = all_modules(self.training.modules)
        interception.switch(modules, on=True)
        try:
            with torch.autograd.set_multithreading_enabled(False):  # Each thread numbers its own nodes.
                yield interception.split_calls.require_no_escape
        finally:
            interception.switch(modules, on=False)


def sure_lengths(batch: Batch) -> set[int]:
    """A model may well mix along a length that is also another dimension of the batch, after a transpose."""
    return set(lengths_in(batch)) - {n for each in splittable(batch) for n in getattr(each, "shape", ())[1:]}


def _talks_to_other_ranks(modules: Sequence[nn.Module]) -> bool:
    """The first is the called module, whose own shards FSDP2 gathers around its forward."""
    kinds = (DistributedDataParallel, nn.SyncBatchNorm)
    return any(isinstance(module, kinds) for module in modules) or any(map(is_fsdp, modules[1:]))


class _Interception:
    """Stands in for each module's `forward` during one pass. Hooks on a split module see the whole call."""

    def __init__(self, chunks: ModelChunks, count: int, batch: Batch) -> None:
        self._chunks = chunks
        self._training = chunks.training
        self._count = count
        self._lengths = set(lengths_in(batch))
        self._whole = {id(tensor) for whole in tensors_in(batch, Whole) for tensor in tensors_in(whole)}
        self._own_forwards: dict[nn.Module, Any] = {}
        self.split_calls = SplitCalls()
        self._level = 0
        self._were_split: set[nn.Module] = set()
        self._is_neutral = is_under(NoBatchStatistics)

    def switch(self, modules: Sequence[nn.Module], *, on: bool) -> None:
        for module in modules:
            if on:
                self._own_forwards[module] = vars(module).get("forward")
                stand_in = functools.partial(self._call, module, module.forward)
                vars(stand_in)["__wrapped__"] = module.forward
                vars(module)["forward"] = stand_in
            elif (own := self._own_forwards.pop(module)) is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own

    @contextlib.contextmanager
    def _released(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Let these modules run as they are. Autocast's cached copies would add up the chunks' gradients in 16 bits."""
        held = [module for module in modules if module in self._own_forwards]
        caches = torch.is_autocast_cache_enabled()
        self.switch(held, on=False)
        torch.set_autocast_cache_enabled(False)
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(caches)
            self.switch(held, on=True)

    @eager
    def _call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        modules = all_modules([module])
        call = Call(forward, (args, kwargs), self._lengths, self._whole)
        found = Probe()
        # In backward, a checkpoint of the user's is repeating a call, which must run as it did.
        is_due = self._level >= self._chunks.depth if running_node() is None else module in self._were_split
        is_open = is_due and not (is_transformed() or _talks_to_other_ranks(modules))
        if is_open and own_parameters(modules) and (kind := call.kind()) is not None:
            with self._released(modules):
                found, output = self._split(modules, call, kind)
            if output is not None:
                self._chunks.split_calls += 1
                self._were_split.add(module)
                return output
        before = self._chunks.split_calls
        self._level += 1
        try:
            output = forward(*args, **kwargs)
        finally:
            self._level -= 1
        if found.mixes_rows and self._chunks.split_calls == before and call.rows in self._chunks.refused:
            raise self._refusal(module)
        return output

    def _refusal(self, module: nn.Module) -> CannotSplit:
        name = self._training.names.modules().get(module)
        what = f"{type(module).__name__} {printable(repr(name))}" if name else f"the {type(module).__name__}"
        return CannotSplit(
            f"Splitting the batch changes the result of {what}, which mixes the entries of the first dimension. "
            "Micro-batches are cut along that dimension, so it must hold the samples. For a time-first layout, use "
            "batch_first=True. Otherwise use micro_batches=1, or split the batch yourself and call step.accumulate."
        )

    def _snapshot(self, modules: Sequence[nn.Module]) -> Snapshot:
        """Note all that a forward reads, besides the weights' values. The loss function may change it afterwards."""
        state = ModuleState(modules, self._training.writes.tracked(), all_attributes=True)
        return Snapshot(state, ParameterTables(modules), Modes(modules), RandomStreams.now(self._training.device()))

    def _split(self, modules: Sequence[nn.Module], call: Call, kind: Hashable) -> tuple[Probe, Any]:
        """Return how the call splits, and its output if it does."""
        probes = self._chunks.probes
        sizes = [stop - start for start, stop in row_ranges(call.rows, min(self._count, call.rows))]
        key = modules[0], modules[0].training, kind, min(sizes[0], 4)
        start = self._snapshot(modules)
        if key not in probes:
            probes[key] = probe(call, start, sizes[0])
        if (row_dims := probes[key].row_dims) is None:
            return probes[key], None
        self._chunks.attempts += 1
        outputs = []
        numbers = []
        for tensors in call.chunks(sizes):
            first = next_node_number()
            outputs.append(self._run(modules, call, tensors))
            numbers.append(range(first, next_node_number()))
        output = joined(outputs, row_dims)
        if output is None:
            start.restore()
            probes[key] = Probe()
        elif running_node() is None:
            self.split_calls.add(numbers, call.tensors, list(tensors_in(output)))
        return probes[key], output

    def _run(self, modules: Sequence[nn.Module], call: Call, tensors: Sequence[Tensor]) -> Any:
        """Run one chunk, and keep only its inputs for backward."""
        if not torch.is_grad_enabled():
            return call.on(tensors)
        before = self._snapshot(modules)
        is_first = True

        def forward(*inputs: Tensor) -> Any:
            nonlocal is_first
            if is_first:
                is_first = False
                return call.on(inputs)
            neutral = NoBatchStatistics() if self._is_neutral else contextlib.nullcontext()
            with self._released(modules), self._snapshot(modules), neutral:
                before.restore()
                return call.on(inputs)

        return checkpoint(forward, *tensors, use_reentrant=False, preserve_rng_state=False)
