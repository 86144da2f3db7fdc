"""A loss that says what it is."""

import dataclasses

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
