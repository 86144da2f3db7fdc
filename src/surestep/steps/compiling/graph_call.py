"""What a graph is called with."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.loss.batches import Batch
from surestep.loss.weights import Weight


class GraphCall(NamedTuple):
    """One micro-batch, and what a graph needs to weight it. `term_counts` is None if the batch is not split."""

    batch: Batch
    rows: int
    micro_batch_count: int
    term_counts: Mapping[str, Weight] | None
    scale: Tensor | None
    device: torch.device
