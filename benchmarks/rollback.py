"""Injected faults and healthy runs, with rollback, without it, and with the spike filter."""

import collections
import functools
import math
import statistics
import warnings

import torch
from torch import nn

import surestep
from benchmarks.checks import seconds_per_step
from benchmarks.step import LR, MODELS
from benchmarks.timing import print_table
from surestep.cli.byte_model import as_tokens, byte_transformer, language_reference, next_byte_loss, sample

STEPS = 600
FAULTS_AT = {3: 100, 4: 250, 5: 400}  # By seed.
MODES = {"rollback": {"rollback": True}, "neither": {}, "spike filter": {"spike_threshold": "auto"}}


def regression(other: bool):
    teacher = torch.randn(8, 16, generator=torch.Generator().manual_seed(1 + other)) / 2

    def draw(rows, generator):
        x = torch.randn(rows, 8, generator=generator)
        return x, (x @ teacher).tanh().sum(1, keepdim=True) / 2 + torch.randn(rows, 1, generator=generator) / 5

    return draw


def pictures(other: bool):
    patterns = torch.randn(10, 1, 8, 8, generator=torch.Generator().manual_seed(1 + other))

    def draw(rows, generator):
        labels = torch.randint(10, (rows,), generator=generator)
        return patterns[labels] + 2.5 * torch.randn(rows, 1, 8, 8, generator=generator), labels

    return draw


@functools.cache
def text(other: bool):
    tokens = as_tokens(language_reference())
    return functools.partial(sample, tokens.flip(0) ^ 85 if other else tokens)


def convolutional():
    first, second = (nn.Sequential(nn.Conv2d(n, 8, 3), nn.BatchNorm2d(8), nn.ReLU()) for n in (1, 8))
    return nn.Sequential(first, second, nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 10))


def perceptron():
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))


TASKS = {
    "MLP": (perceptron, regression, nn.functional.mse_loss, 64),
    "convolutional": (convolutional, pictures, nn.functional.cross_entropy, 32),
    "language model": (lambda: byte_transformer(32, 1), text, next_byte_loss, 8),
}


def wild_update(model, optimizer, since):
    if since == 0:  # The scheduler puts the rate back after one step.
        optimizer.param_groups[0]["lr"] *= 1000


def noise(model, optimizer, since):
    for param in model.parameters() if since == 0 else ():
        param.add_(torch.randn_like(param) * 3 * param.square().mean().sqrt())


def slow_blow_up(model, optimizer, since):
    for param in model.parameters() if since < 60 else ():
        param.mul_(1.04)


def some_weight(model):
    params = list(model.parameters())
    flat = params[torch.randint(len(params), ())].view(-1)
    return flat[torch.randint(len(flat), ())]


def flipped_bit(model, optimizer, since):
    if since == 0:
        some_weight(model).view(torch.int32).bitwise_xor_(1 << 30)


def a_nan(model, optimizer, since):
    if since == 0:
        some_weight(model).fill_(math.nan)


def spoiled_state(model, optimizer, since):
    for state in optimizer.state.values() if since == 0 else ():
        state["exp_avg"].mul_(1000)


FAULTS = (wild_update, noise, slow_blow_up, flipped_bit, a_nan, spoiled_state)
HEALTHY = ("plain", "noisy", "stray batch", "burst of bad batches", "other data", "warm restarts", "SGD")
MOVING = ("loss weights in a buffer", "weights that ascend", "a queue that fills")


class MovingObjective(nn.Module):
    """Raises a healthy model's loss in mid-run, as an annealed term, self-adaptive weights or more negatives do."""

    def __init__(self, model, criterion, kind):
        super().__init__()
        self.model = model
        self.criterion = criterion
        self.kind = kind
        self.ascending = nn.Parameter(torch.zeros(2), requires_grad=kind == "weights that ascend")
        self.register_buffer("weights", torch.ones(2))
        self.register_buffer("queue", torch.zeros(400))

    def forward(self, x, y):
        loss = self.criterion(self.model(x), y)
        if self.kind == "a queue that fills":
            self.queue = torch.cat([self.queue[1:], torch.ones(1)])
            return loss + self.queue[:300].sum() / 10
        return loss * (self.weights * self.ascending.exp()).mean()


