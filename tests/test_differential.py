"""Seeded draws of callers and options, each against a plain float64 loop on the CPU. It uses public names only.

SURESTEP_DRAWS=1000 runs more of them. A draw's id is its seed, and a failure prints its options.
"""

import copy
import dataclasses
import functools
import json
import math
import os
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import surestep

DRAWS = int(os.environ.get("SURESTEP_DRAWS", 40))
STEPS = 10
WORDS = 7
DAMAGED_AT = 3
# The weights' dtype, autocast's, and the error that is allowed, as a share of the way that the weights have moved.
PRECISIONS = {
    "float64": (torch.float64, None, 1e-10),
    "fp32": (torch.float32, None, 1e-4),
    "fp16": (torch.float32, torch.float16, 5e-3),
    "bf16": (torch.float32, torch.bfloat16, 4e-2),
}


class PlainAdan(torch.optim.Optimizer):
    def __init__(self, params, lr, eps, weight_decay):
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        b1, b2, b3 = 0.98, 0.92, 0.99
        for param in (param for param in group["params"] if param.grad is not None):
            grad = param.grad.clone()
            old = self.state[param] or {"t": 0, "m": 0, "v": 0, "n": 0, "grad": grad}
            change = grad - old["grad"]
            t = old["t"] + 1
            m = b1 * old["m"] + (1 - b1) * grad
            v = b2 * old["v"] + (1 - b2) * change
            n = b3 * old["n"] + (1 - b3) * (grad + b2 * change) ** 2
            update = (m / (1 - b1**t) + b2 * v / (1 - b2**t)) / ((n / (1 - b3**t)).sqrt() + group["eps"])
            param.sub_(group["lr"] * update).div_(1 + group["lr"] * group["weight_decay"])
            self.state[param] = {"t": t, "m": m, "v": v, "n": n, "grad": grad}


# A large eps keeps an update in proportion to the gradient, so that a wrong weight or scale shows.
ADAM = {"lr": 0.05, "eps": 0.5, "weight_decay": 0.1}
SGD = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.01}
OPTIMIZERS = {
    "surestep.AdamW": (surestep.AdamW, torch.optim.AdamW, ADAM | {"betas": (0.8, 0.9)}),
    "surestep.Adan": (surestep.Adan, PlainAdan, ADAM),
    "AdamW": (torch.optim.AdamW, torch.optim.AdamW, ADAM),
    "fused AdamW": (functools.partial(torch.optim.AdamW, fused=True), torch.optim.AdamW, ADAM),
    "SGD": (torch.optim.SGD, torch.optim.SGD, SGD),
    "fused SGD": (functools.partial(torch.optim.SGD, fused=True), torch.optim.SGD, SGD),
}
SCALES = {
    "none": lambda: None,
    "fixed": lambda: 96.0,
    "dynamic": lambda: surestep.DynamicScale(64, window=2),
    "adaptive": lambda: surestep.AdaptiveScale(64, window=2),
}


@dataclasses.dataclass
class Draw:
    caller: str
    optimizer: str
    precision: str
    micro_batches: int
    states_its_loss: bool
    scale: str
    max_grad_norm: float | None
    ema: float | None
    rollback: str | None
    is_frozen: bool
    is_tied: bool
    bad_at: int | None
    bad_value: float
    save_at: int | None

    @classmethod
    def of(cls, seed):
        choose = random.Random(seed).choice
        caller = choose(["TrainStep", "accumulate", "Guard", "Run"])
        precision = choose(list(PRECISIONS))
        rollback = choose([None, None, "healthy", "damaged"])
        # A checkpoint holds no snapshots, so a damaged run is saved once it has recovered.
        moments = [STEPS - 2] if rollback == "damaged" else range(1, STEPS)
        return cls(
            caller=caller,
            optimizer=choose(list(OPTIMIZERS)),
            precision=precision,
            micro_batches=choose([1, 1, 2, 3, 5]),
            states_its_loss=caller == "Guard" or choose([False, True]),
            scale=choose(list(SCALES)[precision == "fp16" :]),
            max_grad_norm=choose([None, 0.3]),
            ema=choose([None, 0.7]),
            rollback=rollback,
            is_frozen=choose([False, True]),
            is_tied=choose([False, True]),
            bad_at=choose([None, 0, choose(range(STEPS)), STEPS - 1]),
            bad_value=choose([math.nan, math.inf]),
            save_at=choose([None, choose(moments), choose(moments)]),
        )


