"""What a graph is called with."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.loss.batches import Batch
from surestep.loss.weights import Weight


class GraphCall(NamedTuple):
    """One micro-batch, and what a graph needs to weight it.

    `all_rows` has the rows of each of this rank's micro-batches. `term_counts` is None if the batch is not split.
    """

    batch: Batch
    rows: int
    all_rows: Sequence[int]
    term_counts: Mapping[str, Weight] | None
    scale: Tensor | None
    device: torch.device
