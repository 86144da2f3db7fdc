"""Finds how many items each micro-batch's loss averages over, and warns where an inferred count may be wrong."""

from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from surestep.loss import labels
from surestep.loss.batches import FILLER, Batch
from surestep.loss.form import HIDDEN, NONLINEAR, SEVERAL_COUNTS, SUMMED, Form, form_of
from surestep.loss.reading import LossResult, LossTerm
from surestep.loss.weights import Weight, as_count
from surestep.runtime.findings import Findings
from surestep.runtime.flags import Flag, all_of, any_of, none_of

_REMEDY = (
    "Say what it is: return surestep.Loss(mean=value, count=n), Loss(sum=value, count=n) or Loss(sum=value), or a dict "
    "of them for several terms."
)


# Gives the form of a term's value, with so many rows, where that has no autograd graph.
FormOf = Callable[[Tensor, int], Form]


class SplitInDoubt(Exception):
    """Ends a pass that splits the loss. `reason` says why that is not exact, or is None if the loss has a new form."""

    def __init__(self, reason: str | None) -> None:
        self.reason = reason


class AuditedForms:
    """The forms of a loss for which an audit has shown that splitting is exact."""

    def __init__(self) -> None:
        self._outlines: set[Hashable] = set()
        self.begin(has_cross_entropy=False)

    def begin(self, has_cross_entropy: bool) -> None:
        """An audit has ended. The step after it shows the forms that it covered."""
        self.has_cross_entropy = has_cross_entropy  # The audit runs eagerly, so it sees one in compiled code too.
        self.is_learning = True

    def require(self, outline: Hashable) -> None:
        if outline not in self._outlines and not self.is_learning:
            raise SplitInDoubt(None)
        self._outlines.add(outline)


