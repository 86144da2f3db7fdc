"""One read of the gradients, and one small sum over ranks, give all that the verdict needs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surestep import kernels
from surestep.kernels import layout, reference
from surestep.runtime.constants import constant
from surestep.runtime.ranks import Ranks, placed_like, shard_count
from surestep.training.buffers import BufferSnapshot
from surestep.training.losses import Weight

_LARGEST_NAMED = 3


class Produced(NamedTuple):
    """What a forward and backward left, besides the gradients.

    Over ranks, the loss is the mean of `loss`, and the count the mean of `count`. If `relative`, all three of loss,
    gradients and count were divided by one estimate of the count.
    """

    loss: Tensor
    count: Weight  # type: ignore[assignment]
    relative: bool = False


class Team(NamedTuple):
    """The ranks that agree on a verdict. Each of `stages` equal groups of them holds other parameters."""

    ranks: Ranks
    stages: int = 1
    stage: int = 0
    # The most parameters in any stage, and for each tied parameter's id, how many stages hold it.
    width: int = 0
    ties: dict[int, int] = {}  # noqa: RUF012


def _fullness(grads: Sequence[Tensor], like: Tensor) -> Tensor:
    """Return the largest share of its dtype's range that a gradient takes. The norm can't tell if unscaling fits."""
    values = ((grad.dtype, layout.real_view(layout.summed_values(grad, like.dtype))) for grad in grads)
    filled = [(torch.finfo(dtype).max, value) for dtype, value in values if value.numel()]
    if not filled:
        return torch.zeros_like(like)
    limits, tensors = zip(*filled, strict=True)
    peaks = [reference.moved(peak, like.device, like.dtype) for peak in torch._foreach_norm(tensors, math.inf)]
    return (torch.stack(peaks) / constant(limits, like.device, like.dtype)).amax()


class Measurement:
    """The loss, the count and the gradients' square sums, the same on every rank.

    `divisor` is what the stored gradients must be divided by, and `may_grow` says that it could be below 1.
    """

    def __init__(
        self,
        produced: Produced,
        params: Sequence[Tensor],
        scale: Tensor | None,
        may_grow: bool,
        buffers: BufferSnapshot,
        team: Team | None,
        per_parameter: bool,
        lr: Tensor | None,
    ) -> None:
        self.lr = lr
        self.loss, self.count, self.divisor = produced.loss, produced.count, scale
        self._params = params
        grads = [grad for param in params if (grad := param.grad) is not None]
        self._live = params if len(grads) == len(params) else [param for param in params if param.grad is not None]
        if team is not None:
            for index, param in enumerate(self._live):
                grads[index] = param.grad = placed_like(grads[index], param)
        device, wide = self.loss.device, self.loss.dtype
        self.grads = kernels.TensorList(grads or [self.loss.new_zeros(0)])
        self.sums = self._rows = reference.moved(self.grads.square_sums(per_tensor=True), device, wide)
        slots, spoiled = buffers.spoiled()
        self.evidence = Evidence(self._live, self._rows, slots, spoiled)
        self.bad_buffers = None if spoiled is None else reference.moved(spoiled.any(), device, wide)
        self._fullness = _fullness(grads, self.loss) if may_grow else None
        self._all_rows: Tensor | None = None
        if team is not None:
            self._agree(team, per_parameter)
        if produced.relative:
            assert isinstance(self.count, Tensor)
            correction = self.count.masked_fill(self.count == 0, 1)
            self.loss, self.divisor = self.loss / correction, correction if scale is None else correction * scale

    def _spread(self, rows: Tensor) -> Tensor:
        """Add rows of zeros for the parameters without a gradient."""
        if len(self._live) == len(self._params):
            return rows[: len(self._params)]  # Without any gradient, there is one row of a stand-in.
        position = {id(param): index for index, param in enumerate(self._live)}
        order = tuple(position.get(id(param), len(rows)) for param in self._params)
        return torch.nn.functional.pad(rows, (0, 0, 0, 1))[constant(order, rows.device, torch.int64)]

    def _agree(self, team: Team, per_parameter: bool) -> None:
        device, wide, size = self.loss.device, self.loss.dtype, team.ranks.size
        # Every rank adds all that it holds, divided by the number of ranks that hold the same elements.
        shares = tuple(shard_count(param) * team.stages / size for param in self._live) or (0.0,)
        rows = untied = self._rows if set(shares) == {1} else self._rows * constant(shares, device, wide)[:, None]
        if team.ties and self._live:
            untied = rows / constant(tuple(team.ties.get(id(param), 1) for param in self._live), device, wide)[:, None]
        scalars = (self.loss, self.count, 0.0 if self.bad_buffers is None else self.bad_buffers)
        means = torch.stack([s if isinstance(s, Tensor) else torch.full_like(self.loss, s) for s in scalars]) / size
        pieces = [untied.sum(0), means]
        if self.lr is not None:  # Stages may have other rates, and all report the first one's.
            pieces[1] = torch.cat([means, self.lr[None] if team.ranks.rank == 0 else means.new_zeros(1)])
        if self._fullness is not None:  # A slot per rank turns the sum into a maximum.
            pieces.append(torch.nn.functional.pad(self._fullness[None], (team.ranks.rank, size - team.ranks.rank - 1)))
        if per_parameter := per_parameter and size > team.stages:
            width = team.width if team.stages > 1 else len(self._params)
            if len(self._params) > width:
                raise ValueError("Parameters from outside the stages were added to the optimizer. Build a new step.")
            before, after = team.stage * width, (team.stages - team.stage) * width - len(self._params)
            pieces.append(torch.nn.functional.pad(self._spread(rows), (0, 0, before, after)).flatten())
        sums, agreed, *others = team.ranks.total(torch.cat(pieces)).split_with_sizes(
            [piece.numel() for piece in pieces]
        )
        self.sums = sums[None]
        self.loss, self.count, self.bad_buffers, *first_lr = agreed.unbind()
        self.lr = first_lr[0] if first_lr else None
        if self._fullness is not None:
            self._fullness = others[0].amax()
        if per_parameter:
            self._all_rows = others[-1].view(-1, 3)[before : before + len(self._params)]

    def rows(self) -> Tensor:
        """Return the square sums of each parameter's whole gradient."""
        return self._spread(self._rows) if self._all_rows is None else self._all_rows

    def verdict(self, max_norm: float) -> Tensor:
        faults = self.loss - self.loss  # NaN, unless the loss is finite.
        if self.bad_buffers is not None:
            faults = faults + self.bad_buffers
        if self._fullness is not None and self.divisor is not None:
            faults = faults + (self._fullness > self.divisor)
        return self.grads.assess(self.sums, max_norm, self.divisor, faults)

    def overflowed(self) -> Tensor:
        return self.verdict(math.inf)[kernels.SKIP] != 0


class Evidence(NamedTuple):
    """What it takes to name a bad step's culprits on this rank, without keeping its gradients. The host waits."""

    params: Sequence[Tensor]
    rows: Tensor
    buffer_slots: Sequence[tuple[int, str]]
    spoiled: Tensor | None

    def bad_parameters(self) -> list[Tensor]:
        finite = self.rows.sum(1).isfinite().tolist()
        return [param for param, is_finite in zip(self.params, finite, strict=False) if not is_finite]

    def largest_parameters(self) -> list[Tensor]:
        order = reference.norms(self.rows).argsort(descending=True)[:_LARGEST_NAMED].tolist()
        return [self.params[index] for index in order if self.params]

    def spoiled_buffers(self, names: Mapping[nn.Module, str]) -> list[str]:
        prefixes = {id(module): name for module, name in names.items()}
        flagged = zip(self.buffer_slots, [] if self.spoiled is None else self.spoiled.tolist(), strict=True)
        return [f"{prefixes.get(key, '')}.{name}".lstrip(".") for (key, name), spoiled in flagged if spoiled]
