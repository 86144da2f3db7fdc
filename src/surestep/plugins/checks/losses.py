"""A loss that is built wrongly."""

from surestep.plugins.checks.base import Check
from surestep.plugins.checks.graph import LossGraph
from surestep.plugins.checks.trace import ADDEND, DERIVATIVE, DETACHED, Cut, Trace
from surestep.runtime.outer_products import accidental_table, message_for


class Broadcast(Check):
    """Looks for two vectors with an entry per row that met in an N × N table, which the loss then only averages."""

    name = "broadcast"

    def on_loss(self, graph: LossGraph) -> None:
        if table := accidental_table(graph.loss, is_traced=graph.trace is not None):
            self.report(message_for(table, graph.where))


class DetachedTerm(Check):
    """Looks for a part of the loss that was computed from the trained weights, and has no gradient.

    A detached value that shapes the gradient, such as a target or a weight, is meant. One that is only added is not.
    """

    name = "detached_term"

    def on_loss(self, graph: LossGraph) -> None:
        trace = graph.trace
        if trace is None or not (direct := trace.origin_of(graph.loss).direct):
            return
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
                cuts.append(self._first_of_trained(trace, own, DETACHED))
        if cut := next(filter(None, cuts), None):
            self.report(
                f"A term of the loss ({graph.where}) has no gradient, so it changes the loss's value and trains "
                f"nothing. The gradient is cut at {cut.place}. Compute the term outside no_grad(), and without "
                ".detach() or .item()."
            )

    def _first_of_trained(self, trace: Trace, bits: int, kind: int) -> Cut | None:
        trained = trace.ancestry.bits_of(self.training.parameters())
        return next((cut for cut in trace.cuts_in(bits) if cut.kind == kind and cut.leaves & trained), None)
