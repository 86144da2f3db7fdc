"""Splits each batch of a `TrainStep` in the way that an audit has chosen, and keeps that choice with the run."""

import functools
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch

import surestep.formats as formats
from surestep.diagnose.auditor import samples_of
from surestep.diagnose.replay import Split
from surestep.engine.plugin import Plugin
from surestep.engine.state import TrainingState
from surestep.loss.batches import Batch, differs_in_length, split, with_rows
from surestep.loss.counting import AuditedForms
from surestep.loss.row_flow import PAIRS
from surestep.runtime.errors import is_out_of_memory
from surestep.runtime.text import listing, printable
from surestep.steps.passes import Passes
from surestep.steps.splitting.choice import DIFFERS, METRIC, Choice, Chooser
from surestep.steps.splitting.chunks import CannotSplit, ModelChunks
from surestep.steps.splitting.memory import MemoryLimit, RanOutOfMemory, most_rows

_MOST_AUDITS = 16
_UNEVEN = "gets tensors of different lengths"
_STORED = ("reason", "depth", "is_stated", "has_own_noise")
_CHANGING = "keeps changing its form"
_NEEDS_SEVERAL_ROWS = (
    "No two rows fit in memory together, and the loss ({where}) has no gradient on a single one. Nothing was updated. "
    "Use shorter rows, a lower precision, activation checkpointing or a smaller model. The error was: {error}"
)


def _between_ranks(where: str, reason: str) -> str:
    return (
        f"Splitting the batch between ranks changes the gradient: the loss ({where}) {reason}. Gather the other "
        "ranks' rows in loss_fn, or return a surestep.Loss(...) with its count."
    )


def _repeated_writes(names: tuple[str, ...]) -> str:
    return (
        f"Forward writes {listing(names)} once for each micro-batch, so the result is not the whole batch's. Update "
        "that once for each step, outside the step, or use micro_batches=1."
    )


def _metrics_remedy(choice: Choice) -> str:
    fate = "are averaged over the micro-batches, which is not exact" if choice.reason is None else "are the cause"
    return (
        f" These metrics are no means over the rows, and {fate}: {listing(choice.inexact_metrics)}. Return each as a "
        "surestep.Loss with its count, and take any root or exponential of the reported mean."
    )


