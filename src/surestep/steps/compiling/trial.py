"""Runs a new graph on copies, and compares what it gave with eager execution."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep._torch.compiler import twin
from surestep._torch.tensors import versions
from surestep.kernels.backends import wide_dtype
from surestep.runtime.random_state import RandomState

Results = Sequence[Tensor | None]

_NUDGE = 2
_NOISES = 10


def _norm(tensor: Tensor | None) -> float:
    if tensor is None or not tensor.numel():
        return 0.0
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return float(torch.linalg.vector_norm(values.detach().to(wide_dtype(values.device))))


def _distance(first: Tensor | None, second: Tensor | None) -> float:
    if first is None or second is None or first.shape != second.shape:
        return 0.0 if first is second else math.inf
    if not (first.is_floating_point() or first.is_complex()):
        return _norm(first != second)
    is_same = (first == second) | (first.isnan() & second.isnan())  # Inputs may hold masks and missing values.
    return _norm(torch.where(is_same, 0, first - second))


def _epsilon(tensor: Tensor) -> float:
    """The coarsest rounding that may have gone into a tensor."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    own = torch.finfo(tensor.dtype).eps
    kind = tensor.device.type
    if tensor.dtype == torch.float32 and torch.is_autocast_enabled(kind):
        return torch.finfo(torch.get_autocast_dtype(kind)).eps
    return own


def _listed(results: Results, inputs: Sequence[Any]) -> Results:
    return [*results, *(item.detach() for item in inputs if isinstance(item, Tensor))]


class Trial:
    """A graph's results, and what it wrote to its inputs. The inputs and the random streams stay as they were.

    A second run, with the weights moved in their last bits, shows how far rounding alone can move each result. Near a
    minimum, that can be more than the gradient itself.
    """

    def __init__(self, run: Callable[..., Results], inputs: Sequence[Any], device: torch.device) -> None:
        self._inputs = inputs
        self._device = device
        self.results, self.inputs_as_left, self._written = self._on_copies(run, nudge=False)
        nudged, nudged_inputs, _ = self._on_copies(run, nudge=True)
        pairs = zip(_listed(self.results, self.inputs_as_left), _listed(nudged, nudged_inputs), strict=True)
        self._noises = [_distance(*pair) for pair in pairs]

    def _on_copies(self, run: Callable[..., Results], *, nudge: bool) -> tuple[Results, list[Any], list[int]]:
        inputs = [twin(item) if isinstance(item, Tensor) else item for item in self._inputs]
        copies = {index: item for index, item in enumerate(inputs) if isinstance(item, Tensor)}
        random = RandomState.capture(self._device, exact=True)
        try:
            for copy in copies.values() if nudge else ():
                if copy.requires_grad and copy.is_contiguous():
                    memory = copy.detach()
                    memory.add_(memory * torch.randn_like(memory), alpha=_NUDGE * _epsilon(copy))
            before = versions(list(copies.values()))
            random.restore(self._device)
            results = run(*inputs)
        finally:
            random.restore(self._device)
        moved = zip(copies, before, versions(list(copies.values())), strict=True)
        return results, inputs, [index for index, then, now in moved if then != now]

    def disagreement(self, expected: Results, written: Sequence[Any]) -> float | None:
        """Return the largest relative difference that rounding cannot explain, 0 if there is none, or None if the
        eager results show nothing. `written` are the inputs as eager execution left them."""
        if not 0 < sum(map(_norm, expected)) < math.inf:
            return None
        found = _listed(self.results, self.inputs_as_left)
        worst = 0.0
        for ours, theirs, noise in zip(found, _listed(expected, written), self._noises, strict=True):
            size = _norm(theirs)
            gap = _distance(ours, theirs)
            allowed = 0.0 if theirs is None else math.sqrt(_epsilon(theirs)) * size
            if gap and not gap <= allowed + _NOISES * (noise if math.isfinite(noise) else 0.0):
                worst = max(worst, gap / size if size and math.isfinite(gap) else math.inf)
        return worst

    @torch.no_grad()
    def apply_writes(self) -> None:
        for index in self._written:
            self._inputs[index].copy_(self.inputs_as_left[index])
