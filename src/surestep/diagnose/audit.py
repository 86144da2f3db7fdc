"""Measures what no rule can infer: whether splitting or scaling changes the gradient, and whether it replays."""

import copy
import itertools
import random
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import surestep.kernels as kernels
from surestep._torch.modules import all_modules
from surestep._torch.tensors import local_shard
from surestep.diagnose.neutral import NoBatchStatistics, NoNoise
from surestep.diagnose.replay import Pass, Produce, copied, observed
from surestep.distributed.dtensors import placed_like
from surestep.distributed.ranks import Ranks
from surestep.engine.state import TrainingState, clear_gradients
from surestep.kernels import reference
from surestep.loss.batches import Batch, MicroBatches, common_rows, take_rows, with_rows
from surestep.loss.weights import as_tensor
from surestep.runtime.precision import full_precision
from surestep.runtime.text import listing, warn
from surestep.runtime.trees import map_tensors, tensors_in
from surestep.snapshot.snapshot import Snapshot
from surestep.snapshot.training import RandomStreams

_GROUPS = 3
_SPLIT = (
    "Splitting the batch changes the gradient of {names} by {error:.1%}. Micro-batches are cut along the first "
    "dimension, and each row's loss must depend on that row alone. Look for a time-first layout (use "
    "batch_first=True), a mean over a mask (return Loss(sum=total, count=mask.sum())), a loss that compares rows, or a "
    "gradient that is injected in backward (add it to the loss)."
)
_SCALE = (
    "The loss scale changes the gradient of {names} by {error:.1%}. Something in backward ignores the scale: a "
    "gradient that an autograd.Function injects (add it to the loss), or a hook that clamps gradients."
)
_REPLAY = (
    "Run twice from the same random state, the gradient of {names} differs by {error:.1%}, so a checkpoint will not "
    "resume bit for bit. Draw from the global streams of torch, NumPy or Python, not from a generator of your own, or "
    "keep its state in `extras`."
)
_NOISY = (
    "Splitting could not be audited, since the gradient of {names} stays random without torch's draws and in eval() "
    "mode. Draw that noise with torch, or pass it in with the batch."
)
_NOT_FINITE = "The gradient of {names} is not finite on this batch, so nothing could be measured. Audit another batch."


class _Auditor:
    """Computes a batch's gradient in several ways from one starting state, and compares the results."""

    def __init__(self, training: TrainingState, produce: Produce, start: Snapshot) -> None:
        self._training = training
        self._produce = produce
        self._device = training.device()
        trained, others = training.all_parameters()
        self._trained = [param for param in trained if param.requires_grad]
        self._params = trained + others
        self._start = start
        self._start_here()
        # Rounding in another order stays far below this, and a wrong weight far above.
        self._tolerance = max((torch.finfo(param.dtype).eps for param in self._trained), default=0.0) ** 0.45

    def _start_here(self) -> None:
        self._start = self._start.of_now(RandomStreams.now(self._device, exact=True))

    def _rewind(self, _: int = 0) -> None:
        self._start.restore()

    def noise_in(self, micro_batches: MicroBatches) -> list[str]:
        """Say whether the gradient depends on the seed even without torch's draws."""
        first = self.neutral_gradient(micro_batches)
        self._rewind()
        # One draw moves each global stream on.
        torch.rand(1, device="cpu")
        torch.rand(1, device=self._device)
        random.random()
        np.random.rand(1)
        self._start_here()
        return self.compare(first, self.neutral_gradient(micro_batches), _NOISY)

    def switch_to_eval(self) -> None:
        self._rewind()
        for root in self._training.modules:
            root.eval()
        self._start_here()

    def gradient(self, micro_batches: MicroBatches, scale: float | None = None) -> list[Tensor | None]:
        """Return the unscaled gradient. Every micro-batch starts from the same buffers and random state."""
        clear_gradients(self._params)
        factor = None if scale is None else as_tensor(scale, self._device)
        micro_batches = [(_with_own_objects(batch), rows) for batch, rows in map_tensors(_own_copy, micro_batches)]
        self._produce(Pass(micro_batches, self._params, factor, None, self._start, self._rewind))
        grads = [None if param.grad is None else local_shard(placed_like(param.grad, param)) for param in self._trained]
        return [grad if grad is None else grad / (scale or 1) for grad in grads]

    def neutral_gradient(self, micro_batches: MicroBatches, scale: float | None = None) -> list[Tensor | None]:
        """Return the gradient without random draws and batch statistics."""
        noise = NoNoise()
        try:
            with NoBatchStatistics(), noise:
                return self.gradient(micro_batches, scale)
        finally:
            noise.put_generators_back()

    def compare(self, expected: Sequence[Tensor | None], found: Sequence[Tensor | None], fault: str) -> list[str]:
        """Return the message `fault` in a list if the gradients differ, or else an empty list.

        Each parameter is judged alone, since a small term may reach only a few.
        """
        zero = as_tensor(0.0, self._device)
        rows = []
        for first, second in zip(expected, found, strict=True):
            a, b = (zero.to(torch.float32) if grad is None else grad.to_dense() for grad in (first, second))
            rows += [_norm(each, zero) ** 2 for each in (a - b, a, b)]
        errors, *sizes = self._training.ranks.sum_(torch.stack(rows or [zero] * 3)).view(-1, 3).sqrt().unbind(1)
        size = torch.maximum(*sizes)
        is_bad = ~(errors <= self._tolerance * (sizes[0] + sizes[0].norm() / 30))
        if not sizes[0].isfinite().all():
            is_bad = ~sizes[0].isfinite()
            fault = _NOT_FINITE
        if not is_bad.any():
            return []
        names = self._training.names.of(list(itertools.compress(self._trained, is_bad.tolist())))
        return [fault.format(names=listing(names), error=float((errors / size).nan_to_num(1.0)[is_bad].max()))]