class Splitter(Plugin):
    name = "splitting"

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self.count = 1  # The micro-batches in use.
        self.forwards = 1  # The calls of the loss function that all ranks expect in this step.
        self.memory = MemoryLimit(training.ranks)
        self._begin(None)

    def _begin(self, way: dict[str, Any] | None) -> None:
        """`way` is a checkpoint's. An audit would use up draws from the user's own generators, so those get none."""
        self._loaded_way = way
        self.choice = Choice(**way) if way and way["has_own_noise"] else None
        self._audits = 0
        self._audited = AuditedForms()
        self._chunks: ModelChunks | None = None
        self._reason: str | None = way["reason"] if way else None
        self._was_stated: bool | None = way["is_stated"] if way else None
        self._said: str | None = None

    @property
    def has_chosen(self) -> bool:
        return self.choice is not None and self.choice.is_final

    @property
    def splits_model(self) -> bool:
        return self.choice is not None and self.choice.reason is not None

    def doubt(self, reason: str | None) -> None:
        """A pass has shown that the loss is not the one that was audited, or `reason` why it cannot be split."""
        self.choice = None
        self._was_stated = None
        self._reason = reason or (_CHANGING if self._audits >= _MOST_AUDITS else None)

    def audit_if_due(
        self, passes: Passes, precision: torch.dtype | None, batch: Batch, count: int, is_auto: bool
    ) -> None:
        """All ranks call it together."""
        alone = self.training.ranks.size == 1
        if alone and self.choice is not None and not self.splits_model and differs_in_length(batch):
            self.doubt(_UNEVEN)
        if self.has_chosen or (alone and most_rows(batch) < 2):
            return
        try:
            choice = self._chosen(passes, precision, batch, count)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if is_auto and count < self.training.ranks.largest(most_rows(batch)):
                raise RanOutOfMemory(str(error)) from error
            traceback.clear_frames(error.__traceback__)  # They hold its memory.
            choice = Choice(_UNEVEN if alone and differs_in_length(batch) else self._reason)
            if choice.reason is None:
                self._require_a_gradient(passes, precision, batch, count, error)
            self._tell_of_no_audit(passes, "ran out of memory")
        self._audits += 1
        self.choice = choice._replace(is_final=choice.is_final or self._audits >= _MOST_AUDITS)
        self._audited.begin(choice.has_cross_entropy)
        self._chunks = None
        if choice.is_final:
            self._tell(choice, passes)
        elif self.choice.is_final and choice.reason is None:
            self._tell_of_no_audit(passes, f"showed nothing on {_MOST_AUDITS} batches")

    def _require_a_gradient(
        self, passes: Passes, precision: torch.dtype | None, batch: Batch, count: int, error: Exception
    ) -> None:
        """Without an audit the loss is split, which a loss that compares rows must not be."""
        try:
            has_gradient = Chooser(self.training, passes, batch, [], count).trains_row_by_row(precision)
        except Exception as again:
            if is_out_of_memory(again):  # The step will say so.
                return
            raise
        if not has_gradient:
            raise torch.OutOfMemoryError(_NEEDS_SEVERAL_ROWS.format(where=passes.where, error=error)) from error

    def split_deeper(self) -> None:
        """A value has begun to leave a split call, so that call must stay whole."""
        assert self.choice is not None
        self.choice = self.choice._replace(depth=self.choice.depth + 1)
        self._chunks = None

    def _tell_of_no_audit(self, passes: Passes, why: str) -> None:
        self.training.findings.add(
            "loss_form",
            f"The audit of the loss ({passes.where}) {why}, so it is not known whether splitting changes the gradient. "
            "Compare one step's grad_norm with that under micro_batches=1, on a small batch.",
        )

    def _chosen(self, passes: Passes, precision: torch.dtype | None, batch: Batch, count: int) -> Choice:
        """Audit this batch, and change nothing."""
        if self.training.device().type == "meta":  # There are no numbers to compare.
            return Choice(reason=self._reason)
        trained, others = self.training.all_parameters()
        self.training.strategy.prepare(trained + others, count)  # Its refusal is not the loss's fault.
        samples = samples_of(batch, count, self.training.ranks)
        reason = self._reason
        if self.training.ranks.largest(differs_in_length(batch)):
            reason = _UNEVEN
        elif not samples:
            return Choice(reason, is_final=False)
        chooser = Chooser(self.training, passes, batch, samples, count)
        choice = chooser.choose(precision, reason)
        if reason not in (None, _UNEVEN) and self._was_stated not in (None, choice.is_stated):
            self._reason = None  # The script has changed its loss since the checkpoint.
            return chooser.choose(precision)
        return choice

    def faults(self, passes: Passes, precision: torch.dtype | None, batch: Batch, count: int) -> list[str]:
        """Return a sentence for each way in which this batch's step would differ from the whole batch's."""
        try:
            choice = self._chosen(passes, precision, batch, count)
        except CannotSplit as error:
            return [str(error)]
        strategy = self.training.strategy
        faults = [_repeated_writes(choice.repeated_writes)] if choice.repeated_writes else []
        if choice.is_inexact and strategy.data_ranks > 1 and not strategy.trace.has_untraced_collectives:
            faults.append(_between_ranks(passes.where, str(choice.reason)))
        return faults

    def _tell(self, choice: Choice, passes: Passes) -> None:
        training = self.training
        if choice.repeated_writes:
            training.findings.add("repeated_write", _repeated_writes(choice.repeated_writes))
        gathers_rows = training.strategy.trace.has_untraced_collectives
        if choice.reason in (DIFFERS, PAIRS) and training.strategy.data_ranks > 1 and not gathers_rows:
            training.findings.add("loss_form", _between_ranks(passes.where, str(choice.reason)))
        line = f"micro_batches splits the loss ({passes.where}), which is the fast way: each row takes one forward."
        if choice.reason is not None:
            cost = "takes a second forward" if choice.saves_memory else "saves no memory: no module gets the rows"
            line = (
                f"the loss ({passes.where}) {choice.reason}, so micro_batches splits the model's calls instead. That "
                f"is exact, but {cost}{', and runs uncompiled' * passes.compiles}. If the loss is a mean or a sum over "
                "rows, return it as a surestep.Loss, and pass shared tensors as surestep.Whole, for the fast way."
            )
        if choice.inexact_metrics:
            line += _metrics_remedy(choice)
        if line != self._said and training.ranks.rank == 0:
            print(printable(f"surestep: {line}"), file=sys.stderr)
        self._said = line

    def split(self, batch: Batch, count: int) -> Split:
        if count > 1 and self.choice is not None and self.choice.reason is not None:
            self._chunks = self._chunks or ModelChunks(self.training, self.choice.depth)
            return Split(with_rows([batch]), functools.partial(self._chunks.splitting, count))
        # Ranks cannot turn back from a pass without waiting for each other, so there a doubt is told.
        return Split(split(batch, count), audited=self._audited if self.training.ranks.size == 1 else None)

    def state_dict(self) -> dict[str, Any]:
        """A resumed run audits again, but a batch may hide what an earlier one has shown, so the reason is kept."""
        choice = self.choice
        way = self._loaded_way
        if choice is not None and choice.is_final:
            is_kept = choice.reason not in (None, METRIC) or choice.has_own_noise  # The script may mend a metric.
            way = {key: getattr(choice, key) for key in _STORED} if is_kept else None
        if way is None and not self.memory.too_large:
            return {}
        too_large = [list(size) for size in self.memory.too_large]
        return {self.name: {"version": formats.SPLITTING.version, "way": way, "too_large": too_large}}

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        if not checkpoint:
            return lambda: None
        saved = formats.upgraded(formats.SPLITTING, checkpoint.get(self.name, {"way": None, "too_large": []}))
        too_large = [(float(row), float(total)) for row, total in saved["too_large"]]
        way = saved["way"] and {key: saved["way"][key] for key in _STORED}

        def load() -> None:
            self.memory.too_large = too_large
            self._begin(way)

        return load