def train(task, options, fault=None, at=0, kind="plain", seed=0, steps=STEPS):
    """Return the held-out loss, the number of rollbacks, and the weights."""
    build, source, criterion, rows = TASKS[task]
    torch.manual_seed(seed)
    model, order, draws = build(), torch.Generator().manual_seed(seed), (source(False), source(True))
    make = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9) if kind == "SGD" else surestep.AdamW
    groups = [{"params": list(model.parameters())}]
    if kind in MOVING:
        model = MovingObjective(model, criterion, kind)
        groups.append({"params": [model.ascending], "maximize": True, "lr": 0.05})
    optimizer = make(groups, **{} if kind == "SGD" else {"lr": 1e-2})
    period = steps // 3 if kind == "warm restarts" else steps
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done % period / period)
    options = {"max_grad_norm": 1.0, **options}
    loss_fn = None if kind in MOVING else lambda m, x, y: criterion(m(x), y)
    step = surestep.TrainStep(model, optimizer, loss_fn, scheduler=schedule, **options)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        try:
            for number in range(steps):
                x, y = draws[kind == "other data" and 2 * number >= steps](
                    rows // 8 if kind == "noisy" else rows, order
                )
                if 0 <= number - steps // 2 < {"stray batch": 1, "burst of bad batches": 4}.get(kind, 0):
                    y = y.flip(0) * (30 if y.is_floating_point() else 1)
                if kind == "loss weights in a buffer" and 0 <= number - steps // 2 < 40:
                    model.weights.mul_(1.15)
                if fault is not None and number >= at:
                    with torch.no_grad():
                        fault(model, optimizer, number - at)
                step(x, y)
            loss = step.evaluate([draws[0](512, torch.Generator().manual_seed(10**6))])["loss"]
        except surestep.DivergenceError:
            loss = math.inf
    return loss, sum(str(each.message).startswith("rollback") for each in told), model.state_dict()


def fault_rows():
    undisturbed = {(task, seed): train(task, {}, seed=seed)[0] for task in TASKS for seed in FAULTS_AT}
    totals = collections.Counter()
    for fault in FAULTS:
        found = {
            mode: sum(
                train(task, options, fault, FAULTS_AT[seed], seed=seed)[0] <= 1.1 * loss
                for (task, seed), loss in undisturbed.items()
            )
            for mode, options in MODES.items()
        }
        totals.update(found)
        yield fault.__name__.replace("_", " "), len(undisturbed), *found.values()
    yield "all", len(FAULTS) * len(undisturbed), *totals.values()


def healthy_rows(seed=6):
    for kind in HEALTHY + MOVING:
        runs = [[train(task, options, kind=kind, seed=seed) for options in MODES.values()] for task in TASKS]
        same = [sum(all(map(torch.equal, run[i][2].values(), run[1][2].values())) for run in runs) for i in (0, 2)]
        yield kind, len(runs), sum(run[0][1] for run in runs), *same


def cost_rows():
    def stepper(build, rollback):
        model, batch, loss_fn = build()
        optimizer = surestep.AdamW(model.parameters(), LR)
        step = surestep.TrainStep(
            model, optimizer, lambda m, x, y: loss_fn(m(x), y), max_grad_norm=1.0, rollback=rollback
        )
        return lambda: step(*batch)

    for name, build in MODELS.items():
        costs = []
        for _ in range(1 if "1024" in name or "transformer" in name else 9):  # Where memory lies matters as much.
            steps = [stepper(build, True), stepper(build, False)]
            seconds_per_step(steps, 200)
            costs += [on / off - 1 for on, off in (seconds_per_step(steps, 100) for _ in range(3))]
        yield name, f"{statistics.median(costs):+.1%}"


def main() -> None:
    print_table("Rollback's cost", ["Model", "Time"], cost_rows())
    torch.set_num_threads(1)
    print_table("Runs that end within 10% of the undisturbed held-out loss", ["Fault", "Runs", *MODES], fault_rows())
    header = ["Kind", "Runs", "Rollbacks", "Bit for bit with rollback", "With the spike filter"]
    print_table("Healthy runs", header, healthy_rows())
