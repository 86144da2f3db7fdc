"""Runs the loss on samples for an audit, and changes nothing."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from surestep._torch.modules import all_modules
from surestep._torch.tensors import local_shard
from surestep.diagnose.auditor import SHAPE_ERRORS, Auditor, Sample, auditing, copied_batch, in_two
from surestep.diagnose.neutral import NoBatchStatistics, NoNoise
from surestep.engine.state import TrainingState
from surestep.loss.batches import Batch, take_rows
from surestep.loss.reading import LossResult
from surestep.runtime.errors import is_out_of_memory
from surestep.snapshot.slots import tensors_at
from surestep.snapshot.training import RandomStreams
from surestep.steps.passes import Passes
from surestep.steps.splitting.chunks import CannotSplit, ModelChunks

_Result = TypeVar("_Result")
_NOTHING = contextlib.nullcontext()
_METRIC_ROWS = 8  # On many rows, the root of a mean is close to the mean of roots.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _written_state(training: TrainingState) -> dict[str, list[Tensor]]:
    """Return copies of what forward may write, but for the statistics of torch's layers, which go by micro-batch."""
    tracked = training.writes.tracked()
    found = {slot: tensors_at(slot) for slot in (*tracked.copied, *tracked.assigned)}
    for module in all_modules(training.modules):
        found |= {(module, name): [buffer] for name, buffer in module.named_buffers(recurse=False)}
    prefixes = training.names.modules()
    return {
        f"{prefixes.get(module, '')}.{name}".lstrip("."): [local_shard(t).detach().to("cpu", copy=True) for t in held]
        for (module, name), held in found.items()
        if name not in _STATISTICS
    }


def _differ(first: list[Tensor], second: list[Tensor]) -> bool:
    shapes = [[tensor.shape for tensor in tensors] for tensors in (first, second)]
    return shapes[0] != shapes[1] or not all(
        torch.allclose(a.to_dense(), b.to_dense(), rtol=1e-5, atol=1e-7, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


class Trials(NamedTuple):
    """All ranks call its methods together."""

    training: TrainingState
    passes: Passes
    precision: torch.dtype | None

    def auditing(self) -> contextlib.AbstractContextManager[Auditor]:
        return auditing(self.training, self.passes.produce, self.precision)

    def is_final(self, error: BaseException) -> bool:
        """Whether this error says nothing about the rows that a loss takes."""
        has_given_up = self.training.strategy.failures.has_given_up
        return is_out_of_memory(error) or isinstance(error, CannotSplit) or has_given_up

    def unless_it_fails(self, action: Callable[[], _Result]) -> _Result | None:
        """A loss may need its rows in groups. If the batch itself is bad, the whole loss will raise too."""
        try:
            return action()
        except SHAPE_ERRORS as error:
            if self.is_final(error):
                raise
            return None

    def forward(self, batch: Batch, noise: NoNoise, *modes: contextlib.AbstractContextManager[Any]) -> LossResult:
        """Run a forward under these modes, and put the random streams back. It may write to the batch."""
        streams = RandomStreams.now(self.training.device(), exact=True)
        try:
            with noise.putting_generators_back(), NoBatchStatistics(), noise:
                return self.passes.only_forward(batch, self.precision, modes)
        finally:
            streams.restore()

    def _bare_metrics(self, batch: Batch, noise: NoNoise) -> dict[str, float]:
        """Return those that are weighted by rows. One that is the loss itself has that loss's count."""
        with self.auditing():
            terms, metrics = self.forward(copied_batch(batch), noise)
        return {
            name: float(metric.value.detach())
            for name, metric in metrics.items()
            if not (metric.source or any(metric.value.is_set_to(term.value) for term in terms.values()))
        }

    def inexact_metrics(self, sample: Sample) -> tuple[str, ...]:
        """Return the metrics that are no mean over the rows. One that varies, such as a clock, is left out."""
        rows = min(sample[1], _METRIC_ROWS)
        batch = take_rows(*sample, slice(rows))
        noise = NoNoise()
        whole = self._bare_metrics(batch, noise)
        again = self._bare_metrics(batch, noise)
        parts = [(self._bare_metrics(part, noise), count / rows) for part, count in in_two((batch, rows))]
        names = []
        for name, value in whole.items():
            shares = [found.get(name, value) * weight for found, weight in parts]
            if value == again.get(name) and abs(value - sum(shares)) > noise.epsilon**0.5 * sum(map(abs, shares)):
                names.append(name)
        return tuple(self.training.ranks.union(names))

    def written_more_often(self, sample: Batch, chunks: ModelChunks | None = None) -> tuple[str, ...]:
        """Return the state that two forwards on the same rows, or one in chunks, leave unlike a single one."""
        training = self.training
        if not training.ranks.largest(len(_written_state(training))):
            return ()
        with self.auditing():
            start = training.snapshot()
            self.forward(copied_batch(sample), NoNoise())
            once = _written_state(training)
            if chunks is not None:
                start.restore()
            self.forward(copied_batch(sample), NoNoise(), _NOTHING if chunks is None else chunks.splitting(2, sample))
            names = [name for name, now in _written_state(training).items() if _differ(once.get(name, []), now)]
        return tuple(training.ranks.union(names))
