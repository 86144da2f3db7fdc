"""Chooses between splitting the loss and splitting the model's calls, by an audit on samples of one batch."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from surestep._torch.modules import all_modules
from surestep._torch.tensors import local_shard
from surestep.diagnose.auditor import SHAPE_ERRORS, Auditor, Outcome, Sample, Way, auditing, copied_batch, in_two
from surestep.diagnose.neutral import NoBatchStatistics, NoNoise
from surestep.engine.state import TrainingState
from surestep.loss.batches import Batch, split, with_rows
from surestep.loss.form import HIDDEN, NONLINEAR, SEVERAL_COUNTS, SUMMED, form_of
from surestep.loss.reading import LossTerm
from surestep.loss.row_flow import BY_POSITION, FED_BACK, MASKED, PAIRS, RowFlow
from surestep.loss.scalar_graph import ScalarGraph
from surestep.runtime.errors import is_out_of_memory
from surestep.snapshot.slots import tensors_at
from surestep.snapshot.training import RandomStreams
from surestep.steps.passes import Passes
from surestep.steps.splitting.chunks import CannotSplit, ModelChunks, sure_lengths
from surestep.steps.splitting.escapes import Escaped

_Result = TypeVar("_Result")
DIFFERS = "gives another gradient when it is split"
_NO_SAMPLE = "cannot take a part of the batch's rows"
_UNMEASURED = "could not be audited on this batch"
DEPTHS = (*range(6), 2**31)  # At the last, no call is split.
_NOTHING = contextlib.nullcontext()
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_SIDE_CHANNEL = (
    "Splitting the batch changes the gradient of {names} by {error:.1%}, whether the loss or the model's calls are "
    "split. Look for a value that leaves a module by an attribute or a hook (return it), or a gradient that is "
    "injected in backward (add it to the loss). Otherwise use micro_batches=1."
)
_ESCAPED = (
    "The loss uses a value that leaves a layer by an attribute or a hook, so that layer's calls cannot be split, and "
    "there are no others to split. Return the value from forward, or use micro_batches=1."
)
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

    @property
    def is_inexact(self) -> bool:
        """Whether splitting the loss, as ranks do, is known to be wrong."""
        return self.reason in (DIFFERS, PAIRS, NONLINEAR, SUMMED)


class _Look(NamedTuple):
    """What forwards on one sample have shown."""

    reason: str | None
    is_stated: bool
    has_cross_entropy: bool
    repeated_writes: tuple[str, ...]


def _is_stated(term: LossTerm) -> bool:
    return bool(term.source) or term.count is not None


def _is_final(error: BaseException, training: TrainingState) -> bool:
    """Whether this error says nothing about the rows that a loss takes."""
    return is_out_of_memory(error) or isinstance(error, CannotSplit) or training.strategy.failures.has_given_up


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


class Chooser:
    """All ranks choose together. `samples` are empty if the batch's tensors differ in length."""

    def __init__(
        self, training: TrainingState, passes: Passes, batch: Batch, samples: list[Sample], count: int
    ) -> None:
        self._training = training
        self._passes = passes
        self._batch = batch
        self._samples = samples
        self._count = count
        self._precision: torch.dtype | None = None
        self._so_far: Choice | None = None  # Once it is known that the loss is not split.

    def choose(self, precision: torch.dtype | None, reason: str | None = None) -> Choice:
        """`reason` is given if the loss is already known not to split. Raise `CannotSplit` if nothing is exact."""
        if precision is not None:  # Autocast hides small differences, but some models run or fit only under it.
            try:
                return self._choose(reason)
            except (*SHAPE_ERRORS, MemoryError) as error:
                if isinstance(error, CannotSplit):
                    raise
        self._precision = precision
        self._so_far = None
        try:
            return self._choose(reason)
        except (*SHAPE_ERRORS, MemoryError) as error:
            if self._so_far is None or self._so_far.reason != _NO_SAMPLE or _is_final(error, self._training):
                raise
        return Choice(is_final=False)  # The loss takes no other number of rows than a micro-batch's, or is at fault.

    def _choose(self, reason: str | None) -> Choice:
        look = self._unless_it_fails(self._look) if self._samples else None
        choice = Choice(reason or _NO_SAMPLE)
        if look is not None:
            choice = Choice(
                reason or look.reason,
                is_stated=look.is_stated,
                has_cross_entropy=look.has_cross_entropy,
                repeated_writes=look.repeated_writes,
            )
        if look is not None and choice.reason is None:
            with auditing(self._training, self._passes.produce, self._precision) as auditor:
                outcome = self._unless_it_fails(lambda: auditor.of_split_loss(self._samples))
                choice = self._after(choice, outcome, auditor)
        if choice.reason is None:
            return choice
        self._so_far = choice
        if look is not None and choice.reason != _NO_SAMPLE:
            try:
                return self._with_depth_on_a_sample(choice)
            except (RuntimeError, MemoryError) as error:  # The sample runs unsplit, and the step will not.
                if not is_out_of_memory(error):
                    raise
        return self._with_depth(choice, None, sure_lengths(self._batch))

    def _after(self, choice: Choice, outcome: Outcome | None, auditor: Auditor) -> Choice:
        if outcome is None or outcome.faults:
            return choice._replace(reason=_NO_SAMPLE if outcome is None else DIFFERS)
        if outcome.is_conclusive:
            return choice
        replay = auditor.replay(Way(self._samples[:1]))
        return choice._replace(
            reason=None if choice.is_stated or not replay.is_conclusive else _UNMEASURED,  # Zero or NaN, either way.
            is_final=outcome.is_noisy,
            has_own_noise=bool(replay.faults),
        )

    def _unless_it_fails(self, action: Callable[[], _Result]) -> _Result | None:
        """A loss may need its rows in groups. If the batch itself is bad, the whole loss will raise too."""
        try:
            return action()
        except SHAPE_ERRORS as error:
            if _is_final(error, self._training):
                raise
            return None

    def _forward(
        self, batch: Batch, *modes: contextlib.AbstractContextManager[Any], with_draws: bool = False
    ) -> list[LossTerm]:
        """Run a forward under these modes, and put the random streams back."""
        streams = RandomStreams.now(self._training.device(), exact=True)
        noise = NoNoise(only_watches=with_draws)
        try:
            with NoBatchStatistics(), noise:
                result = self._passes.only_forward(copied_batch(batch), self._precision, modes)
        finally:
            noise.put_generators_back()
            streams.restore()
        return list(result.terms.values())

    def _written_more_often(self, chunks: ModelChunks | None) -> tuple[str, ...]:
        """Return the state that two forwards on the same rows, or one in chunks, leave unlike a single one."""
        training = self._training
        if not training.ranks.largest(len(_written_state(training))):
            return ()
        with auditing(training, self._passes.produce, self._precision):
            start = training.snapshot()
            sample = self._samples[0][0]
            self._forward(sample)
            once = _written_state(training)
            if chunks is not None:
                start.restore()
            self._forward(sample, _NOTHING if chunks is None else chunks.splitting(2, sample))
            names = [name for name, now in _written_state(training).items() if _differ(once.get(name, []), now)]
        return tuple(training.ranks.union(names))

    def _look(self) -> _Look:
        """The draws are real, since the loss function may keep one, such as a projection that it makes at first use."""
        sample, rows = self._samples[0]
        graph = ScalarGraph()
        flow = RowFlow(rows)
        with auditing(self._training, self._passes.produce, self._precision):  # It also learns what forward writes.
            bare = [term.value for term in self._forward(sample, graph, flow, with_draws=True) if not _is_stated(term)]
            forms = [read(value, rows) for value in bare for read in (form_of, graph.form_of)]
            is_stated = not bare
            del bare
        written = self._written_more_often(None)
        reasons = [form.problem for form in forms]
        reasons += [HIDDEN for form in forms if form.hidden is not None]
        reasons += [SEVERAL_COUNTS for form in forms if not form.has_one_count()]
        reasons += [NONLINEAR] * (graph.feeds_back and not is_stated)
        has_cross_entropy = any(form.cross_entropies for form in forms)
        reasons += self._unless_it_fails(lambda: self._hidden_reasons(flow, has_cross_entropy)) or []
        own = _Look(next(filter(None, reasons), None), is_stated, has_cross_entropy, written)
        looks = self._training.ranks.gather(own)
        return next((look for look in looks if look.reason), looks[0])

    def _hidden_reasons(self, larger: RowFlow, has_cross_entropy: bool) -> list[str]:
        """Return what the shapes in a second, smaller forward show. A cross-entropy counts what a mask leaves it."""
        batch, rows = in_two(self._samples[0])[1]
        flow = RowFlow(rows, larger)
        of_bare = (PAIRS, FED_BACK, BY_POSITION, *([] if has_cross_entropy else [MASKED]))
        with auditing(self._training, self._passes.produce, self._precision):
            return [
                reason
                for term in self._forward(batch, flow, with_draws=True)
                for reason in ((PAIRS,) if _is_stated(term) else of_bare)
                if reason in flow.marks_of(term.value)
            ]

    def trains_row_by_row(self, precision: torch.dtype | None) -> bool:
        """For a batch of which no two rows fit together. A loss that compares rows has no gradient on one, or fails."""
        rows = split(self._batch, self._count)
        ways = [Way([rows[index % len(rows)]]) for index in range(_ROWS_TRIED)]
        with auditing(self._training, self._passes.produce, precision) as auditor:
            found = [self._unless_it_fails(functools.partial(auditor.has_gradient, way)) for way in ways]
        return any(found)

    def _with_depth_on_a_sample(self, choice: Choice) -> Choice:
        sample = self._samples[0]
        smaller = in_two(sample)[1]
        if min(self._training.ranks.gather(smaller[1])) < 2:
            return self._with_depth(choice, sample, sure_lengths(sample[0]))
        try:
            return self._with_depth(choice, sample, {sample[1]})
        except CannotSplit:  # A sequence may be as long as one sample by chance, but not as both.
            if self._unless_it_fails(lambda: self._with_depth(choice, smaller, {smaller[1]})) is None:
                raise
        return self._with_depth(choice, sample, ())

    def _with_depth(self, choice: Choice, sample: Sample | None, refused: Collection[int]) -> Choice:
        """Find the outermost calls whose split is exact. A module may hand a value out by an attribute or a hook."""
        training = self._training
        fault = None
        for depth in DEPTHS:
            chunks = ModelChunks(training, depth, refused)
            try:
                outcome, has_own_noise = self._compare_chunks(chunks, sample)
            except Escaped:
                fault = _ESCAPED
                continue
            except SHAPE_ERRORS as error:  # Such as a module that returns its input, to be differentiated by.
                saves_nothing = not training.ranks.largest(chunks.attempts)
                if _is_final(error, training) or saves_nothing or (sample is None and depth == DEPTHS[-2]):
                    raise
                continue
            saves_memory = bool(training.ranks.largest(chunks.split_calls))
            if not outcome.faults and (saves_memory or fault is None or choice.repeated_writes):
                written = self._written_more_often(chunks) if sample is not None and choice.repeated_writes else ()
                return choice._replace(
                    depth=depth,
                    saves_memory=saves_memory,
                    repeated_writes=written,
                    has_own_noise=has_own_noise if outcome.is_noisy else choice.has_own_noise,
                )
            if not outcome.faults:
                break
            fault = outcome.faults[0]
        raise CannotSplit(fault)

    def _compare_chunks(self, chunks: ModelChunks, sample: Sample | None) -> tuple[Outcome, bool]:
        """Return whether these chunks change the gradient, and whether there is noise that cannot be replayed."""
        in_chunks = functools.partial(functools.partial, chunks.splitting)
        if sample is None:  # The whole batch may not fit, so two splits are compared.
            reference = Way(with_rows([self._batch]), in_chunks(self._count))
            other = Way(with_rows([self._batch]), in_chunks(self._count + 1))
        else:
            reference = Way([sample])
            other = Way([sample], in_chunks(2))
        with auditing(self._training, self._passes.produce, self._precision) as auditor:
            outcome = auditor.compare(reference, other, _SIDE_CHANNEL)
            return outcome, outcome.is_noisy and bool(auditor.replay(reference).faults)