def _norm(tensor: Tensor, like: Tensor) -> Tensor:
    return reference.moved(reference.norms(kernels.TensorList([tensor]).square_sums().sum(0)), like.device, like.dtype)


def _own_copy(tensor: Tensor) -> Tensor:
    return copied(tensor).contiguous() if tensor.layout == torch.strided else copied(tensor)


def _with_own_objects(batch: Batch) -> Batch:
    """Deep-copy the batch's opaque containers. A batch of graphs, say, holds tensors that no walk can see."""

    def own(value: Any) -> Any:
        is_opaque = (
            isinstance(value, Sized)
            and not isinstance(value, Tensor | nn.Module)
            and next(tensors_in(value), None) is None
        )
        return copy.deepcopy(value) if is_opaque else value

    return Batch(tuple(map(own, batch.args)), {key: own(value) for key, value in batch.kwargs.items()})


def _samples(batch: Batch, micro_batches: int, ranks: Ranks) -> list[tuple[Batch, int]]:
    """Return runs of as many rows as a micro-batch has, each spread over the whole batch."""
    try:
        rows = common_rows(batch)
        take_rows(batch, rows, slice(0))
    except ValueError as error:
        if micro_batches > 1:
            raise
        warn(f"The audit could not measure splitting, which this step does not do either. {error}")
        rows = 0
    least = min(ranks.gather(rows))
    if least < 2:
        return [(batch, 0)]
    stride = max(1, min(micro_batches, least // 2))
    with torch.enable_grad():
        return [
            (take_rows(batch, rows, slice(start, None, stride)), len(range(start, rows, stride)))
            for start in range(min(stride, _GROUPS))
        ]


def audit(
    training: TrainingState,
    produce: Produce,
    batch: Batch,
    micro_batches: int | None,
) -> list[str]:
    """Return a sentence for each fault that is found.

    `micro_batches` is None for a step that can never split a batch.
    """
    training.strategy.shards.reshard()
    samples = _samples(batch, micro_batches or 1, training.ranks)
    whole = with_rows([samples[0][0]])
    with training.sandbox() as start, observed(training), full_precision():
        for module in all_modules(training.modules):
            if isinstance(module, nn.SyncBatchNorm):
                module.eval()
        training.strategy.share_buffers()  # Otherwise the first micro-batch would get other buffers than the second.
        auditor = _Auditor(training, produce, start)
        watcher = NoNoise(only_watches=True)
        try:
            with watcher, NoBatchStatistics():
                faults = auditor.compare(auditor.gradient(whole), auditor.gradient(whole), _REPLAY)
        finally:
            watcher.put_generators_back()
        if faults:
            return faults  # Every other comparison would show that noise again.
        if training.scale is not None:
            scale = 16.0 if any(param.dtype == torch.float16 for param in training.parameters()) else 1024.0
            faults += auditor.compare(auditor.neutral_gradient(whole), auditor.neutral_gradient(whole, scale), _SCALE)
        if micro_batches is None:
            return faults
        try:
            split = _split_faults(auditor, samples)
        except (RuntimeError, ValueError, IndexError) as error:
            if micro_batches > 1 or training.ranks.size > 1:
                raise
            split = []
            warn(f"The audit could not measure splitting, which this step does not do either: {error}")
        if split and auditor.noise_in(whole):  # Noise per row that is not torch's, which evaluation mode may turn off.
            auditor.switch_to_eval()
            split = _split_faults(auditor, samples)
            split = split and (auditor.noise_in(whole) or split)
    return faults + split


def _split_faults(auditor: _Auditor, samples: Sequence[tuple[Batch, int]]) -> list[str]:
    """Compare each sample's gradient with the gradient of the same rows in two micro-batches."""
    for sample, rows in (each for each in samples if each[1]):
        cut = rows // 3 if rows > 5 else rows // 2  # Equal halves would hide a wrong weight.
        micro_batches = [(take_rows(sample, rows, slice(a, b)), b - a) for a, b in ((0, cut), (cut, rows))]
        unsplit = auditor.neutral_gradient([(sample, rows)])
        if found := auditor.compare(unsplit, auditor.neutral_gradient(micro_batches), _SPLIT):
            return found
    return []
