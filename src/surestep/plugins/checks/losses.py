"""A loss that is built wrongly, or that has risen."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from surestep._torch import nodes
from surestep._torch.autograd import leaves_behind
from surestep._torch.fsdp import is_fsdp
from surestep._torch.modules import all_modules
from surestep.engine.record import StepRecord
from surestep.plugins.checks.base import Check
from surestep.runtime.text import place_of
from surestep.runtime.wrappers import trained_parameters

_OF_A_PLAIN_ERROR = ("Pow", "Abs", "Sub", "ToCopy")
_NEW_AXES = ("Unsqueeze", "Permute", "T")
_DIFFERENCES = ("Sub", "Rsub", "Expand")
_NODES = 60

_BLOCK = 8
_BLOCKS_UP = 12
_JUMP = 3
_CLIMB = 20
_SHARE_OF_PROGRESS = 0.5


class Broadcast(Check):
    """Looks for N predictions that met N targets in an N × N table, and went straight into the loss from there."""

    name = "broadcast"

    def on_loss(self, loss: Tensor, where: str) -> None:
        # Each node comes with its result's shape, and whether only a plain error's operations lead to it.
        found: list[tuple[Any, Sequence[int], bool]] = [(nodes.producer(loss), (), True)]
        tables = []
        for node, shape, is_plain in itertools.islice(found, _NODES):
            if node is None or nodes.takes_data(node):
                continue
            kind = nodes.kind_of(node)
            inputs = [each for each in nodes.inputs_of(node) if each[0] is not None]
            columns = [up for up, of in inputs if shape and tuple(of) in ((shape[0],), (shape[0], 1), (1, shape[0]))]
            if columns and kind in _DIFFERENCES:
                if len(inputs) > 1:  # Pairs of predictions are meant.
                    return
                if not hasattr(columns[0], "variable") and (is_plain or nodes.kind_of(columns[0]) not in _NEW_AXES):
                    tables.append(shape[0])
            # A table that is multiplied by data holds weighted pairs, which are meant too.
            elif not (shape and kind == "Mul" and len(inputs) == 1 and nodes.constant_of(node) is None):
                is_plain = is_plain and (not shape or kind in _OF_A_PLAIN_ERROR)
                found += [(up, of, is_plain) for up, of in inputs if not of or (len(of) == 2 and of[0] == of[1] > 1)]
        if tables:
            self.report(
                f"The loss ({where}) compares each of {tables[0]} predictions with every target, since shapes "
                f"({tables[0]}, 1) and ({tables[0]},) broadcast to a square. The model will learn the targets' mean. "
                "Give both one shape, as with prediction.squeeze(-1)."
            )


class RisenLoss(Check):
    """Looks for a loss that has jumped, or climbed far above its start, and stays there.

    Losses that pass through an adversary wander, and those that turn negative have no scale, so neither is judged.
    """

    name = "risen_loss"
    follows_from = ("negative_lr", "lr_spike")

    def forget_history(self) -> None:
        self._losses: list[float] = []
        self._levels: collections.deque[float] = collections.deque(maxlen=5)
        self._first = math.nan
        self._before = math.nan
        self._limit = math.nan
        self._blocks_up = 0
        self._is_unjudged: bool | None = None

    def on_loss(self, loss: Tensor, where: str) -> None:
        if self._is_unjudged is None:  # The graph's nearest weights are the last layer's.
            nearest = next((leaf for leaf in leaves_behind([loss]) if isinstance(leaf, nn.Parameter)), None)
            is_own = nearest is None or any(nearest is param for param in trained_parameters(self.training.optimizers))
            self._is_unjudged = not (is_own or any(map(is_fsdp, all_modules(self.training.modules))))

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        if self._is_unjudged:
            return
        losses = self._losses + [row.loss for row in rows if not row.skipped and row.loss_is_known]
        self._is_unjudged = min(losses, default=0) < 0 or self._is_unjudged
        whole = len(losses) // _BLOCK * _BLOCK
        for start in range(0, 0 if self._is_unjudged else whole, _BLOCK):
            self._take(sorted(losses[start : start + _BLOCK])[_BLOCK // 2])
        self._losses = losses[whole:]

    def _take(self, level: float) -> None:
        """Judge the median loss of the next block of steps."""
        if self._blocks_up and level > self._limit:
            self._blocks_up += 1
            if self._blocks_up == _BLOCKS_UP:
                self.report(
                    f"The loss rose from {self._before:.3g} to {level:.3g} and has stayed up for {_BLOCK * _BLOCKS_UP} "
                    f"steps (at {place_of()}). Unless the data changed, the weights are damaged: load an earlier "
                    "checkpoint, and lower the learning rate or set spike_threshold."
                )
        elif not self._levels:
            self._first = level
        else:
            first = self._first
            before = max(list(self._levels)[:3])
            jump = max(_JUMP * before, before + _SHARE_OF_PROGRESS * (first - before))
            climb = _CLIMB * first or math.inf
            self._before, self._limit = (before, jump) if jump < climb and before > 0 else (first, climb)
            self._blocks_up = int(level > self._limit)
        self._levels.append(level)