class Model(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6)
        self.hidden = nn.Linear(6, 6, bias=False).requires_grad_(not draw.is_frozen)
        # Batch statistics depend on the split, so only a whole batch has them.
        self.norm = nn.BatchNorm1d(6) if draw.micro_batches == 1 else nn.LayerNorm(6)
        self.head = nn.Linear(6, WORDS)
        if draw.is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, features):
        return self.head(self.norm(self.hidden(self.embedding(tokens) + features).flatten(0, 1)).tanh())


def bare_loss(model, tokens, features, labels):
    return functional.cross_entropy(model(tokens, features), labels.flatten())


def stated_loss(model, tokens, features, labels):
    total = functional.cross_entropy(model(tokens, features), labels.flatten(), reduction="sum")
    return surestep.Loss(sum=total, count=(labels >= 0).sum())


def make_batches(draw):
    """Rows hold different numbers of labels, and the first holds none."""
    found = []
    for number in range(STEPS):
        tokens = torch.randint(WORDS, (7, 4))
        features = torch.randn(7, 4, 6).double()
        labels = ((tokens + 1) % WORDS).masked_fill(torch.rand(7, 4) * 7 > torch.arange(1, 8)[:, None], -100)
        labels[0] = -100
        if number == draw.bad_at:
            features[-1] = draw.bad_value
        found.append((tokens, features, labels))
    return found


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def flat(model):
    return torch.cat([value.flatten().cpu() for value in model.state_dict().values() if value.is_floating_point()])


class Trainee:
    """The run under test."""

    def __init__(self, draw, model, device, folder):
        self.draw = draw
        self.folder = folder
        self.device = torch.device(device)
        self.dtype, self.autocast, _ = PRECISIONS[draw.precision]
        self.loss_fn = stated_loss if draw.states_its_loss else bare_loss
        self.fixed = None
        self.build(copy.deepcopy(model))

    def build(self, model):
        draw = self.draw
        self.model = model.to(self.device, self.dtype)
        make, _, settings = OPTIMIZERS[draw.optimizer]
        optimizer = make(model.parameters(), **settings)
        options = {"max_grad_norm": draw.max_grad_norm, "loss_scale": SCALES[draw.scale](), "ema": draw.ema}
        options |= {"scheduler": schedule(optimizer), "log": self.folder / "log"}
        if draw.caller == "Guard":
            self.step = surestep.Guard(model, optimizer, rollback=draw.rollback and self.fixed_loss, **options)
            return
        options["precision"] = draw.precision if self.autocast else "fp32"
        options["micro_batches"] = 1 if draw.caller == "accumulate" else draw.micro_batches
        self.step = surestep.TrainStep(model, optimizer, self.loss_fn, rollback=bool(draw.rollback), **options)

    def fixed_loss(self):
        return bare_loss(self.model, *self.fixed)

    def train(self, number, batch):
        if self.draw.rollback == "damaged" and number == DAMAGED_AT:
            self.model.head.bias.detach().fill_(math.nan)
        parts = list(zip(*(tensor.tensor_split(self.draw.micro_batches) for tensor in batch), strict=True))
        if self.draw.caller == "accumulate":
            return self.step.accumulate(parts)
        if self.draw.caller != "Guard":
            return self.step(*batch)
        for part in parts:
            with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
                loss = self.loss_fn(self.model, *part)
            self.step.backward(loss)
        return self.step.step()

    def run(self, batches):
        """Return each step's report. At the save, a model with other weights takes over."""
        data = [(x.to(self.device), y.to(self.device, self.dtype), z.to(self.device)) for x, y, z in batches]
        self.fixed = data[1 if self.draw.bad_at == 0 else 0]
        numbered = list(enumerate(data))
        reports = []
        for end in filter(None, (self.draw.save_at, STEPS)):
            if self.draw.caller == "Run":
                given = surestep.Run(self.step, numbered, self.folder / "run", steps=end, progress=False)
            else:
                given = numbered[len(reports) : end]
                if reports:
                    self.step.load(self.folder / "checkpoint")
            reports += [self.train(*each) for each in given]
            self.step.check()
            if end < STEPS:
                if self.draw.caller != "Run":
                    self.step.save(self.folder / "checkpoint")
                self.build(Model(self.draw))
        return reports

    def rollbacks(self):
        """Return the step to which each rollback went, by the step after which it came."""
        rows = map(json.loads, (self.folder / "log").read_text().splitlines())
        return {row["step"]: row["step"] - row["rollback"]["back"] for row in rows if "rollback" in row}


