"""Computes a batch's gradient in several ways from one starting state, and compares the results."""

import contextlib
import copy
import itertools
import math
import random
from collections.abc import Iterator, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import surestep.kernels as kernels
from surestep._torch.modules import all_modules
from surestep._torch.tensors import local_shard
from surestep.diagnose.neutral import NoBatchStatistics, NoNoise
from surestep.diagnose.replay import Around, Pass, Produce, copied, observed
from surestep.distributed.dtensors import placed_like
from surestep.distributed.ranks import Ranks
from surestep.engine.state import TrainingState, clear_gradients
from surestep.kernels import reference
from surestep.loss.batches import Batch, MicroBatches, common_rows, take_rows
from surestep.loss.weights import as_tensor
from surestep.runtime.precision import full_precision
from surestep.runtime.text import listing
from surestep.runtime.trees import map_tensors, tensors_in
from surestep.snapshot.snapshot import Snapshot
from surestep.snapshot.training import RandomStreams, Weights

Sample = tuple[Batch, int]
Gradients = list[Tensor | None]

# What a loss or a model raises when it gets other rows than it expects.
SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)

_NOISES = 4  # A difference counts once it is so many times what noise alone makes.
_SPLIT = (
    "Splitting the batch changes the gradient of {names} by {error:.1%}. Micro-batches are cut along the first "
    "dimension, and each row's loss must depend on that row alone. Look for a time-first layout (use "
    "batch_first=True), a mean over a mask (return Loss(sum=total, count=mask.sum())), a loss that compares rows, or a "
    "gradient that is injected in backward (add it to the loss)."
)
_REPLAY = (
    "Run twice from the same random state, the gradient of {names} differs by {error:.1%}, so a checkpoint will not "
    "resume bit for bit. Draw from the global streams of torch, NumPy or Python, not from a generator of your own, or "
    "keep its state in `extras`."
)


class Way(NamedTuple):
    """One way to compute a gradient."""

    micro_batches: MicroBatches
    around: Around | None = None
    scale: float | None = None


class Outcome(NamedTuple):
    """Without `faults`, it is not conclusive if the gradient was zero or not finite, or `is_noisy`."""

    faults: list[str]
    is_conclusive: bool = True
    is_noisy: bool = False  # Other seeds or rounding change the gradient as much as the other way does.
    not_finite: Sequence[str] = ()


def copied_batch(batch: Batch) -> Batch:
    """Copy a batch, with its opaque containers. A batch of graphs, say, holds tensors that no walk can see."""

    def own(value: Any) -> Any:
        is_opaque = (
            isinstance(value, Sized)
            and not isinstance(value, Tensor | nn.Module)
            and next(tensors_in(value), None) is None
        )
        return copy.deepcopy(value) if is_opaque else value

    args, kwargs = map_tensors(
        lambda t: copied(t).contiguous() if t.layout == torch.strided else copied(t), tuple(batch)
    )
    return Batch(tuple(map(own, args)), {key: own(value) for key, value in kwargs.items()})


