"""Takes back a step of an optimizer that we cannot keep from stepping."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.distributed.checksums import has_plain_bits
from surestep.kernels.tensor_list import non_finite
from surestep.runtime.trees import copied, tensors_in
from surestep.runtime.wrappers import trained_parameters
from surestep.snapshot.snapshot import Part
from surestep.snapshot.training import Gradients, Loadable, Tables, Weights


class Undo:
    """A copy of the weights and of the optimizer's state. On the host, it needs none of the device's memory."""

    def __init__(self, optimizer: Optimizer, *, on_host: bool) -> None:
        self._on_host = on_host
        self._params = trained_parameters([optimizer])
        self._weights = Weights([param for param in self._params if _may_move(param)], on_host=on_host)
        self._parts: list[Part] = [self._weights]
        self._covered: list[Optimizer] = []
        self._states: list[Tables] = []
        self.cover(optimizer)

    def cover(self, optimizer: Optimizer) -> None:
        """Keep the state of this optimizer too, which is the first one or is stepped by it."""
        if not any(optimizer is each for each in self._covered):
            self._covered.append(optimizer)
            params = self._params + trained_parameters([optimizer])
            is_lbfgs = isinstance(optimizer, torch.optim.LBFGS)
            state = Tables(lambda: [optimizer.state], params, on_host=self._on_host, shares_lists=is_lbfgs)
            self._states.append(state)
            # Some count their steps in the groups.
            groups = [
                Loadable(
                    functools.partial(_refill, group),
                    {key: copied(value) for key, value in group.items() if key != "params"},
                )
                for group in optimizer.param_groups
            ]
            self._parts[:0] = [state, *groups]  # They may share state, so the earliest copy goes back last.

    def hide_gradients(self) -> None:
        """On zeros, no optimizer raises an error."""
        self._parts.append(Gradients(self._params, clones=False))
        for param in self._params:
            if param.grad is not None:
                param.grad = torch.zeros_like(param.grad)

    def has_overflowed(self, *, with_state: bool) -> bool:
        """Whether the step has made a tensor non-finite. The host waits."""
        before = list(self._weights.values)
        now = list(self._weights.params)
        if with_state:
            before += [value for state in self._states for value in state.values]
            now += tensors_in([optimizer.state for optimizer in self._covered])
        return _count_non_finite(now) > _count_non_finite(before)

    def restore(self) -> None:
        for part in self._parts:
            part.restore()


def may_overflow(optimizer: Optimizer, grad_norm: float) -> bool:
    """Whether the squares of such gradients, which optimizers keep, come near the limit of a weight's dtype."""
    dtypes = {param.dtype for param in trained_parameters([optimizer]) if param.grad is not None}
    return any(4 * grad_norm > math.sqrt(torch.finfo(dtype).max) for dtype in dtypes)


def _may_move(param: Tensor) -> bool:
    return (param.requires_grad or param.grad is not None) and has_plain_bits(param)


def _count_non_finite(tensors: Sequence[Tensor]) -> int:
    return sum(non_finite(list(filter(has_plain_bits, tensors))))


def _refill(group: dict[str, Any], options: dict[str, Any]) -> None:
    for key in group.keys() - options.keys() - {"params"}:
        del group[key]
    group.update(options)
