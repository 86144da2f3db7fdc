"""A DataLoader's iterators, and a GradScaler's progress through a step."""

from typing import Any

import torch

from surestep._torch.features import Feature

_feature = Feature("surestep watch")


@_feature
def iterator_class() -> type:
    return torch.utils.data.dataloader._BaseDataLoaderIter


@_feature
def position_of(iterator: Any) -> tuple[Any, int]:
    """Return the sampler of indices, which outlives the iterator, and how many batches this pass has given."""
    return iterator._index_sampler, iterator._num_yielded


@_feature
def workers_of(iterator: Any) -> int:
    return iterator._num_workers


@_feature
def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name == "UNSCALED"
