"""A loss that is built wrongly, or that has risen."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from surestep._torch import nodes
from surestep._torch.autograd import leaves_behind
from surestep.guard.checks.base import Check
from surestep.runtime.text import place_of
from surestep.runtime.wrappers import trained_parameters

_ELEMENTWISE = {"Pow", "Abs", "Mul", "ToCopy", "Sqrt", "Div", "Neg", "Mean", "Sum", "Add", "Sub", "Rsub", "_DDPSink"}
_DIFFERENCES = ("Sub", "Rsub", "Expand")
_NODES = 60

_BLOCK, _BLOCKS_UP = 8, 12
_JUMP, _CLIMB, _SHARE_OF_PROGRESS = 3, 5, 0.25


class Broadcast(Check):
    """Looks for N predictions that met N targets in an N × N table, and went straight into the loss from there."""

    name = "broadcast"

    def on_loss(self, loss: Tensor, where: str) -> None:
        found: list[tuple[Any, Sequence[int]]] = [(nodes.producer(loss), ())]
        tables = []
        for node, shape in found:  # It grows on the way.
            if node is None or len(found) > _NODES:
                continue
            kind, inputs = nodes.kind_of(node), [each for each in nodes.inputs_of(node) if each[0] is not None]
            if len(shape) == 2 and shape[0] == shape[1] > 1 and kind in _DIFFERENCES:
                if columns := [up for up, of in inputs if tuple(of) in ((shape[0],), (shape[0], 1), (1, shape[0]))]:
                    # Pairs of predictions, or an axis that was added for the purpose, are meant.
                    if len(inputs) > 1 or nodes.kind_of(columns[0]) in ("Unsqueeze", "Permute", "T"):
                        return
                    tables.append(shape[0])
            elif kind in _ELEMENTWISE or nodes.reduction_of(node) is not None:
                found += inputs
        if tables:
            self.tell(
                f"The loss ({where}) compares each of {tables[0]} predictions with every target, since shapes "
                f"({tables[0]}, 1) and ({tables[0]},) broadcast to a square. The model will learn the targets' mean. "
                "Give both one shape, as with prediction.squeeze(-1)."
            )


class RisenLoss(Check):
    """A jump, or a climb to far above the start, that lasts. An adversary's losses wander, so a step that leaves
    gradients on another network is not judged."""

    name = "risen_loss"

    def forget_history(self) -> None:
        self._losses: list[float] = []
        self._levels: collections.deque[float] = collections.deque(maxlen=5)
        self._first = self._before = self._limit = math.nan
        self._blocks_up = 0
        self._has_adversary: bool | None = None

    def on_loss(self, loss: Tensor, where: str) -> None:
        if self._has_adversary is None:
            own = {*map(id, trained_parameters(self.subject.optimizers))}
            others = [leaf for leaf in leaves_behind([loss]) if isinstance(leaf, nn.Parameter) and id(leaf) not in own]
            self._has_adversary = any(not hasattr(module, "reshard") for module in self.subject.modules) and bool(
                others
            )

    def on_rows(self, rows: Sequence[Mapping[str, float]]) -> None:
        if self._has_adversary:
            return
        losses = self._losses + [row["loss"] for row in rows if not row["skipped"] and row["loss_is_known"]]
        whole = len(losses) // _BLOCK * _BLOCK
        for start in range(0, whole, _BLOCK):
            self._take(sorted(losses[start : start + _BLOCK])[_BLOCK // 2])
        self._losses = losses[whole:]

    def _take(self, level: float) -> None:
        if self._blocks_up and level > self._limit:
            self._blocks_up += 1
            if self._blocks_up == _BLOCKS_UP:
                self.tell(
                    f"The loss rose from {self._before:.3g} to {level:.3g} and has stayed up for {_BLOCK * _BLOCKS_UP} "
                    f"steps (at {place_of()}). Unless the data changed, the weights are damaged: load an earlier "
                    "checkpoint, and lower the learning rate or set spike_threshold."
                )
        elif not self._levels:
            self._first = level
        else:
            first, before = self._first, max(list(self._levels)[:3])
            jump = max(before + (_JUMP - 1) * abs(before), before + _SHARE_OF_PROGRESS * abs(first - before))
            climb = first + (_CLIMB - 1) * abs(first) if first > 0 else math.inf
            self._before, self._limit = (before, jump) if jump < climb and before > 0 else (first, climb)
            self._blocks_up = int(level > self._limit)
        self._levels.append(level)
