"""`evaluate` over loaders that repeat rows to give all ranks equally many."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset, default_collate

from surestep import TrainStep
from tests.ranks.common import adan, language_model, mesh, on_model, row_loss, text, wrapped
from tests.ranks.pipelines import pair


def step_for(how, loss=row_loss):
    model = wrapped(language_model(), how)
    return TrainStep(model, adan([model]), on_model(loss), micro_batches=2)


def assert_mean_of(step, loader, data, rows=slice(None), warning=None):
    x, y = data[rows]
    with warnings.catch_warnings(), pytest.warns(match=warning) if warning else contextlib.nullcontext():
        warnings.filterwarnings("always" if warning else "error", "The loader repeats")
        assert step.evaluate(loader)["loss"] == pytest.approx(row_loss(language_model()(x), y).item(), rel=1e-5)


class Reversed(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Stubborn(DistributedSampler):
    def __iter__(self):
        return (index % 9 for index in range(self.rank, 10, 2))


def assert_each_row_once(step, place):
    # The padding ends a batch, is a batch, and is all that a rank has.
    for rows, size in (9, 3), (9, 4), (1, 2):
        data = TensorDataset(*text(rows))
        loader = DataLoader(data, size, sampler=DistributedSampler(data, *place, shuffle=True))
        before = list(loader.sampler)
        assert_mean_of(step, loader, data)
        assert list(loader.sampler) == before


def each_row_counts_once_in_a_pipeline(how):
    assert_each_row_once(pair(loss=row_loss, how=how, micro_batches=2)[0], (2, mesh("pp", "dp")["dp"].get_local_rank()))


def each_row_counts_once(how):
    step, place = step_for(how), (2, dist.get_rank())
    assert_each_row_once(step, place)
    data = TensorDataset(*text(9))
    sampler = DistributedSampler(data, *place, shuffle=False)
    assert_mean_of(step, DataLoader(data, None, sampler=BatchSampler(sampler, 3, False)), data)
    assert_mean_of(step, DataLoader(data, batch_sampler=BatchSampler(Reversed(data, *place), 3, False)), data)
    assert_mean_of(step, DataLoader(data, 3, sampler=sampler, collate_fn=lambda r: default_collate(r[::-1])), data)
    assert_mean_of(step, DataLoader(data, 5, sampler=sampler, drop_last=True), data)
    assert_mean_of(step, DataLoader(data, 2, sampler=sampler, drop_last=True), data, slice(8))
    dropping = DistributedSampler(data, *place, shuffle=False, drop_last=True)
    assert_mean_of(step, DataLoader(data, 3, sampler=dropping), data, slice(8))
    loader, padded = DataLoader(data, 3, sampler=sampler), [*range(9), 0]
    for iterator in (batch for batch in loader), map(tuple, loader):
        assert_mean_of(step, iterator, data, padded, "Pass the loader itself")
    warning = "a way of its own" if dist.get_rank() else None
    assert_mean_of(step, DataLoader(data, 3, sampler=Stubborn(data, *place)), data, padded, warning)


def a_loss_that_gathers_keeps_the_padding(how):
    def gathering(logits, labels):
        dist.all_gather([torch.empty_like(labels) for _ in range(2)], labels.contiguous())
        return row_loss(logits, labels)

    step, data = step_for(how, gathering), TensorDataset(*text(9))
    for size in (3, 5):
        loader = DataLoader(data, size, sampler=DistributedSampler(data, shuffle=False))
        if size == 5 and how == "ddp":  # With a single batch, only training can have shown it.
            step(text(4)[0], text(4)[1] * torch.nan)
        assert_mean_of(step, loader, data, [*range(9), 0], "talks to other ranks")
