"""Started by torchrun."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from surestep import TrainStep, set_accelerator
from tests.ranks.common import adan, assert_same_report, assert_same_weights, language_model, on_model, text, token_loss


def parts():
    optimizer = adan([model := language_model()])
    model[1].requires_grad_(False)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), DataLoader(TensorDataset(*text(24)), 8)


def run(model, optimizer, scheduler, loader):
    step = TrainStep(model, optimizer, on_model(token_loss), scheduler=scheduler, loss_scale=1024, micro_batches=2)
    for batch in loader:
        yield step(*batch)
        getattr(model, "module", model)[1].requires_grad_(step.steps == 1)


accelerator = set_accelerator()
prepared, single = accelerator.prepare(*parts()), parts()
assert (accelerator.num_processes, prepared[0].find_unused_parameters) == (2, True)
for report, expected in zip(run(*prepared), run(*single), strict=True):
    assert_same_report(report, expected)
assert_same_weights(prepared[:1], single[0])
print("matches")
accelerator.end_training()
