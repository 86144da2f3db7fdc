"""Weights the last stage's losses in one step.

Early stages are in backward before all counts are known. So all terms must share one count, each loss is divided by an
estimate of its total that all replicas share, and the verdict corrects the result.
"""

from collections.abc import Callable

from torch import Tensor

from surestep._torch.autograd import next_node_number
from surestep.distributed.stages import Topology
from surestep.engine.state import TrainingState
from surestep.loss.batches import Batch
from surestep.loss.counting import LossCounter
from surestep.loss.metrics import MetricAccumulator
from surestep.loss.reading import LossResult, LossTerm
from surestep.loss.weighting import BatchLoss, Weighting, mute_if_empty, seed_for
from surestep.loss.weights import Weight, as_tensor, ratio
from surestep.plugins.checks.runner import Checks
from surestep.steps.pipeline.planner import Plan


class StageLosses:
    """Counts, weights and adds up the last stage's losses over one step's micro-batches."""

    def __init__(
        self,
        training: TrainingState,
        checks: Checks,
        topology: Topology,
        plan: Plan,
        scale: Tensor | None,
        counter: LossCounter,
    ) -> None:
        self._training = training
        self._topology = topology
        self._plan = plan
        self._scale = scale
        self._counter = counter
        self._data_ranks = training.strategy.data_ranks
        self._checks = checks
        self._device = training.device()
        self._weighting = Weighting(self._device)
        self._metrics = MetricAccumulator(self._device, topology.replicas // self._data_ranks)
        self._has_averaged = False
        self._term_names: set[frozenset[str]] = set()
        counter.begin_step(len(plan.rows), None, thorough=checks.is_inspecting)

    def weighted(self, forward: Callable[[], LossResult], batch: Batch, index: int) -> Tensor:
        """Run and count a micro-batch, and return a float32 value with the gradient that it should add."""
        first_node = next_node_number()
        result = forward()
        weighting = self._weighting
        rows = self._plan.rows[index]
        counts = self._counter.counts(result.terms, batch, rows, self._device)
        if result.metrics:
            self._metrics.add(result.metrics, self._counter.metric_counts(result, counts, batch, rows, self._device))
        if self._checks.is_inspecting:
            self._checks.inspect_loss(result, self._counter.where)
        loss, count = self._as_one(result, list(counts.values()), rows)
        mute_if_empty(loss, count, first_node)
        # Micro-batches that counted nothing commit to no estimate, but replicas would have to agree on that.
        if index == 0 or not (self._topology.copies or isinstance(weighting.count, Tensor) or weighting.count):
            weighting.revise(self._estimate(loss, count, rows))
        weight = weighting.add(loss, count)
        return (loss.value * seed_for(loss, count, weight, self._scale)).float()

    def join_count_average(self) -> None:
        """Take part in the replicas' average of the first count, after failing before it."""
        if not self._has_averaged:
            self._over_replicas(0.0)

    def _over_replicas(self, count: Weight) -> Weight:
        """Average a count over the replicas, if there is a loss scale.

        That happens whatever the loss's form, since a replica that has failed does not know the form.
        """
        self._has_averaged = True
        for ranks in self._topology.copies if self._scale is not None else ():
            count = ranks.sum_(as_tensor(count, self._device) / ranks.size)
        return count

    def total(self) -> BatchLoss:
        # The verdict takes the mean over all ranks, of which only the last stage's have a loss.
        weighting = self._weighting
        stages = self._topology.pipeline.size
        count = ratio(weighting.count * stages, weighting.estimate)
        return BatchLoss(weighting.loss * stages, count, relative=True, metrics=self._metrics.rows)

    def _as_one(self, result: LossResult, counts: list[Weight], rows: int) -> tuple[LossTerm, Weight]:
        """Merge the terms into one loss with one count."""
        plan = self._plan
        terms = list(result.terms.values())
        if not terms:
            raise ValueError("In a pipeline, every micro-batch needs a term. Return one with a count of 0.")
        if all(term.is_total for term in terms):  # As a mean over counts that add up to 1.
            share = ratio(rows, plan.mean_rows * self._data_ranks)
            return LossTerm(sum((term.value for term in terms[1:]), terms[0].value), share, True, "Loss", True), share
        if result.is_named:
            self._warn_unless_exact(result)
        elif terms[0].count is None and self._counter.by_rows is False:  # A cross-entropy's count, in units of rows.
            targets = plan.mean_targets or plan.mean_last_inputs or plan.mean_rows
            return terms[0], counts[0] * ratio(plan.mean_rows, targets)
        if len(terms) == 1:
            return terms[0], counts[0]
        values = list(map(self._own_mean, terms, counts))
        return LossTerm(sum(values[1:], values[0]), None, False, "Loss"), float(rows)

    def _own_mean(self, term: LossTerm, count: Weight) -> Tensor:
        if term.is_sum:
            return term.value * ratio(1.0, count)
        return term.value.masked_fill(as_tensor(count, self._device) == 0, 0)

    def _warn_unless_exact(self, result: LossResult) -> None:
        self._term_names.add(frozenset(result.terms))
        by_rows = all(term.count is None and not term.is_total for term in result.terms.values())
        shares_a_count = len(self._term_names) == 1 and (len(result.terms) == 1 or by_rows)
        if not shares_a_count and (len(self._plan.rows) > 1 or self._data_ranks > 1):
            self._training.findings.add(
                "loss_form",
                f"The loss ({self._counter.where}) has terms with counts of their own, which a pipeline cannot know in "
                "time. It weights their sum by rows, so the result is not the whole batch's. Return one Loss, or use "
                "TrainStep.",
            )

    def _estimate(self, first: LossTerm, count: Weight, rows: int) -> Weight:
        """Estimate the whole batch's count from the first micro-batch."""
        plan = self._plan
        extrapolated = self._over_replicas(ratio(count * sum(plan.rows), rows))
        if first.is_total:
            return 1 / self._data_ranks
        if first.count is None:
            return plan.mean_rows
        guess = plan.mean_targets or plan.mean_rows
        if self._scale is None:
            return guess
        # The targets may be far fewer than what the loss counts, and then scaled gradients would overflow.
        return extrapolated.clamp(min=guess) if isinstance(extrapolated, Tensor) else max(extrapolated, guess)
