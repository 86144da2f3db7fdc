"""One read of the gradients, and one small sum over ranks, give all that the verdict needs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep._torch.tensors import norm_of_each
from surestep.distributed.dtensors import placed_like, shard_count
from surestep.distributed.named_sums import NamedSums
from surestep.distributed.strategies.base import Strategy
from surestep.engine.state import TrainingState
from surestep.engine.suspects import Suspects
from surestep.kernels import layout, reference
from surestep.loss import metrics as metric_sums
from surestep.loss.weighting import BatchLoss
from surestep.loss.weights import Weight, as_tensor
from surestep.runtime.constants import constant
from surestep.runtime.readout import reads_are_free
from surestep.snapshot.snapshot import Snapshot

# The root of a sum of such powers exceeds their maximum by a quarter at most, on 1,024 ranks.
_LIKE_A_MAXIMUM = 32


def _fullness(grads: Sequence[Tensor], like: Tensor) -> Tensor:
    """Return the largest share of its dtype's range that a gradient takes. The norm can't tell if unscaling fits."""
    values = ((grad.dtype, layout.real_view(layout.summed_values(grad, like.dtype))) for grad in grads)
    filled = [(torch.finfo(dtype).max, value) for dtype, value in values if value.numel()]
    if not filled:
        return torch.zeros_like(like)
    limits, tensors = zip(*filled, strict=True)
    peaks = [reference.moved(peak, like.device, like.dtype) for peak in norm_of_each(tensors, math.inf)]
    return (torch.stack(peaks) / constant(limits, like.device, like.dtype)).amax()


def _may_grow(training: TrainingState, batch: BatchLoss) -> bool:
    """Whether the divisor could be below 1, so that unscaling could make a finite gradient overflow."""
    if training.scale is not None and training.scale.minimum < 1:
        return True
    return batch.relative and training.max_norm == math.inf


def _vector(values: Sequence[Weight], like: Tensor) -> Tensor:
    if reads_are_free(like.device):
        return torch.tensor(list(map(float, values)), dtype=like.dtype, device=like.device)
    return torch.stack([as_tensor(value, like.device).to(like.dtype) for value in values])


def _unless_zero(value: Weight, device: torch.device) -> Tensor | None:
    return as_tensor(value, device) if isinstance(value, Tensor) or value else None


class Statistics:
    """The loss, the count and the gradients' square sums, the same on every rank.

    `divisor` is what the stored gradients must be divided by. `start` is the snapshot from before the forward, and
    `contributions` are further numbers to add up over the ranks. A replay needs none of the keywords.
    """

    def __init__(
        self,
        training: TrainingState,
        batch: BatchLoss,
        params: Sequence[Tensor],
        scale: Tensor | None,
        start: Snapshot,
        *,
        metric_names: NamedSums | None = None,
        lr: Weight | None = None,
        lost_weights: Tensor | None = None,
        contributions: dict[str, Weight] | None = None,
    ) -> None:
        self.contributions = contributions or {}
        self.failures: Weight = 0.0  # How many ranks have raised an error.
        self.lr = lr
        self.loss_is_known = batch.is_known
        self.loss = batch.loss
        self.count = batch.count
        self.divisor = scale
        self._params = params
        self._metric_rows = batch.metrics
        self._metric_names = metric_names or NamedSums(training.ranks, metric_sums.WIDTH)
        self.has_new_names: Tensor | None = None
        grads = [grad for param in params if (grad := param.grad) is not None]
        self.live = params if len(grads) == len(params) else [param for param in params if param.grad is not None]
        if training.ranks.size > 1:
            for index, param in enumerate(self.live):
                grads[index] = param.grad = placed_like(grads[index], param)
        device = self.loss.device
        wide = self.loss.dtype
        self.grads = kernels.TensorList(grads or [self.loss.new_zeros(0)])
        self.sums = self._rows = reference.moved(self.grads.square_sums(per_tensor=True), device, wide)
        slots, spoiled = start.forward.spoiled()
        self.suspects = Suspects(self.live, self._rows, slots, spoiled)
        self.bad_buffers = None if spoiled is None else reference.moved(spoiled.any(), device, wide)
        self.lost_weights = None if lost_weights is None else reference.moved(lost_weights, device, wide)
        self._fullness = _fullness(grads, self.loss) if _may_grow(training, batch) else None
        self._all_rows: Tensor | None = None
        self._excess: Tensor | None = None
        if training.ranks.size > 1:
            self._agree(training.strategy, bool(training.local_norm), batch.relative)
        if batch.relative:
            count = self.count
            correction = as_tensor(
                count.masked_fill(count == 0, 1) if isinstance(count, Tensor) else count or 1.0, device
            )
            self.loss = self.loss / correction
            self.divisor = correction if scale is None else correction * scale
            if self._excess is not None:
                self._excess = self._excess ** (1 / _LIKE_A_MAXIMUM) > correction
        self.host_loss = self.loss.item() if reads_are_free(device) else None

    def _padded(self, rows: Tensor) -> Tensor:
        """Add rows of zeros for the parameters without a gradient."""
        if len(self.live) == len(self._params):
            return rows[: len(self._params)]  # Without any gradient, there is one row of a stand-in.
        position = {id(param): index for index, param in enumerate(self.live)}
        order = tuple(position.get(id(param), len(rows)) for param in self._params)
        return torch.nn.functional.pad(rows, (0, 0, 0, 1))[constant(order, rows.device, torch.int64)]

    def _agree(self, strategy: Strategy, per_parameter: bool, relative: bool) -> None:
        rank_layout = strategy.layout
        device = self.loss.device
        wide = self.loss.dtype
        size = rank_layout.ranks.size
        # Every rank adds all that it holds, divided by the number of ranks that hold the same elements.
        shares = tuple(shard_count(param) * rank_layout.stages / size for param in self.live) or (0.0,)
        rows = untied = self._rows if set(shares) == {1} else self._rows * constant(shares, device, wide)[:, None]
        if rank_layout.ties and self.live:
            untied = (
                rows / constant(tuple(rank_layout.ties.get(id(param), 1) for param in self.live), device, wide)[:, None]
            )
        is_first = rank_layout.ranks.rank == 0
        fullness = self._fullness
        self._fullness = None
        if fullness is not None and self.divisor is not None:
            fullness = fullness / self.divisor
        # A rank that has failed does not know the form of the loss, so the slots must not depend on that.
        scalars = {
            "loss": self.loss / size if not reads_are_free(device) else self.loss.item() / size,
            "count": self.count / size,
            "bad_buffers": 0.0 if self.bad_buffers is None else self.bad_buffers,
            "lost_weights": 0.0 if self.lost_weights is None else self.lost_weights,
            "has_new_names": float(self._metric_names.has_new(self._metric_rows)),
            "lr": self.lr if self.lr is not None and is_first else 0.0,  # All report the first stage's.
            "excess": 0.0
            if fullness is None
            else fullness**_LIKE_A_MAXIMUM * max(shares)
            if relative
            else fullness > 1,
            "failures": float(strategy.failures.held is not None),
            **self.contributions,
        }
        pieces = [untied.sum(0), _vector(list(scalars.values()), self.loss)]
        if self._metric_names.names:
            pieces.append(self._metric_names.pack(self._metric_rows, self.loss))
        if per_parameter := per_parameter and size > rank_layout.stages:
            width = rank_layout.width if rank_layout.stages > 1 else len(self._params)
            if len(self._params) > width:
                raise ValueError("Parameters from outside the stages were added to the optimizer. Build a new step.")
            before = rank_layout.stage * width
            after = (rank_layout.stages - rank_layout.stage) * width - len(self._params)
            pieces.append(torch.nn.functional.pad(self._padded(rows), (0, 0, before, after)).flatten())
        sums, agreed, *others = strategy.sum_statistics(torch.cat(pieces)).split_with_sizes(
            [piece.numel() for piece in pieces]
        )
        totals = dict(zip(scalars, agreed.tolist() if reads_are_free(device) else agreed.unbind(), strict=True))
        self.sums = sums[None]
        self.loss = agreed[0]
        self.count = totals["count"]
        self.bad_buffers, self.lost_weights = (
            _unless_zero(totals[key], device) for key in ("bad_buffers", "lost_weights")
        )
        self.has_new_names, self._excess = (_unless_zero(totals[key], device) for key in ("has_new_names", "excess"))
        self.lr = None if self.lr is None else as_tensor(totals["lr"], device)
        self.failures = totals["failures"]
        self.contributions = {name: totals[name] for name in self.contributions}
        self._own_metric_rows = self._metric_rows
        self._metric_rows = self._metric_names.unpack(others.pop(0)) if self._metric_names.names else {}
        if per_parameter:
            self._all_rows = others[-1].view(-1, 3)[before : before + len(self._params)]

    def metrics(self, *, may_wait: bool) -> dict[str, Weight]:
        """Without a wait, a name that is new to the ranks is left out until the host has read this step."""
        if self.has_new_names is not None and may_wait:
            if not self.has_new_names.is_meta and self.has_new_names:
                self._metric_names.exchange_names()
                self._metric_rows = self._metric_names.total(self._own_metric_rows, self.loss)
            self.has_new_names = None
        return metric_sums.means(self._metric_rows) if self._metric_rows else {}

    def rows(self) -> Tensor:
        """Return the square sums of each parameter's whole gradient."""
        return self._padded(self._rows) if self._all_rows is None else self._all_rows

    def assess(self, max_norm: float) -> Tensor:
        """Return the norm, the two factors that unscale and clip, and whether anything is non-finite."""
        faults = [flag for flag in (self.bad_buffers, self.lost_weights, self._excess) if flag is not None]
        if self.loss_is_known and not (self.host_loss is not None and math.isfinite(self.host_loss)):
            faults.append(self.loss - self.loss)  # NaN, unless the loss is finite.
        if self._fullness is not None and self.divisor is not None:
            faults.append(self._fullness > self.divisor)
        return self.grads.assess(self.sums, max_norm, self.divisor, sum(faults[1:], faults[0]) if faults else None)

    def overflowed(self) -> Tensor:
        return self.assess(math.inf)[kernels.SKIP] != 0
