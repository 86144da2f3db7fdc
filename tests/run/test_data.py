"""A resumed run gets the same batches, or is told."""

import random

import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, DistributedSampler, Subset, TensorDataset

from surestep import Run
from tests.support.runs import Augmented, start, train
from tests.support.steps import batches
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_set_epoch_reaches_a_sampler_inside_a_sampler(tmp_path):
    rows = TensorDataset(torch.arange(8))
    sampler = DistributedSampler(rows, 1, 0)
    step, data = start("list")
    loader = DataLoader(rows, None, sampler=BatchSampler(sampler, 8, False))
    found = [(step(*data[0]), order.tolist())[1] for (order,) in Run(step, loader, tmp_path, epochs=3, progress=False)]
    assert found == [(sampler.set_epoch(epoch), list(sampler))[1] for epoch in range(3)]


def test_set_epoch_reaches_a_data_set_inside_a_data_set(tmp_path):
    epochs = []
    inner = type("Counting", (Augmented,), {"set_epoch": lambda _, epoch: epochs.append(epoch)})()
    train(tmp_path, lambda: DataLoader(ConcatDataset([Augmented(), Subset(inner, range(4))]), 12), epochs=3)
    assert epochs == [0, 1, 2]


class ShuffledInPlace:
    def __init__(self):
        self.batches = batches(5)

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


@pytest.mark.parametrize("first", [{"steps": 3}, {"steps": 5}, {"epochs": 1}])
def test_a_list_that_is_shuffled_in_place_is_exact_from_its_first_epoch(tmp_path, first):
    train(tmp_path, ShuffledInPlace, **first)
    assert_identical(train(tmp_path, ShuffledInPlace, steps=12), train(tmp_path / "whole", ShuffledInPlace, steps=12))


@pytest.mark.parametrize("first", [{"steps": 8}, {"steps": 10}, {"epochs": 2}, {"epochs": 3, "leave_at": 12}])
def test_and_is_told_from_a_later_one(tmp_path, first):
    train(tmp_path, ShuffledInPlace, **first)
    with pytest.warns(UserWarning, match="shuffles in place"):
        train(tmp_path, ShuffledInPlace, steps=14)


@pytest.mark.parametrize("first", [{"steps": 3}, {"epochs": 1}])
def test_other_data_after_a_raised_limit_is_told(tmp_path, first):
    train(tmp_path, lambda: batches(5), **first)
    with pytest.warns(UserWarning, match="Either the data changed"):
        train(tmp_path, lambda: [(x + 1, y) for x, y in batches(5)], steps=7)
