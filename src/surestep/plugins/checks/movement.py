"""Weights that have stopped moving, or that have moved far too much."""

import collections
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from surestep._torch.modules import all_modules, own_parameters
from surestep.distributed.checksums import has_plain_bits
from surestep.engine.record import StepRecord
from surestep.kernels import TensorList, reference
from surestep.plugins.checks.base import Check, sample
from surestep.plugins.checks.graph import LossGraph
from surestep.runtime.constants import constant
from surestep.runtime.flags import Flag
from surestep.runtime.text import listing, place_of
from surestep.runtime.wrappers import parameter_groups

_WITHOUT_ANY = 3
_ZERO_FOR = 16
_DEAD_LOOKS = 3
_FADED = 1e-4  # Of the largest gradient norm so far. A gradient that has shrunk so far has converged.

_STUCK_AFTER = 150
_SHORTEST_RUN = 20
_STUCK_SHARE = 0.1
_LEAST_MOVE = 1e-5  # Of the weight.
_SETTLED = 0.01  # Of the largest gradient norm or learning rate so far.

_BLOCK = 8
_BLOCKS_UP = 12
_JUMP = 3
_CLIMB = 20
_SHARE_OF_PROGRESS = 0.5
_DAMAGE = 4  # The factor by which the weights' norms must have changed.
_BLOWN_UP = 10
_LARGE_ROW = 3  # The norm of a matrix's usual row. Weights that start tiny may grow up to it.
_EARLY_BLOCKS = range(3, 25)


class NoGradient(Check):
    """Looks for gradients that are missing, or exactly zero although the loss is not."""

    name = "no_gradient"

    def forget_history(self) -> None:
        self._without_any = 0
        self._has_any = False
        self._loss: Tensor | None = None  # For a caller whose records have none.
        self._has_idle_term = False
        self._zeros = 0
        self._largest = 0.0
        self._latest = 0.0  # The latest norm that was not zero.
        self._looks: list[tuple[list[int], Tensor]] = []

    def on_loss(self, graph: LossGraph) -> None:
        self._loss = graph.loss.detach() if type(graph.loss) is Tensor and not graph.loss.dim() else None
        self._has_idle_term = graph.has_a_zero_factor()

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        training = self.training
        self._has_any = bool(live)
        trainable = [] if live else [param for param in training.parameters() if param.requires_grad]
        has_none = bool(trainable) and all(p.grad is None for p in own_parameters(all_modules(training.modules)))
        self._without_any = self._without_any + 1 if has_none else 0
        if self._without_any == _WITHOUT_ANY:
            self.report(
                f"No parameter has a gradient in the step at {place_of()}, so nothing trains: "
                f"{listing(training.names.of(trainable))}. Call backward on the loss as the model computed it, not on "
                "one that is rebuilt from .item(), .detach() or NumPy. Clear the gradients only after the step, and "
                "build the optimizer from the model that runs."
            )

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        if self.training.by_closure:
            return
        if rows[0].grad_norm and rows[-1].grad_norm:
            rows = rows[:1] + rows[-1:]  # type: ignore[operator]
        for row in rows:
            if 0 < row.grad_norm < math.inf:
                self._zeros = 0
                self._latest = row.grad_norm
                self._largest = max(self._largest, row.grad_norm)
            elif row.grad_norm == 0 and not row.skipped and row.loss != 0:
                self._zeros += 1
        if self._zeros >= _ZERO_FOR and self._has_any and self._latest >= _FADED * self._largest:
            self.report(
                f"All gradients have been exactly zero for {self._zeros} steps (at {place_of()}), although the loss is "
                "not. Look for a ReLU, clamp or rounding on the output, or a zero_grad() just before the step.",
                rows[-1].loss_is_known or (self._loss is not None and self._loss != 0),
            )

    def on_look(self, step: int, live: Sequence[Tensor]) -> None:
        """Past a layer that is dead, only the biases and the later layers have a gradient."""
        if len(live) < 2 or self.training.by_closure or self._has_idle_term:
            return
        sums = TensorList([param.grad for param in live]).square_sums(per_tensor=True)  # type: ignore[misc]
        ids = list(map(id, live))
        self._looks = [look for look in self._looks if look[0] == ids] + [(ids, sums)]
        if len(self._looks) < _DEAD_LOOKS:
            return
        is_zero = torch.stack([each for _, each in self._looks]).sum(2) == 0
        self._looks = []
        sizes = tuple(float(param.numel() * (param.dim() > 1)) for param in live)
        dead = (is_zero.all(0) * constant(sizes, sums.device, torch.float32)).sum()
        self.report(
            f"Over half of the weights have had a gradient of exactly zero for many steps (at {place_of()}), while "
            "others have not. A layer is dead: look for weights that start at zero, and for ReLUs that are always "
            "off, as after too high a learning rate.",
            (dead > sum(sizes) / 2) & ~is_zero.all(1).any(),
        )