def plain_loop(draw, model, batches, rollbacks):
    """Return each step's loss and norm, or None for a skip, and the weights and buffers after each update."""
    _, make, settings = OPTIMIZERS[draw.optimizer]
    optimizer = make(model.parameters(), **settings)
    scheduler = schedule(optimizer)
    figures = []
    history = []
    states = []
    for number, batch in enumerate([*batches, None]):
        if number in rollbacks:
            weights, moments, history = copy.deepcopy(states[rollbacks[number]])
            model.load_state_dict(weights)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        states.append(copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"], history)))
        if batch is None:
            return figures, history
        if number == draw.bad_at or DAMAGED_AT <= number < min(rollbacks, default=0):
            figures.append(None)
            continue
        optimizer.zero_grad()
        loss = bare_loss(model, *batch)
        loss.backward()
        grads = [param.grad for param in model.parameters() if param.grad is not None]
        norm = torch.cat([grad.flatten() for grad in grads]).norm().item()
        for grad in grads:
            grad.mul_(min(1, (draw.max_grad_norm or math.inf) / norm))
        optimizer.step()
        scheduler.step()
        figures.append((loss.item(), norm))
        history.append(flat(model))


@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_draw_matches_the_plain_loop(target, seed, tmp_path):
    draw = Draw.of(seed)
    print(draw)
    torch.manual_seed(seed)
    model = Model(draw).double()
    start = flat(model)
    batches = make_batches(draw)
    trainee = Trainee(draw, model, "cuda:1" if target == "cuda" else target, tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reports = trainee.run(batches)
    rollbacks = trainee.rollbacks()
    told = [str(each.message) for each in caught if each.category is surestep.TrainingWarning]
    assert [text for text in told if not text.startswith("rollback")] == []
    assert len(rollbacks) == (draw.rollback == "damaged")
    assert all(to_step <= DAMAGED_AT < step <= DAMAGED_AT + 4 for step, to_step in rollbacks.items())

    figures, history = plain_loop(draw, model, batches, rollbacks)
    tolerance = PRECISIONS[draw.precision][2]
    found = [None if report.skipped else (report.loss.item(), report.grad_norm.item()) for report in reports]
    assert found == [each and pytest.approx(each, rel=tolerance) for each in figures]
    allowed = tolerance * (history[-1] - start).norm()
    assert (flat(trainee.model) - history[-1]).norm() < allowed
    if draw.ema:
        shares = draw.ema ** torch.arange(len(history), dtype=torch.float64).flip(0)
        with trainee.step.averaged():
            assert (flat(trainee.model) - shares @ torch.stack(history) / shares.sum()).norm() < allowed
