"""Follows one optimizer's gradients between its steps: what adds to them, clears them and clips them."""

import collections
from typing import NamedTuple

from torch import Tensor

from surestep._torch.tensors import versions
from surestep.engine.state import TrainingState
from surestep.kernels import TensorList
from surestep.runtime.flags import Flag, all_of
from surestep.runtime.text import place_of

_MOST_BACKWARDS = 1024  # Of one step. With more, its loss is not known.
_IN_A_ROW = 2  # Once may be a step that the script has given up.


class Backward(NamedTuple):
    """One call of `backward`. `loss` is None if it was not given one number."""

    loss: Tensor | float | None
    place: str
    steps: int  # Of all optimizers, before it.
    may_be_for_inputs: bool


class Clip(NamedTuple):
    max_norm: float
    norm: Tensor | float | None  # Before clipping, if it is that of all the optimizer's gradients.
    place: str


class _Marks(NamedTuple):
    """They change whenever a gradient is set, dropped or written to, except through `.data`."""

    ids: list[int]
    versions: list[int]


class GradientHistory:
    """`backwards` are the calls whose gradients are in `.grad` and have not been used yet."""

    def __init__(self, training: TrainingState) -> None:
        self._training = training
        self.backwards: list[Backward] = []
        self.clip: Clip | None = None
        self._known = self._before = _Marks([], [])
        self._weights: list[int] = []
        self._holds_used: Flag = False  # Gradients that a step has used already.
        self._has_had_backward = False
        self._lost_at: str | None = None
        self._idle_clip: str | None = None
        self._foreign: str | None = None
        self._streaks: dict[str, collections.deque[Flag]] = {}

    def _grads(self) -> list[Tensor]:
        return [grad for param in self._training.parameters() if (grad := param.grad) is not None]

    def _marks(self) -> _Marks:
        grads = self._grads()
        return _Marks(list(map(id, grads)), versions(grads))

    def before_backward(self, backward: Backward, *, reads_values: bool) -> None:
        self._before = self._marks()
        is_clipped = self.clip is not None and self._before.ids == self._known.ids
        if not self._before.ids or (self._before != self._known and not is_clipped):
            is_partly_kept = reads_values and not self.backwards and self._still_holds_used(self._untouched_grads())
            self._note_clearing(backward)
            self._holds_used = is_partly_kept
        elif self._holds_used is not False and (reads_values or not self.backwards):
            self._holds_used = reads_values and self._still_holds_used(self._grads())

    def _untouched_grads(self) -> list[Tensor]:
        """A module's `zero_grad` misses what the optimizer holds beside that module."""
        known = set(zip(*self._known, strict=True))
        marks = zip(*self._before, strict=True)
        return [grad for grad, mark in zip(self._grads(), marks, strict=True) if mark in known]

    def _still_holds_used(self, grads: list[Tensor]) -> Flag:
        if self._holds_used is False or not grads:
            return False
        return all_of([self._holds_used, TensorList(grads).square_sums().sum() != 0])

    def _note_clearing(self, backward: Backward) -> None:
        if self.backwards:
            last = self.backwards[-1]
            is_alike = (last.place, last.steps) == (backward.place, backward.steps) and not last.may_be_for_inputs
            is_lost = is_alike and self._weights == versions(self._training.parameters()[:1])
            self._lost_at = last.place if is_lost else None
        self.backwards = []
        self._holds_used = False
        self._foreign = None
        self.clip = None

    def after_backward(self, backward: Backward) -> bool:
        """Return whether it has reached these gradients."""
        self._known = self._marks()
        if self._known == self._before:
            return False
        if len(self.backwards) == _MOST_BACKWARDS:  # An optimizer that has done its work may never step again.
            self.backwards = [self.backwards[-1]._replace(loss=None)]
        self.backwards.append(backward)
        self._weights = versions(self._training.parameters()[:1])
        return True

    def note_use_by_adversary(self, backward: Backward) -> None:
        """Another optimizer has stepped on a loss that only passed through these weights."""
        if self.backwards and self.backwards[-1] is backward:
            self._foreign = backward.place

    def note_clip(self, clip: Clip) -> None:
        if self.backwards and self._known.ids:
            self.clip = clip
        else:
            self._idle_clip = clip.place
        if (self._holds_used is not False or self._lost_at) and self._marks().ids == self._known.ids:
            self._known = self._marks()

    def _tell_if_usual(self, name: str, flag: Flag, message: str) -> None:
        streak = self._streaks.setdefault(name, collections.deque([False], maxlen=_IN_A_ROW))
        streak.append(flag)
        if flag is not False:
            self._training.findings.add_if(all_of(streak), name, message)

    def judge(self, *, is_scaled: bool) -> None:
        """The optimizer is about to use the gradients. `is_scaled` says that a GradScaler has yet to unscale them."""
        marks = self._marks()
        last = self.backwards[-1].place if self.backwards else None
        self._tell_if_usual(
            "stale_gradient",
            last is not None and marks.ids == self._known.ids and self._holds_used,
            f"The backward pass at {last} adds to the gradients of earlier steps, so each update uses their sum. Call "
            "optimizer.zero_grad() before it, in every step.",
        )
        self._tell_if_usual(
            "cleared_gradient",
            last is not None and self._lost_at == last and marks == self._known,  # Or the script has combined them.
            f"The gradients are cleared between two backward passes of one step ({last}), so the step uses only the "
            "last. To accumulate them, call zero_grad() only after optimizer.step(). Otherwise step after each.",
        )
        self._tell_if_usual(
            "foreign_gradient",
            self._foreign not in (None, last),
            f"The backward pass at {self._foreign} is another optimizer's, but this optimizer's step adds its "
            f"gradients to those from {last}. Call this one's zero_grad() just before its own backward pass.",
        )
        clip = self._idle_clip if self.clip is None else self.clip.place if is_scaled else None
        self._tell_if_usual(
            "misplaced_clip",
            last is not None and clip is not None,
            f"The clipping at {clip} has no effect on the step. Put it between backward() and optimizer.step()."
            if self.clip is None
            else f"The clipping at {clip} sees gradients that are multiplied by the loss scale, so it makes them far "
            "too small. Call scaler.unscale_(optimizer) before it.",
        )
        if last is None and self._has_had_backward and marks.ids and marks == self._known:
            self._tell_if_usual(
                "optimizer_twice",
                TensorList(self._grads()).square_sums().sum() != 0,
                f"The step at {place_of()} uses the same gradients as the one before it. Step once for each backward.",
            )

    def note_use(self, *, is_inspected: bool) -> None:
        """Unless the next step is inspected, its gradients are taken to have been cleared."""
        self._has_had_backward = bool(self.backwards)
        self._known = self._marks() if is_inspected else _Marks([], [])
        self._holds_used = self._has_had_backward or self._holds_used is not False
        self.backwards = []
        self.clip = self._lost_at = self._idle_clip = self._foreign = None