class StuckWeights(Check):
    """Looks for weights that have gradients but do not move. Each stretch is as long as the run before it."""

    name = "stuck_weights"
    follows_from = ("zero_lr", "no_gradient", "many_skips")

    def forget_history(self) -> None:
        self._samples: list[tuple[Tensor, Tensor, Tensor]] | None = None
        self._start = 0
        self._rates = [0.0, 0.0]  # In the latest two steps that were read.
        self._rate = 0.0  # The highest in this stretch.
        self._peak_rate = 0.0
        self._norm = 0.0
        self._peak_norm = 0.0

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        self._rates = [*self._rates, *(row.lr for row in rows[-2:])][-2:]
        self._peak_rate = max(self._peak_rate, rows[0].lr)
        self._rate = max(self._rate, rows[-1].lr)
        self._norm = 0.0 if rows[-1].skipped else rows[-1].grad_norm
        self._peak_norm = max(self._peak_norm, 0.0 if rows[0].skipped else rows[0].grad_norm)

    def on_look(self, step: int, live: Sequence[Tensor]) -> None:
        if self._samples is not None:
            if step < self._start + max(_STUCK_AFTER, self._start) or self._rates[1] > self._rates[0]:
                return  # A warm-up must be over.
            self._judge(step)
        self._start = step
        self._rate = 0.0
        self._samples = [(p, sample(p).clone(), sample(p.grad) != 0) for p in self._movable()]  # type: ignore[arg-type]

    def on_end(self, steps: int) -> None:
        if steps >= max(_SHORTEST_RUN, 2 * self._start) and self._rates[1] <= self._rates[0]:
            self._judge(steps)

    def _movable(self) -> list[Tensor]:
        """An optimizer other than torch's may add small updates up beside a 16-bit weight."""
        optimizers = [] if self.training.by_closure else self.training.optimizers
        groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
        running = [each for each in groups if isinstance(rate := each[1].get("lr"), Tensor) or rate != 0]
        return [
            param
            for optimizer, group in running or groups  # A warm-up starts all at zero.
            for param in group["params"]
            if param.grad is not None and has_plain_bits(param.grad) and has_plain_bits(param)
            if param.itemsize > 2 or type(optimizer).__module__.startswith("torch.optim")
        ]

    def _judge(self, step: int) -> None:
        samples = [each for each in self._samples or () if 0 < each[1].numel() == sample(each[0]).numel()]
        trained = set(map(id, self.training.parameters()))
        samples = [each for each in samples if id(each[0]) in trained]
        rate = self._rate
        if not (samples and self._norm > _SETTLED * self._peak_norm and rate > _SETTLED * self._peak_rate):
            return
        device = samples[0][1].device
        pushed = torch.zeros((), device=device)
        moved = pushed
        usual = torch.stack([old.abs().mean().to(device).float() for _, old, _ in samples]).median()
        for param, old, has_gradient in samples:
            size = torch.where(old == 0, usual.to(old), old.abs())
            is_still = (sample(param).to(old) - old).abs() <= _LEAST_MOVE * size
            weight = param.numel() / old.numel()
            pushed = pushed + has_gradient.sum().to(device) * weight
            moved = moved + (has_gradient & ~is_still).sum().to(device) * weight
        dtype = samples[0][1].dtype
        remedy = (
            f"Updates at lr={rate:g} are lost in rounding to {str(dtype).removeprefix('torch.')}. Keep float32 weights "
            "and use autocast, or use surestep.AdamW, which adds small updates up."
            if dtype.itemsize == 2
            else f"Raise lr={rate:g} or the clipping limit, and look for code that overwrites the weights."
        )
        self.report(
            f"Nine in ten of the weights have a gradient, but have not moved in {step - self._start} steps: "
            f"{listing(self.training.names.of([param for param, *_ in samples]))}. {remedy}",
            moved < _STUCK_SHARE * pushed,
        )


