"""Chooses between splitting the loss and splitting the model's calls, by an audit on samples of one batch."""

import functools
from typing import NamedTuple

import torch

from surestep.diagnose.auditor import SHAPE_ERRORS, Auditor, Outcome, Sample, Way, copied_batch, in_two
from surestep.diagnose.neutral import NoNoise
from surestep.engine.state import TrainingState
from surestep.loss.batches import Batch, split
from surestep.loss.form import HIDDEN, NONLINEAR, SEVERAL_COUNTS, SUMMED, form_of
from surestep.loss.reading import LossTerm
from surestep.loss.row_flow import BY_POSITION, FED_BACK, MASKED, NUMBERED, PAIRS, RowFlow
from surestep.loss.scalar_graph import ScalarGraph
from surestep.steps.passes import Passes
from surestep.steps.splitting.chunks import CannotSplit
from surestep.steps.splitting.depth import DepthSearch
from surestep.steps.splitting.trials import Trials

DIFFERS = "gives another gradient when it is split"
METRIC = "returns a metric that is no mean over the rows"
_NO_SAMPLE = "cannot take a part of the batch's rows"
_UNMEASURED = "could not be audited on this batch"
_ROWS_TRIED = 3


class Choice(NamedTuple):
    reason: str | None = None  # Why the loss is not split, if the model's calls are.
    depth: int = 0  # For `ModelChunks`.
    is_final: bool = True  # Otherwise this batch showed nothing.
    saves_memory: bool = True
    is_stated: bool = False
    has_cross_entropy: bool = False
    has_own_noise: bool = False  # An audit uses up draws that it cannot put back.
    repeated_writes: tuple[str, ...] = ()
    has_bare_metrics: bool = False
    inexact_metrics: tuple[str, ...] = ()

    @property
    def is_inexact(self) -> bool:
        """Whether splitting the loss, as ranks do, is known to be wrong."""
        return self.reason in (DIFFERS, PAIRS, FED_BACK, NONLINEAR, SUMMED)


def _is_stated(term: LossTerm) -> bool:
    return bool(term.source) or term.count is not None


