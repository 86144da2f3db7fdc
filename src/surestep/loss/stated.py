"""What users state about their losses and batches."""

import dataclasses
from typing import Any

from torch import Tensor


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Loss:
    """A loss or a metric together with what it counts, so that micro-batches and ranks add up exactly.

    Args:
        mean: A mean over the rows or, with `count`, over that many things.
        sum: With `count`, the sum behind a mean. Alone, a sum that stays one.
        count: A number or a tensor, zero or more. It gets no gradient.

    Example:
        >>> import torch
        >>> errors, mask = torch.tensor([1.0, 5.0, 9.0]), torch.tensor([True, True, False])
        >>> masked_mean = Loss(sum=(errors * mask).sum(), count=mask.sum())
    """

    mean: Tensor | float | None = None
    sum: Tensor | float | None = None
    count: Tensor | float | None = None

    def __post_init__(self) -> None:
        if (self.mean is None) == (self.sum is None):
            raise TypeError("Loss takes either mean= or sum=, as in Loss(mean=value) or Loss(sum=value, count=n).")


@dataclasses.dataclass(frozen=True, eq=False)
class Whole:
    """Marks an argument of a step that is not split into micro-batches. The loss function gets the value itself.

    Args:
        value: A tensor, or anything that holds tensors, such as points that all rows share.

    Example:
        >>> import torch
        >>> shared_points = Whole(torch.linspace(0, 1, 64))
    """

    value: Any