class RisenLoss(Check):
    """Looks for a loss that has risen and stays up, while the weights' norms have changed severalfold.

    A loss alone shows nothing: its targets, its data or the weights of its terms may be changing.
    """

    name = "risen_loss"
    follows_from = ("negative_lr", "lr_spike")

    def forget_history(self) -> None:
        self._losses: list[float] = []
        self._levels: collections.deque[float] = collections.deque(maxlen=5)
        self._start = math.nan
        self._first = math.nan
        self._before = math.nan
        self._limit = math.nan
        self._blocks = 0
        self._blocks_up = 0
        self._has_no_scale = False
        self._matrices: list[Tensor] = []
        self._looks: collections.deque[tuple[int, Tensor]] = collections.deque(maxlen=16)  # Blocks, and square sums.

    def on_look(self, step: int, live: Sequence[Tensor]) -> None:
        if not self._matrices:
            groups = parameter_groups(self.training.optimizers)
            ascending = {id(param) for group in groups if group.get("maximize") for param in group["params"]}
            # A column is rather a weight for each row of the data than a layer.
            self._matrices = [p for p in live if p.dim() > 1 and p.numel() > len(p) and id(p) not in ascending]
        if self._matrices:
            self._looks.append((self._blocks, TensorList(self._matrices).square_sums(per_tensor=True)))

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        if self._has_no_scale:
            return
        losses = self._losses + [row.loss for row in rows if not row.skipped and row.loss < math.inf]
        self._has_no_scale = min(losses, default=0) < 0
        if losses and not self._blocks:
            self._start = losses[0]
        whole = len(losses) // _BLOCK * _BLOCK
        for start in range(0, 0 if self._has_no_scale else whole, _BLOCK):
            self._take(sorted(losses[start : start + _BLOCK])[_BLOCK // 2])
        self._losses = losses[whole:]

    def on_end(self, steps: int) -> None:
        if 1 < self._blocks_up < _BLOCKS_UP:
            self._judge_rise(self._levels[-1])

    def _have_changed(self, since: int, factor: float) -> Flag:
        """Whether most weight matrices have grown or shrunk by this factor since that block."""
        if not self._looks:
            return False
        then = next((sums for block, sums in reversed(self._looks) if block <= since), self._looks[0][1])
        now = TensorList(self._matrices).square_sums(per_tensor=True)
        before = reference.norms(then).to(now)
        norms = reference.norms(now)
        large = constant(tuple(_LARGE_ROW * len(each) ** 0.5 for each in self._matrices), norms.device, norms.dtype)
        has_changed = (norms > torch.maximum(factor * before, large)) | (factor * norms < before)
        return 2 * (has_changed & (before > 0)).sum() > len(norms)

    def _judge_rise(self, level: float) -> None:
        self.report(
            f"The loss rose from {self._before:.3g} to {level:.3g} and has stayed up for {_BLOCK * self._blocks_up} "
            f"steps (at {place_of()}), and the weights' norms have changed severalfold. They are damaged: load an "
            "earlier checkpoint, and lower the learning rate or set spike_threshold.",
            self._have_changed(self._blocks - self._blocks_up - 2, _DAMAGE),
        )

    def _take(self, level: float) -> None:
        """Judge the median loss of the next block of steps."""
        self._blocks += 1
        if self._blocks in _EARLY_BLOCKS and min(level, self._levels[-1]) > 0.9 * self._start:
            self.report(
                f"The weights' norms have changed over {_BLOWN_UP}-fold in the first steps (at {place_of()}), while "
                f"the loss has only gone from {self._start:.3g} to {level:.3g}. Lower the learning rate.",
                self._have_changed(0, _BLOWN_UP),
            )
        if self._blocks_up and level > self._limit:
            self._blocks_up += 1
            if self._blocks_up == _BLOCKS_UP:
                self._judge_rise(level)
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