def samples_of(batch: Batch, micro_batches: int, ranks: Ranks) -> list[Sample]:
    """Return a few sets of as many rows as a micro-batch has, and at least two.

    The first is spread over the whole batch. The others are neighbours, which may belong together as a graph's nodes
    do. There are none unless every rank's batch can be split.
    """
    try:
        rows = common_rows(batch)
        take_rows(batch, rows, slice(0))
    except ValueError:
        rows = 0
    if (least := min(ranks.gather(rows))) < 2:
        return []
    stride = max(1, min(micro_batches, least // 2))
    size = max(2, math.ceil(rows / micro_batches))
    starts = (0, min(rows - size, rows // 2 | 1)) if stride > 1 else ()  # An odd start cuts groups at another place.
    chosen = [range(0, rows, stride)[:size], *(range(start, start + size) for start in starts)]
    with torch.enable_grad():
        return [(take_rows(batch, rows, slice(each.start, each.stop, each.step)), len(each)) for each in chosen]


def in_two(sample: Sample) -> MicroBatches:
    batch, rows = sample
    cut = rows // 3 if rows > 5 else rows // 2  # Equal halves would hide a wrong weight.
    return [(take_rows(batch, rows, slice(start, stop)), stop - start) for start, stop in ((0, cut), (cut, rows))]


def _norm(tensor: Tensor) -> float:
    return float(reference.norms(kernels.TensorList([tensor]).square_sums().sum(0)))


class Auditor:
    """All ranks call its methods together. An error on one is raised on all."""

    def __init__(
        self, training: TrainingState, produce: Produce, start: Snapshot, precision: torch.dtype | None
    ) -> None:
        self._training = training
        self._produce = produce
        self._precision = precision
        self._device = training.device()
        trained, others = training.all_parameters()
        self._trained = [param for param in trained if param.requires_grad]
        self._params = trained + others
        self._start = start
        self._start_here()

    def _start_here(self) -> None:
        self._start = self._start.of_now(RandomStreams.now(self._device, exact=True))

    def _rewind(self, _: int = 0) -> None:
        self._start.restore()

    def _gradient(self, way: Way, noise: NoNoise) -> Gradients:
        """Return the unscaled gradient without batch statistics, in host memory. All micro-batches start alike."""
        clear_gradients(self._params)
        factor = None if way.scale is None else as_tensor(way.scale, self._device)

        def produce() -> None:
            micro_batches = [(copied_batch(batch), rows) for batch, rows in way.micro_batches]
            self._rewind()
            before_each = self._rewind if way.around is None else lambda _: None  # It would undo what `around` does.
            run = Pass(micro_batches, self._params, factor, self._precision, self._start, before_each)
            with NoBatchStatistics(), noise:
                self._produce(run._replace(is_distributed=self._training.ranks.size > 1, around=way.around))

        self._training.strategy.run_together(produce)
        grads = [None if param.grad is None else local_shard(placed_like(param.grad, param)) for param in self._trained]
        clear_gradients(self._params)
        return [grad if grad is None else grad.to("cpu") / (way.scale or 1) for grad in grads]

    def _disturbed_gradient(self, way: Way, noise: NoNoise) -> Gradients:
        """Return the gradient under other seeds, and with the weights moved in their last bits."""
        self._rewind()
        start = self._start
        weights = Weights(self._trained, on_host=True)
        try:
            random.random()
            np.random.rand(1)
            for shard in (local_shard(param).data for param in self._trained):
                shard.add_(shard * torch.randn_like(shard), alpha=2 * torch.finfo(shard.dtype).eps)
            self._start_here()
            return self._gradient(way, noise)
        finally:
            self._start = start
            self._training.strategy.shards.reshard()
            weights.restore()

    def _norms(self, expected: Gradients, found: Gradients) -> Tensor:
        """Return three rows: the norm of each parameter's difference, and of its two gradients."""
        zero = torch.zeros((), device="cpu")
        norms = []
        for first, second in zip(expected, found, strict=True):
            a, b = (zero if grad is None else grad.to_dense() for grad in (first, second))
            norms += [_norm(a - b), _norm(a), _norm(b)]
        everyones = torch.tensor(self._training.ranks.gather(norms), dtype=torch.float64, device="cpu")
        return everyones.amax(0).view(-1, 3).T

    def _names(self, chosen: Tensor) -> list[str]:
        return self._training.names.of(list(itertools.compress(self._trained, chosen.tolist())))

    def compare(self, first: Way, second: Way, fault: str, *, with_draws: bool = False) -> Outcome:
        """Judge each parameter alone, since a small term may reach only a few. `fault` is the message's template."""
        with NoNoise(only_watches=with_draws).putting_generators_back() as noise:
            return self._compare(first, second, fault, noise, with_draws)

    def _compare(self, first: Way, second: Way, fault: str, noise: NoNoise, with_draws: bool) -> Outcome:
        expected = self._gradient(first, noise)
        errors, sizes, other_sizes = self._norms(expected, self._gradient(second, noise))
        if not (sizes.isfinite().all() and (sizes.any() or other_sizes.any())):
            return Outcome([], is_conclusive=False, not_finite=self._names(~sizes.isfinite()))
        # Rounding in another order stays far below this, and a wrong weight far above.
        epsilon = max(self._training.ranks.gather(noise.epsilon))
        is_bad = ~(errors <= epsilon**0.45 * (sizes + sizes.norm() / 30))
        if not is_bad.any():
            return Outcome([])
        if not with_draws:
            is_bad &= ~(errors <= _NOISES * self._norms(expected, self._disturbed_gradient(first, noise))[0])
            if not is_bad.any():
                return Outcome([], is_conclusive=False, is_noisy=True)
        error = float((errors / sizes.maximum(other_sizes)).nan_to_num(1.0)[is_bad].max())
        return Outcome([fault.format(names=listing(self._names(is_bad)), error=error)])

    def has_gradient(self, way: Way) -> bool:
        """Whether it is anything but zero."""
        with NoNoise(only_watches=True).putting_generators_back() as noise:
            gradient = self._gradient(way, noise)
        return bool(self._norms(gradient, gradient)[1].any())

    def replay(self, way: Way) -> Outcome:
        return self.compare(way, way, _REPLAY, with_draws=True)

    def of_split_loss(self, samples: Sequence[Sample]) -> Outcome:
        """Compare each sample's gradient with that of the same rows in two micro-batches."""
        outcome = self._of_split_loss(samples)
        if outcome.is_noisy:  # Noise for each row that is not torch's, which evaluation mode may turn off.
            self._rewind()
            for root in self._training.modules:
                root.eval()
            self._start_here()
            again = self._of_split_loss(samples)
            return again if again.is_conclusive else outcome
        return outcome

    def _of_split_loss(self, samples: Sequence[Sample]) -> Outcome:
        outcomes = []
        for sample in samples:
            outcomes.append(self.compare(Way([sample]), Way(in_two(sample)), _SPLIT))
            if outcomes[-1].faults or outcomes[-1].is_noisy:
                return outcomes[-1]
        return max(outcomes, key=lambda outcome: outcome.is_conclusive)


@contextlib.contextmanager
def auditing(training: TrainingState, produce: Produce, precision: torch.dtype | None = None) -> Iterator[Auditor]:
    """Let the model run eagerly and without TF32, and restore everything afterwards."""
    training.strategy.shards.reshard()
    with training.sandbox() as start, observed(training), full_precision():
        for module in all_modules(training.modules):
            if isinstance(module, nn.SyncBatchNorm):
                module.eval()
        training.strategy.share_buffers()  # Otherwise the first micro-batch would get other buffers than the second.
        yield Auditor(training, produce, start, precision)
