"""Weighs the losses of one step's `Guard.backward` calls, none of which knows of the later ones."""

from collections.abc import Mapping

from torch import Tensor

from surestep._torch.tensors import versions
from surestep.engine.state import TrainingState
from surestep.kernels.tensor_list import TensorList
from surestep.loss.metrics import MetricAccumulator, TermCounts
from surestep.loss.reading import LossResult, LossTerm
from surestep.loss.weighting import BatchLoss, Weighting, backward, backward_alone, mute_if_empty, rescale_
from surestep.loss.weights import Weight, as_tensor, is_one, ratio
from surestep.runtime.text import place_of

_ONE_CALL = "Pass all of it to one guard.backward, or let TrainStep run the micro-batches."


class Backwards:
    """Bare tensors and sums add up. A `Loss` that is a mean is weighted by its count, over the calls and the ranks."""

    def __init__(self, training: TrainingState, term_counts: TermCounts) -> None:
        self._training = training
        self._strategy = training.strategy
        self._term_counts = term_counts
        self._device = training.device()
        self._metrics = MetricAccumulator(self._device, training.ranks.size // training.strategy.data_ranks)
        self._mean: Weighting | None = None
        self._mean_name: str | None = None
        self._added_loss: Tensor | None = None
        self._has_several_means = self._lacks_rows = False
        self._count: Weight = 1.0
        self._calls = 0
        self._witness: tuple[Tensor, list[int]] | None = None  # A parameter with a gradient, and that one's version.

    def total(self) -> BatchLoss:
        loss = self._added_loss
        mean = self._mean
        rows = self._metrics.rows
        if mean is None:
            return BatchLoss(as_tensor(0.0 if loss is None else loss, self._device), self._count, metrics=rows)
        if self._training.ranks.size > 1:
            return BatchLoss(mean.loss, ratio(mean.count, mean.estimate), relative=True, metrics=rows)
        return BatchLoss(
            mean.loss if loss is None else mean.loss + loss, mean.count if loss is None else 1.0, metrics=rows
        )

    def add(self, result: LossResult, scale: Tensor | None, keep_graph: bool) -> None:
        if self._witness is not None:
            self._tell_if_cleared(*self._witness)
        self._add(result, scale, keep_graph)
        for param in self._training.parameters():
            if (grad := param.grad) is not None:
                self._witness = param, versions([grad])
                break

    def _tell_if_cleared(self, witness: Tensor, version: list[int]) -> None:
        """`zero_grad` reaches all gradients, so the rest are read only if this one has changed."""
        findings = self._training.findings
        if not findings.wants("cleared_gradient") or (witness.grad is not None and versions([witness.grad]) == version):
            return
        grads = [grad for param in self._training.parameters() if (grad := param.grad) is not None]
        findings.add_if(
            witness.grad is None or TensorList(grads).square_sums().sum() == 0,
            "cleared_gradient",
            f"The gradients were cleared between two calls of guard.backward ({place_of()}), so the step has lost the "
            "earlier ones. Remove your zero_grad(): guard.step() clears the gradients.",
        )

    def _add(self, result: LossResult, scale: Tensor | None, keep_graph: bool) -> None:
        self._calls += 1
        loss = result.terms.get("")
        if loss is not None and not (loss.source or result.metrics) and self._calls == 1:  # Usual, and needs no weight.
            self._added_loss = self._strategy.backward(lambda: backward_alone(loss, scale, keep_graph, self._device))
            return
        counts = self._counts(result.terms)
        means = {name: term for name, term in result.terms.items() if term.source and not term.is_total}
        self._lacks_rows |= any(term.count is None for term in means.values())
        if self._lacks_rows and (self._training.ranks.size > 1 or (means and self._mean is not None)):
            self._training.findings.add(
                "loss_form",
                f"The loss ({place_of()}) is a mean over rows, which a Guard cannot see, so all calls and ranks count "
                "the same. Write Loss(mean=value, count=len(x)).",
            )
        totals: Mapping[str, Weight] = {}
        if result.is_named and self._calls == 1:
            counted = MetricAccumulator(self._device)
            counted.add(means, counts)
            totals = self._term_counts.of(counted, self._device)
        weighted = []
        if len(totals) > 1 or (totals and len(means) < len(result.terms)):
            self._has_several_means = True
            self._count = sum(totals.values()) + len(result.terms) - len(means)
            weighted = [self._fixed(term, counts[name], totals[name]) for name, term in means.items()]
        elif means:
            if len(means) > 1:
                self._has_several_means = True
            weighted = [self._averaged(name, term, counts[name], totals.get(name)) for name, term in means.items()]
        for name, term in result.terms.items():
            if name not in means:
                weighted.append(self._fixed(term, 1.0, 1 / self._strategy.data_ranks if term.is_total else 1.0))
        if self._mean is not None and self._added_loss is not None and self._training.ranks.size > 1:
            raise ValueError(
                f"On several ranks, a step cannot mix a Loss that is a mean with other losses. {_ONE_CALL}"
            )
        self._metrics.add(result.metrics, self._counts(result.metrics, counts.get("", 1.0)))
        for term, count, _ in weighted:
            mute_if_empty(term, count, 0)
        if self._training.ranks.size == 1:
            weighted = [each for each in weighted if isinstance(each[1], Tensor) or each[1]]
        if weighted:
            self._strategy.backward(lambda: backward(weighted, scale, keep_graph))

    def _counts(self, terms: Mapping[str, LossTerm], default: Weight = 1.0) -> dict[str, Weight]:
        """A guard sees no rows, so a metric without a count takes the loss's."""
        return {
            name: 1.0 if term.is_total else default if term.count is None else term.count
            for name, term in terms.items()
        }

    def _fixed(self, term: LossTerm, count: Weight, total: Weight) -> tuple[LossTerm, Weight, Weight]:
        weighting = Weighting(self._device)
        weighting.revise(total)
        weight = weighting.add(term, count)
        self._added_loss = weighting.loss.clone() if self._added_loss is None else self._added_loss + weighting.loss
        return term, count, weight

    def _averaged(
        self, name: str, term: LossTerm, count: Weight, mean_count: Weight | None
    ) -> tuple[LossTerm, Weight, Weight]:
        training = self._training
        mean = self._mean
        if self._has_several_means or self._mean_name not in (None, name):
            raise ValueError(f"Terms with their own counts cannot be weighted over several backward calls. {_ONE_CALL}")
        if mean is not None and self._added_loss is not None:
            raise ValueError(
                "A Loss that is a mean came after a sum or a bare loss, and after another mean. Put the means first."
            )
        self._mean = mean or Weighting(self._device)
        self._mean_name = name
        if training.ranks.size == 1:
            if not is_one(factor := self._mean.revise(self._mean.count + count)):
                trained, others = training.all_parameters()
                rescale_(self._strategy.held_gradients(trained + others), factor, self._device)
        elif mean is None:  # The wrapper may reduce in any backward, so all ranks keep to one estimate.
            first = (
                self._strategy.sum_in_pass(as_tensor(count, self._device)[None])[0] / training.ranks.size
                if mean_count is None
                else mean_count
            )
            self._mean.revise(as_tensor(first, self._device).clamp(min=1))
        return term, count, self._mean.add(term, count)
