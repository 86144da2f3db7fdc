"""One read of the gradients, and one small sum over ranks, give all that the verdict needs."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep import kernels
from surestep.kernels import layout, reference
from surestep.runtime.ranks import Ranks, placed_like, shard_count
from surestep.training.buffers import BufferSnapshot
from surestep.training.losses import Weight, ratio

_LARGEST_NAMED = 3


class Produced(NamedTuple):
    """What a forward and backward left, besides the gradients.

    Over ranks, the loss is the mean of `loss`, and the count the mean of `count`. With `divided_by`, loss and gradients
    were divided by that number where they should have been by the count.
    """

    loss: Tensor
    count: Weight  # type: ignore[assignment]
    divided_by: float | None = None


class Team(NamedTuple):
    """The ranks that agree on a verdict. Each of `stages` equal groups of them holds other parameters."""

    ranks: Ranks
    stages: int = 1
    stage: int = 0
    # The most parameters in any stage, and for each tied parameter's id, how many stages hold it.
    width: int = 0
    ties: dict[int, int] = {}  # noqa: RUF012


@functools.lru_cache(maxsize=32)
def constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a tensor that is uploaded once, without making the host wait. Do not write to it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")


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
    ) -> None:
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
        self.too_large = None
        if may_grow and scale is not None and grads:
            self.too_large = self._exceed_their_dtype(grads, scale)
        self._all_rows: Tensor | None = None
        if team is not None:
            self._agree(team, per_parameter)
        if produced.divided_by is not None:
            correction = ratio(self.count, produced.divided_by)
            correction = torch.where(self.count == 0, 1.0, correction)  # type: ignore[arg-type]
            self.loss, self.divisor = self.loss / correction, correction if scale is None else correction * scale

    def _exceed_their_dtype(self, grads: Sequence[Tensor], scale: Tensor) -> Tensor:
        """Whether unscaling would overflow, which the norm cannot tell."""
        values = [layout.real_view(layout.summed_values(grad, scale.dtype)) for grad in grads]
        limits = [torch.finfo(grad.dtype).max for grad, value in zip(grads, values, strict=True) if value.numel()]
        if not limits:
            return torch.zeros_like(scale)
        peaks = torch._foreach_norm([value for value in values if value.numel()], math.inf)
        largest = torch.stack([reference.moved(peak, scale.device, scale.dtype) for peak in peaks]) / scale
        return (largest > constant(tuple(limits), scale.device, scale.dtype)).any().to(scale.dtype)

    def _spread(self, rows: Tensor) -> Tensor:
        """Add rows of zeros for the parameters without a gradient."""
        if len(self._live) == len(self._params):
            return rows
        position = {id(param): index for index, param in enumerate(self._live)}
        order = tuple(position.get(id(param), len(rows)) for param in self._params)
        return torch.nn.functional.pad(rows, (0, 0, 0, 1))[constant(order, rows.device, torch.int64)]

    def _agree(self, team: Team, per_parameter: bool) -> None:
        device, wide, size = self.loss.device, self.loss.dtype, team.ranks.size
        # Every rank adds all that it holds, divided by the number of ranks that hold the same elements.
        shares = tuple(shard_count(param) * team.stages / size for param in self._live) or (0.0,)
        rows = untied = self._rows * constant(shares, device, wide)[:, None]
        if team.ties and self._live:
            untied = rows / constant(tuple(team.ties.get(id(param), 1) for param in self._live), device, wide)[:, None]
        zero = torch.zeros_like(self.loss)
        flags = [zero if flag is None else flag for flag in (self.bad_buffers, self.too_large)]
        pieces = [untied.sum(0), torch.stack([self.loss / size, (zero + self.count) / size, *flags])]
        if per_parameter := per_parameter and size > team.stages:
            width = max(team.width, len(self._params))
            before, after = team.stage * width, (team.stages - team.stage) * width - len(self._params)
            pieces.append(torch.nn.functional.pad(self._spread(rows), (0, 0, before, after)).flatten())
        agreed = team.ranks.sum_(torch.cat(pieces))
        self.sums = agreed[None, :3]
        self.loss, self.count, self.bad_buffers, self.too_large = agreed[3:7].unbind()
        if per_parameter:
            self._all_rows = agreed[7:].view(-1, 3)[before : before + len(self._params)]

    def rows(self) -> Tensor:
        """Return the square sums of each parameter's whole gradient."""
        return self._spread(self._rows) if self._all_rows is None else self._all_rows

    def verdict(self, max_norm: float) -> Tensor:
        faults = self.loss - self.loss  # NaN, unless the loss is finite.
        for flag in (self.bad_buffers, self.too_large):
            if flag is not None:
                faults = faults + flag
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
