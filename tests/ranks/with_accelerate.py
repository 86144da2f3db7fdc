"""Scenarios under Accelerate, for ranks that torchrun has started."""

import itertools

import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from surestep import TrainStep, set_accelerator
from tests.ranks.common import adan, assert_same_report, assert_same_weights, language_model, on_model, text, token_loss
from tests.ranks.padding import assert_mean_of, step_for
from tests.support.callbacks import GOOD
from tests.support.own_loops import under_accelerator


def parts():
    optimizer = adan([model := language_model()])
    model[1].requires_grad_(False)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), DataLoader(TensorDataset(*text(24)), 8)


def run(model, optimizer, scheduler, loader):
    step = TrainStep(model, optimizer, on_model(token_loss), scheduler=scheduler, loss_scale=1024, micro_batches=2)
    for batch in loader:
        yield step(*batch)
        getattr(model, "module", model)[1].requires_grad_(step.steps == 1)


def a_prepared_model_matches_one_process(accelerator):
    prepared, single = accelerator.prepare(*parts()), parts()
    assert (accelerator.num_processes, prepared[0].find_unused_parameters) == (2, True)
    for report, expected in zip(run(*prepared), run(*single), strict=True):
        assert_same_report(report, expected)
    assert_same_weights(prepared[:1], single[0])


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


def each_row_counts_once(accelerator):
    for step in map(step_for, ("ddp", "fsdp")):
        for rows, split, dispatch in itertools.product((9, 1), (False, True), (False, True)):
            data = TensorDataset(*text(rows))
            options = {"split_batches": split, "dispatch_batches": dispatch, "rng_types": ["generator"]}
            loader = prepare_data_loader(DataLoader(data, 4, shuffle=True), "cpu", put_on_device=True, **options)
            assert_mean_of(step, loader, data)
        data = TensorDataset(*text(9))
        assert_mean_of(step, accelerator.prepare(DataLoader(data, 4, drop_last=True)), data, slice(8))
        assert_mean_of(step, accelerator.prepare(DataLoader(Stream(data), 4)), data)
        loader = prepare_data_loader(DataLoader(Stream(data), 1))
        assert_mean_of(step, loader, data, [*range(9), 0], "does not say which")


def a_guard_matches_their_loop(accelerator):
    accelerator.gradient_accumulation_steps = 2
    own = [(x + accelerator.process_index, y) for x, y in GOOD]
    expected, *others = (under_accelerator(accelerator, own, how, 0.1)[0] for how in ("own", "guard", "theirs"))
    torch.testing.assert_close(others, [expected] * 2)


def run_all():
    accelerator = set_accelerator()
    a_prepared_model_matches_one_process(accelerator)
    each_row_counts_once(accelerator)
    a_guard_matches_their_loop(accelerator)