class LossCounter:
    """Finds the count by which each term of a micro-batch's loss is weighted.

    `where` is the loss function's place in the source, and `on_ranks` says whether other ranks have rows too.
    """

    def __init__(self, findings: Findings, where: str, *, on_ranks: bool) -> None:
        self._findings = findings
        self.where = where
        self._on_ranks = on_ranks
        self.begin_step(1, None)

    def begin_step(
        self,
        micro_batch_count: int,
        doubt: Callable[[], str | None] | None,
        *,
        thorough: bool = True,
        audited: AuditedForms | None = None,
    ) -> None:
        """Reset for a step. `doubt` says why the micro-batches' rows may be other ones than they seem.

        With `audited`, the caller has an exact way to fall back on, and gets `SplitInDoubt` in place of a warning.
        """
        self._alone = micro_batch_count == 1 and not self._on_ranks
        self._audited = None if self._alone else audited
        self.doubt = doubt
        self._thorough = thorough
        self._reason: str | None = None
        self.by_rows: bool | None = None
        # The first micro-batch's rows, and the sizes of its means.
        self.first_means: tuple[int, list[int]] | None = None

    def _warn(self, reason: str, flag: Flag = True) -> None:
        if flag is True and self._audited is not None:
            raise SplitInDoubt(reason)
        if flag is not False and self._findings.wants("loss_form"):
            message = f"The loss ({self.where}) {reason}, so the result may not be the whole batch's. {_REMEDY}"
            self._findings.add_if(flag, "loss_form", message)

    def counts(
        self,
        terms: Mapping[str, LossTerm],
        batch: Batch,
        rows: int,
        device: torch.device,
        forms: FormOf | None = None,
    ) -> dict[str, Weight]:
        """Return the count of each term."""
        if self._audited is not None:
            for name, term in terms.items():
                self._audited.require((name, term.source))
        return {name: self._count(term, batch, rows, device, forms) for name, term in terms.items()}

    def metric_counts(
        self, result: LossResult, counts: Mapping[str, Weight], batch: Batch, rows: int, device: torch.device
    ) -> dict[str, Weight]:
        """Return the count of each metric.

        A metric without a count goes by rows, unless it is the loss itself or the rows are in doubt.
        """
        found: dict[str, Weight] = {}
        self._resolve_doubt()
        for name, metric in result.metrics.items():
            is_loss = "" in counts and (self._reason is not None or metric.value.is_set_to(result.terms[""].value))
            if name in counts or rows is FILLER or metric.is_total or metric.count is not None:
                found[name] = counts[name] if name in counts else self._count(metric, batch, rows, device, None)
            else:
                found[name] = counts[""] if is_loss and not result.terms[""].is_total else float(rows)
        return found

    def _resolve_doubt(self) -> None:
        if self.doubt is not None:
            self._reason = self.doubt()
            self.doubt = None

    def _form(self, loss: Tensor, rows: int, forms: FormOf | None) -> Form:
        return form_of(loss, rows, thorough=self._thorough) if forms is None else forms(loss, rows)

    def _count(self, term: LossTerm, batch: Batch, rows: int, device: torch.device, forms: FormOf | None) -> Weight:
        """Return the count that the term states, or else an inferred one, or else the number of rows."""
        if rows is FILLER:
            return 0.0
        if term.is_total:
            return 1.0
        if term.source == "pair" and self._thorough and self._findings.wants("loss_form"):
            self._inspect_pair(term, self._form(term.value, rows, forms))
        if term.source and term.count is not None:
            return term.count
        if not rows:
            return 0.0
        if self._alone:
            return float(rows) if term.count is None else term.count
        count = term.count
        if not term.source:
            form = self._form(term.value, rows, forms)
            if self._audited is not None:
                self._audited.require(form.outline())
            if count is None or form.cross_entropies:
                inferred = self._inferred(form, batch, rows, device)
                count = count if inferred is None else inferred
            else:  # The labels gave a count, by which a sum over a mask is right.
                self._warn(NONLINEAR, form.problem == NONLINEAR)
            self._warn("is a cross-entropy in only some micro-batches", self.by_rows not in (None, count is None))
            self.by_rows = count is None
        elif term.source == "Loss" and self._thorough:
            for counted, targets in self._form(term.value, rows, forms).cross_entropies:
                self._warn(
                    "is called a mean over rows, but is a cross-entropy with weights or ignored labels",
                    as_count(counted, device) != targets,
                )
        if count is None and self._findings.wants("loss_form"):
            self._resolve_doubt()
            self._warn(f"is taken as a mean over rows, but {self._reason}", self._reason is not None)
        return float(rows) if count is None else count

    def _inferred(self, form: Form, batch: Batch, rows: int, device: torch.device) -> Weight | None:
        """Return the count of a cross-entropy, or None for a mean over the rows."""
        if form.problem is not None:
            self._warn(form.problem)
        counts = [as_count(count, device) for count, _ in form.cross_entropies]
        shares = [count / max(targets, 1) for count, (_, targets) in zip(counts, form.cross_entropies, strict=True)]
        by_entropy = bool(counts) and form.hidden is None and not form.means
        for share in shares[by_entropy:]:
            self._warn(SEVERAL_COUNTS, share != (shares[0] if by_entropy else 1.0))
        if len(sizes := form.sizes()) > by_entropy:
            self._compare_means(form.rows, sizes)
        if form.hidden is not None and self._audited is not None:
            self._warn(HIDDEN, self._audited.has_cross_entropy)
        if form.hidden is not None and self._findings.wants("loss_form"):
            self._warn("does not tell how many of the batch's labels of -100 it left out", labels.holds_ignored(batch))
            for kept in form.hidden if labels.holds_integers(batch) else ():
                self._warn(HIDDEN, (kept % rows != 0) & (kept > 1))  # A mean over all targets divides by whole rows.
        return counts[0] if by_entropy else None

    def _compare_means(self, rows: int, sizes: list[int]) -> None:
        """Warn if weighting by rows is not exact for means of these sizes.

        It is exact if a mean has as many elements per row in every micro-batch, or the same size in all.
        """
        if self.first_means is None:
            self.first_means = rows, sizes
        first_rows, first = self.first_means
        if len(first) == len(sizes) and any(
            a != b and a * rows != b * first_rows for a, b in zip(first, sizes, strict=True)
        ):
            self.warn_of_uneven_rows(True)

    def warn_of_uneven_rows(self, flag: Flag) -> None:
        self._warn("is a mean whose number of elements in a row varies, but is weighted by rows", flag)

    def warn_of_miscount(self, message: str, flag: Tensor) -> None:
        self._findings.add_if(flag, "loss_form", f"{message} Such a step is skipped.")

    def _inspect_pair(self, term: LossTerm, form: Form) -> None:
        """Warn if a returned pair does not look like (sum, count)."""
        count = term.count
        assert count is not None
        is_mean = all_of([bool(form.sizes()) or form.is_divided_by_a_count, none_of([form.is_rescaled()])])
        weighs_all_alike = type(term.given_count) is int and count == 1
        looks_wrong = any_of([all_of([is_mean, not weighs_all_alike]), count % 1 > 0])
        suspect = all_of([form.problem != SUMMED or form.is_divided_by_a_count, looks_wrong])
        self._findings.add_if(
            getattr(term.given_count, "requires_grad", False) or suspect,
            "loss_form",
            f"The loss ({self.where}) is a pair, which is read as (sum, count), and it does not look like one. For a "
            'metric, return {"loss": loss, "accuracy": accuracy}. For two terms, return {"a": surestep.Loss(mean=a), '
            '"b": surestep.Loss(mean=b)}. For a sum and its count, return surestep.Loss(sum=total, count=n).',
        )
