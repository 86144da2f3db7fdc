"""A loss that is built wrongly."""

from surestep.plugins.checks.base import Check
from surestep.plugins.checks.graph import LossGraph
from surestep.plugins.checks.trace import ADDEND, DERIVATIVE, DETACHED, NUMBER, ROUNDED, Cut, Trace
from surestep.runtime.outer_products import accidental_table, message_for

_STEPS = 3


class Broadcast(Check):
    """Looks for two vectors with an entry per row that met in an N × N table, which the loss then only averages."""

    name = "broadcast"

    def forget_history(self) -> None:
        self._traced: set[str] = set()

    def on_loss(self, graph: LossGraph) -> None:
        if graph.trace is not None:
            self._traced.add(graph.where)
        elif graph.where in self._traced or self._may_be_traced_next():  # The graph alone shows less.
            return
        if table := accidental_table(graph.loss, is_traced=graph.trace is not None):
            self.report(message_for(table, graph.where))

    def _may_be_traced_next(self) -> bool:
        """A watched script that calls no module is traced from its second step on."""
        return self.training.is_watched and not (self.training.steps or self.training.by_closure)


class DetachedTerm(Check):
    """Looks for a part of the loss that was computed from the trained weights, and has no gradient.

    A detached value that shapes the gradient, such as a target or a weight, is meant. One that is only added is not.
    """

    name = "detached_term"

    def forget_history(self) -> None:
        self._numbers: dict[float, int] = {}  # Each with the step in which it was first added.

    def on_loss(self, graph: LossGraph) -> None:
        trace = graph.trace
        if trace is None or not trace.cuts:
            return
        direct = trace.origin_of(graph.loss).direct
        if cut := self._first_of_trained(trace, direct, DERIVATIVE):
            self.report(
                f"The loss uses a derivative that has no gradient ({cut.place}), so the weights cannot learn to change "
                "it. Pass create_graph=True to torch.autograd.grad."
            )
        cuts = [] if graph.loss.requires_grad else [self._first_of_trained(trace, direct, DETACHED)]
        lending = trace.ancestry.marks_on(graph.only_added)
        for node in graph.only_added:
            # A value that is taken off and added again only lends its gradient to another.
            if (own := node.metadata.get(ADDEND)) and not own & lending:
                cuts.append(self._first_of_trained(trace, own, DETACHED, ROUNDED))
            elif (number := node.metadata.get(NUMBER)) and self._varies(number[0]):
                cuts.append(self._first_of_trained(trace, number[1] & ~lending, DETACHED))
        if cut := next(filter(None, cuts), None):
            self.report(
                f"A term of the loss ({graph.where}) has no gradient, so it changes the loss's value and trains "
                f"nothing. The gradient is cut at {cut.place}. Compute the term outside no_grad(), and without "
                ".detach(), .item(), argmax or a threshold."
            )

    def _varies(self, number: float) -> bool:
        """Python's arithmetic on an `item()` cannot be followed. Its result is new in each step, unlike a constant."""
        if number in self._numbers:
            return False
        self._numbers[number] = self.training.steps
        return len(set(self._numbers.values())) >= _STEPS

    def _first_of_trained(self, trace: Trace, bits: int, *kinds: int) -> Cut | None:
        trained = trace.ancestry.bits_of(self.training.parameters())
        return next((cut for cut in trace.cuts_in(bits) if cut.kind in kinds and cut.leaves & trained), None)
