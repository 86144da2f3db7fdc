"""What a graph is called with."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.loss.batches import Batch
from surestep.loss.weights import Weight


class Part(NamedTuple):
    """A micro-batch, and all the step's rows on this rank. `term_counts` is None where this part is the whole batch."""

    batch: Batch
    rows: int
    all_rows: Sequence[int]
    term_counts: Mapping[str, Weight] | None
    scale: Tensor | None
    device: torch.device