class Chooser:
    """All ranks choose together. `samples` are empty if the batch's tensors differ in length."""

    def __init__(
        self, training: TrainingState, passes: Passes, batch: Batch, samples: list[Sample], count: int
    ) -> None:
        self._ranks = training.ranks
        self._trials = Trials(training, passes, None)
        self._batch = batch
        self._samples = samples
        self._count = count
        self._so_far: Choice | None = None  # Once it is known that the loss is not split.

    def choose(self, precision: torch.dtype | None, reason: str | None = None) -> Choice:
        """`reason` is given if the loss is already known not to split. Raise `CannotSplit` if nothing is exact."""
        if precision is not None:  # Autocast hides small differences, but some models run or fit only under it.
            try:
                return self._choose(reason)
            except (*SHAPE_ERRORS, MemoryError) as error:
                if isinstance(error, CannotSplit):
                    raise
        self._trials = self._trials._replace(precision=precision)
        self._so_far = None
        try:
            return self._choose(reason)
        except (*SHAPE_ERRORS, MemoryError) as error:
            if self._so_far is None or self._so_far.reason != _NO_SAMPLE or self._trials.is_final(error):
                raise
        return Choice(is_final=False)  # The loss takes no other number of rows than a micro-batch's, or is at fault.

    def _choose(self, reason: str | None) -> Choice:
        look = self._trials.unless_it_fails(self._look) if self._samples else None
        choice = look or Choice(_NO_SAMPLE)
        choice = choice._replace(reason=reason or choice.reason)
        # Ranks warn only of a difference that was measured, and a row's number may be used harmlessly.
        if look is not None and choice.reason in (None, BY_POSITION, NUMBERED):
            with self._trials.auditing() as auditor:
                outcome = self._trials.unless_it_fails(lambda: auditor.of_split_loss(self._samples))
                choice = self._after(choice, outcome, auditor)
        if choice.reason is None and choice.has_bare_metrics:
            choice = self._after_metrics(choice)
        if choice.reason is None:
            return choice
        self._so_far = choice
        sample = self._samples[0] if look is not None and choice.reason != _NO_SAMPLE else None
        found = DepthSearch(self._trials, self._batch, self._count, bool(choice.repeated_writes)).find(sample)
        found = found._replace(has_own_noise=found.has_own_noise or choice.has_own_noise)
        return choice._replace(**found._asdict())

    def _after(self, choice: Choice, outcome: Outcome | None, auditor: Auditor) -> Choice:
        if outcome is None or outcome.faults:
            return choice._replace(reason=_NO_SAMPLE if outcome is None else DIFFERS)
        if outcome.is_conclusive or choice.reason is not None:
            return choice
        replay = auditor.replay(Way(self._samples[:1]))
        return choice._replace(
            reason=None if choice.is_stated or not replay.is_conclusive else _UNMEASURED,  # Zero or NaN, either way.
            is_final=outcome.is_noisy,
            has_own_noise=bool(replay.faults),
        )

    def _after_metrics(self, choice: Choice) -> Choice:
        """A stated loss keeps the fast way: a language model's logits may not fit in memory for the whole batch."""
        names = self._trials.unless_it_fails(lambda: self._trials.inexact_metrics(self._samples[0])) or ()
        return choice._replace(inexact_metrics=names, reason=METRIC if names and not choice.is_stated else None)

    def _look(self) -> Choice:
        """Return what forwards on one sample show.

        The draws are real, since the loss function may keep one, such as a projection that it makes at first use.
        """
        sample, rows = self._samples[0]
        batch = copied_batch(sample)
        graph = ScalarGraph()
        flow = RowFlow(batch, rows)
        with self._trials.auditing():  # It also learns what forward writes.
            terms, metrics = self._trials.forward(batch, NoNoise(only_watches=True), graph, flow)
            bare = [term.value for term in terms.values() if not _is_stated(term)]
            forms = [read(value, rows) for value in bare for read in (form_of, graph.form_of)]
            own = Choice(
                is_stated=not bare,
                has_cross_entropy=any(form.cross_entropies for form in forms),
                has_bare_metrics=not all(map(_is_stated, metrics.values())),
            )
            del terms, metrics, bare  # The autograd graph goes with them.
        own = own._replace(repeated_writes=self._trials.written_more_often(sample))
        reasons = [form.problem for form in forms]
        reasons += [HIDDEN for form in forms if form.hidden is not None]
        reasons += [SEVERAL_COUNTS for form in forms if not form.has_one_count()]
        reasons += self._trials.unless_it_fails(lambda: self._hidden_reasons(flow, own.has_cross_entropy)) or []
        looks = self._ranks.gather(own._replace(reason=next(filter(None, reasons), None)))
        return next((look for look in looks if look.reason), looks[0])

    def _hidden_reasons(self, larger: RowFlow, has_cross_entropy: bool) -> list[str]:
        """Return what the shapes in a second, smaller forward show. A cross-entropy counts what a mask leaves it."""
        part, rows = in_two(self._samples[0])[1]
        batch = copied_batch(part)
        flow = RowFlow(batch, rows, larger)
        of_bare = (PAIRS, FED_BACK, *([] if has_cross_entropy else [MASKED]), BY_POSITION, NUMBERED)
        with self._trials.auditing():
            return [
                reason
                for term in self._trials.forward(batch, NoNoise(only_watches=True), flow).terms.values()
                for reason in ((PAIRS,) if _is_stated(term) else of_bare)
                if reason in flow.marks_of(term.value)
            ]

    def trains_row_by_row(self, precision: torch.dtype | None) -> bool:
        """For a batch of which no two rows fit together. A loss that compares rows has no gradient on one, or fails."""
        rows = split(self._batch, self._count)
        ways = [Way([rows[index % len(rows)]]) for index in range(_ROWS_TRIED)]
        with self._trials._replace(precision=precision).auditing() as auditor:
            found = [self._trials.unless_it_fails(functools.partial(auditor.has_gradient, way)) for way in ways]
        return any(found)
