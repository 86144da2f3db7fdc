"""Collects what a run tells."""

import contextlib
import warnings

import torch

from surestep import TrainingWarning


@contextlib.contextmanager
def told():
    """Yield a list that holds the TrainingWarnings once the block has ended."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.distributed.is_initialized():  # Ranks compare their results with a single process's.
            warnings.filterwarnings("ignore", "no_ddp")
        yield found
    found += [each.message for each in caught if each.category is TrainingWarning]
