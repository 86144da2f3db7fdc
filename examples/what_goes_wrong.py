"""Run the same inputs through plain PyTorch and through surestep, and print the README's table."""

import math
import warnings

import torch
from torch import nn

import surestep


def one_weight():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def mean_output(model, x):
    return model(x).mean()


def huge_gradient(library):
    """Gradient `[3e19, 4e19]`, clipped to norm 1"""
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([3e19, 4e19])
    (library or nn.utils).clip_grad_norm_(weight, 1.0)
    return "`[{:.1f}, {:.1f}]`".format(*weight.grad)


def collapsing_scale(library):
    """200 NaN batches in float16, then a good one"""
    model, optimizer = one_weight()
    scaler = torch.amp.GradScaler("cpu")
    step = library and library.TrainStep(model, optimizer, mean_output, precision="fp16", max_skips=None)
    for value in [math.nan] * 200 + [1.0]:
        x = torch.full((1, 1), value)
        if step:
            step(x)
        else:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = mean_output(model, x)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return f"weight {model.weight.item():.2g}"


def poisoned_batch_norm(library):
    """One overflowing batch through BatchNorm"""
    model, x = nn.BatchNorm1d(1), torch.tensor([[math.inf], [0.0]])
    if library:
        library.TrainStep(model, torch.optim.SGD(model.parameters()), mean_output)(x)
    else:
        model(x)  # Skipping the update does not undo this.
    return f"running variance {model.running_var.item():.2g}"


def uneven_micro_batches(library):
    """Rows `[0, 0, 3]` in 2 micro-batches; their mean is 1"""
    (model, optimizer), x = one_weight(), torch.tensor([[0.0], [0.0], [3.0]])
    if library:
        library.TrainStep(model, optimizer, mean_output, micro_batches=2)(x)
    else:
        for part in x.chunk(2):
            (mean_output(model, part) / 2).backward()
    return f"gradient {model.weight.grad.item():.2g}"


def uneven_class_weights(library):
    """Labels `[0, 0, 0, 1]` with class weights `[1, 3]`, in 2 micro-batches; they balance"""
    model, labels = nn.Linear(1, 2), torch.tensor([0, 0, 0, 1])
    nn.init.zeros_(model.bias)

    def loss_fn(model, labels):
        return nn.functional.cross_entropy(model(torch.zeros(len(labels), 1)), labels, torch.tensor([1.0, 3.0])) / 2

    if library:
        library.TrainStep(model, torch.optim.SGD(model.parameters()), loss_fn, micro_batches=2)(labels)
    else:
        for part in labels.chunk(2):
            (loss_fn(model, part) / 2).backward()
    return f"gradient {abs(model.bias.grad[1].item()):.2f}"


def first_finding(library, model, optimizer, loss_fn, *batch):
    """Train for 200 steps. Return the name of the check that objects, if one does."""
    if library:
        step = library.TrainStep(model, optimizer, loss_fn, max_grad_norm=1.0, checks="raise")
        try:
            for _ in range(200):
                step(*batch)
        except library.TrainingWarning as warning:
            return f"warns: `{warning.check}`"
    else:
        for _ in range(200):
            optimizer.zero_grad()
            loss_fn(model, *batch).backward()
            optimizer.step()
    return None


def squared_error(model, x, y):
    return (model(x) - y).square().mean()


def broadcast_targets(library):
    """An (N, 1) prediction minus an (N,) target; the true slope is 2"""
    (model, optimizer), x = one_weight(), torch.tensor([[-1.0], [1.0]])
    return first_finding(library, model, optimizer, squared_error, x, 2 * x[:, 0]) or f"slope {model.weight.item():.1f}"


def replaced_head(library):
    """A layer that is replaced after the optimizer was built"""
    model, x = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), torch.ones(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    model[1] = nn.Linear(1, 1)
    before = model[1].weight.item()
    found = first_finding(library, model, optimizer, squared_error, x, x)
    return found or f"it moves by {model[1].weight.item() - before:g}"


def rounded_updates(library):
    """Adam at lr 1e-6 on a bfloat16 weight of 1"""
    model, x = one_weight()[0].bfloat16(), torch.ones(1, 1, dtype=torch.bfloat16)
    found = first_finding(library, model, torch.optim.Adam(model.parameters(), 1e-6), mean_output, x)
    return found or f"it moves by {model.weight.item() - 1:g}"


def overshooting_lbfgs(library):
    """L-BFGS on log cosh x, from 4; torch's default has no line search"""
    x = nn.Parameter(torch.tensor(4.0))
    optimizer = (library or torch.optim).LBFGS([x])

    def closure():
        optimizer.zero_grad()
        loss = x.cosh().log()
        loss.backward()
        return loss

    optimizer.step(closure)
    return f"x = {abs(x.item()):.2f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Input | Plain PyTorch | surestep |\n|---|---|---|")
    arithmetic = huge_gradient, collapsing_scale, poisoned_batch_norm, uneven_micro_batches, uneven_class_weights
    for case in (*arithmetic, broadcast_targets, replaced_head, rounded_updates, overshooting_lbfgs):
        print(f"| {case.__doc__} | {case(None)} | {case(surestep)} |".replace("nan", "NaN"))
