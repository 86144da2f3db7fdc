"""What every backend provides, and the two small tensors that kernels pass to each other on the device.

*Square sums* are rows of three bins, `(low, mid, high)`, that stand for `low/unit² + mid + high·unit²` (Blue's
method, with `unit` from `BIN_UNIT`). Values above `√unit` are divided by `unit` before they are squared and go to
`high`; values below `1/√unit` are multiplied by it and go to `low`. No finite input overflows a bin, and rows combine
across tensors and ranks by plain addition, which keeps NaN.

A *verdict* is `(norm, first factor, second factor, skip)`. Multiplying the stored gradients by both factors in turn
unscales and clips them. There are two because one coefficient can be too small for the gradients' dtype.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from surestep.kernels.rules import Options, Rule

BIN_UNIT = {torch.float64: 2.0**680, torch.float32: 2.0**88}

NORM, FIRST_FACTOR, SECOND_FACTOR, SKIP = range(4)
# A coefficient outside [1/x, x] is split into two equal factors.
SINGLE_FACTOR_LIMIT = 2.0**100

# How many elements of an 8-bit moment share a grid; see `reference/coding.py`.
CODE_BLOCK = 128

FREED = "A tensor has no memory: its storage was freed. Restore it before the step."


class Operands:
    """Tensors for one kernel call. Fused backends use their addresses, which are read once."""

    __slots__ = ("_addresses", "table", "tensors")

    def __init__(self, tensors: Sequence[Tensor], addresses: list[int] | None = None) -> None:
        self.tensors = tensors
        self._addresses = addresses
        self.table: np.ndarray | None = None  # The addresses as an array, once a backend has made one.

    @property
    def addresses(self) -> list[int]:
        if self._addresses is None:
            self._addresses = list(map(Tensor.data_ptr, self.tensors))
        return self._addresses


def address_array(addresses: list[int], filled: np.ndarray) -> np.ndarray:
    """Return the addresses of some tensors per parameter. `filled` tells which parameters have elements."""
    table = np.fromiter(addresses, np.int64, len(addresses))
    if 0 in addresses and not table.reshape(len(filled), -1)[filled].all():
        raise RuntimeError(FREED)
    return table


class Kernels(Protocol):
    """A backend's kernels, prepared for real tensors of one device and dtype and of fixed sizes.

    Fused backends get only plain tensors that fill their memory without gaps, laid out alike within a parameter. No
    kernel reads a value back to the host. The caller bumps the version counters of what a kernel writes.
    """

    def square_sums(self, tensors: Operands, per_tensor: bool) -> Tensor:
        """Return square sums of shape (rows, 3): a row per tensor if `per_tensor`, else any number of rows."""

    def scale_(self, tensors: Operands, verdict: Tensor) -> None:
        """Multiply by the verdict's factors. Change no bit if it says skip or if both are 1."""

    def load_rule(self, rule: Rule) -> None:
        """Make this the rule of `update_`. Raise now if it would fail to compile later, half-way through a step."""

    def update_(
        self,
        params: Operands,
        grads: Operands,
        state: Operands,
        options: Options,
        verdict: Tensor | None,
    ) -> None:
        """Apply the rule to the gradients times the verdict's factors, unless the verdict says skip.

        `state` holds the rule's `slots`, parameter after parameter.
        """


class Backend(Protocol):
    """A module or object that makes kernels."""

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Return why the backend does not take such tensors, or None if it does."""

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        """Raise now if a kernel for such tensors would fail to compile later, half-way through a step."""

    def prepare(self, device: torch.device, dtype: torch.dtype, sizes: Sequence[int]) -> Kernels: ...

    def assess(
        self, sums: Tensor, max_norm: float | Tensor, grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> Tensor:
        """Turn contiguous square sums into a verdict.

        The gradients are `grad_scale` times too large. The verdict says skip if a gradient is not finite, or if
        `found_inf` is anything but zero. Both tensors are scalars of any device and dtype.
        """
