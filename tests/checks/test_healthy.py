"""Ordinary runs stay quiet. One false alarm makes people switch all checks off."""

import math

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from surestep import LBFGS, Adan, DynamicScale, Guard, Loss, TrainStep
from tests.clients.tiny_models import gpt2
from tests.support.findings import told

STEPS = 420
RUNS = []


def healthy(run):
    RUNS.append(run)
    return run


def mlp(*middle, inputs=3, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


def mse(model, x, y):
    return (model(x) - y).square().mean()


def sample(rows=16, noise=0.1):
    x = torch.randn(rows, 3)
    return x, x.sum(1, keepdim=True).sin() + noise * torch.randn(rows, 1)


def fit(model, loss_fn=mse, optimizer=None, schedule=None, data=sample, between=lambda _: None, steps=STEPS, **options):
    optimizer = optimizer or torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    step = TrainStep(model, optimizer, loss_fn, scheduler=schedule and schedule(optimizer), **options)
    for number in range(steps):
        batch = data()
        with torch._C.DisableTorchFunction():  # A default device would double the time.
            step(*batch)
        between(number)
    step.check()


@healthy
def a_warm_up_from_zero_and_a_decay_to_zero():
    fit(mlp(), schedule=lambda o: lr_scheduler.LambdaLR(o, lambda t: min(t / 250, (STEPS - t) / 170)), micro_batches=3)


@healthy
def warm_restarts():
    fit(mlp(), schedule=lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 40))


@healthy
def a_scheduler_that_the_user_steps_alone():
    scheduler = lr_scheduler.StepLR(optimizer := torch.optim.SGD((model := mlp()).parameters(), 0.05), 2)
    fit(model, optimizer=optimizer, between=lambda number: number % 100 == 99 and scheduler.step())


@healthy
def layers_that_are_frozen_and_unfrozen():
    optimizer = torch.optim.Adam((model := mlp()).parameters(), 1e-2)
    fit(model, optimizer=optimizer, between=lambda number: model[0].requires_grad_(number > 250))


@healthy
def a_group_that_is_added_later():
    (model := mlp())[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters(), 1e-2)
    fit(
        model,
        optimizer=optimizer,
        between=lambda n: n == 50 and optimizer.add_param_group({"params": model[0].requires_grad_().parameters()}),
    )


@healthy
def only_the_head_in_the_optimizer():
    fit(model := mlp(), optimizer=torch.optim.Adam(model[2].parameters(), 1e-2))


@healthy
def a_frozen_backbone_in_eval_mode():
    model = mlp(nn.BatchNorm1d(16), nn.Dropout())
    model[:3].eval().requires_grad_(False)
    fit(model)


@healthy
def eval_mode_without_dropout():
    fit(mlp(nn.BatchNorm1d(16), nn.Dropout(0.0)).eval())


@healthy
def validation_between_steps():
    model = mlp(nn.Dropout(0.1))
    guard = Guard(model, torch.optim.AdamW(model.parameters(), 1e-2))
    for _ in range(STEPS):
        guard.backward(mse(model.train(), *sample()))
        guard.step()
        with torch.no_grad():
            mse(model.eval(), *sample())


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = mlp().requires_grad_(False), nn.Linear(3, 2), nn.Linear(2, 1)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@healthy
def lora():
    fit(Lora())


@healthy
def rarely_used_experts():
    experts, turn = nn.ModuleList(mlp() for _ in range(4)), iter(range(STEPS))
    fit(experts, lambda m, x, y: mse(m[3 if (t := next(turn)) == 300 else 2 if t % 90 == 89 else t % 2], x, y))


def gan(make_step, offset):
    maker, critic = mlp(inputs=2, outputs=2), mlp(inputs=2)

    def judged(x, real):
        return functional.softplus(critic(x) * (-1 if real else 1)).mean()

    for_critic = make_step(
        critic, maker, lambda z: judged(maker(z).detach(), False) + judged(torch.randn_like(z) * 0.3 + offset, True)
    )
    for_maker = make_step(maker, critic, lambda z: judged(maker(z), True))
    for _ in range(STEPS):
        for_critic(torch.randn(16, 2)), for_maker(torch.randn(16, 2))


@healthy
def a_gan_of_two_steps():
    gan(lambda own, _, loss: TrainStep(own, torch.optim.Adam(own.parameters(), 3e-3), lambda _, z: loss(z)), 4)


@healthy
def a_gan_of_two_guards():
    def make_step(own, other, loss):
        guard = Guard([own, other], torch.optim.Adam(own.parameters(), 1e-2, (0.5, 0.999)))
        return lambda z: (guard.backward(loss(z)), guard.step())

    gan(make_step, 2)


def pinn_loss(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return {
        "pde": Loss(mean=(slope - x.cos()).square().mean()),
        "edge": Loss(mean=model(x.new_zeros(1, 1)).square().mean()),
    }


@healthy
def a_pinn_with_a_plateau_scheduler():
    points = torch.linspace(-3, 3, 16)[:, None]
    fit(mlp(inputs=1), pinn_loss, schedule=lr_scheduler.ReduceLROnPlateau, data=lambda: (points,), micro_batches=2)


@healthy
def a_plateau_scheduler_on_one_batch_at_a_high_rate():
    batch, optimizer = sample(), torch.optim.Adam((model := mlp()).parameters(), 0.5)
    fit(
        model, optimizer=optimizer, schedule=lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=3), data=lambda: batch
    )


@healthy
def a_coefficient_outside_the_model():
    model, coefficient = mlp(), nn.Parameter(torch.ones(()))
    fit(
        model,
        lambda m, x, y: mse(m, x, y * coefficient) + (coefficient - 2).square(),
        torch.optim.Adam([*model.parameters(), coefficient], 1e-2),
    )


@healthy
def a_pairwise_ranking_loss():
    fit(mlp(), lambda m, x, y: (((s := m(x)) - s.T) - (y - y.T)).square().mean())


@healthy
def an_energy_distance():
    fit(mlp(), lambda m, x, y: 2 * ((s := m(x)) - y.T).abs().mean() - (s - s.T).abs().mean() + 2)


@healthy
def a_chamfer_distance():
    fit(mlp(), lambda m, x, y: (m(x) - y.T).square().amin(1).mean())


@healthy
def as_many_outputs_as_rows():
    fit(mlp(outputs=16), lambda m, x, y: (m(x) - y).square().mean())


@healthy
def early_float16_overflows():
    fit(mlp(), precision="fp16", loss_scale=DynamicScale(2.0**60, window=20, maximum=2.0**60))


@healthy
def a_stray_bad_batch():
    fit(mlp(), data=lambda: (sample()[0], sample()[1] * (math.nan if torch.rand(()) < 0.1 else 1)))


@healthy
def a_converged_fit():
    x, model = torch.randn(16, 3), nn.Linear(3, 1)
    fit(
        model, optimizer=torch.optim.Adam(model.parameters(), 0.1), data=lambda: (x, x.sum(1, keepdim=True)), steps=1500
    )


@healthy
def a_converged_solver_in_eval_mode():
    batch, model = sample(), mlp(nn.Dropout()).eval()
    fit(model, optimizer=LBFGS(model.parameters(), max_iter=1), data=lambda: batch, steps=220)


@healthy
def a_likelihood_that_turns_negative():
    fit(
        mlp(outputs=2),
        lambda m, x, y: ((out := m(x))[:, 1] + ((out[:, :1] - y)[:, 0] * (-out[:, 1]).exp()).square() / 2).mean(),
    )


@healthy
def single_noisy_rows():
    fit(mlp(), data=lambda: sample(1, noise=1))


@healthy
def weights_that_are_clamped():
    fit(model := mlp(), between=lambda _: [param.detach().clamp_(-1, 1) for param in model.parameters()])


@healthy
def two_tasks_that_share_an_optimizer_and_a_scheduler():
    scheduler = lr_scheduler.ExponentialLR(optimizer := torch.optim.Adam((model := mlp()).parameters(), 1e-2), 0.999)
    other = TrainStep(model, optimizer, mse, scheduler=scheduler)
    fit(model, optimizer=optimizer, schedule=lambda _: scheduler, between=lambda _: other(*sample()))


@healthy
def bfloat16_weights_at_an_ordinary_rate_or_with_a_master_copy():
    for make in (lambda params: torch.optim.Adam(params, 1e-3), lambda params: Adan(params, 1e-6)):
        model = mlp().bfloat16()
        fit(model, optimizer=make(model.parameters()), data=lambda: [t.bfloat16() for t in sample()], steps=220)


@healthy
def a_hugging_face_model():
    model, tokens = hf.GPT2LMHeadModel(gpt2(dropout=0.1)), torch.randint(5, (4, 6))
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}
    fit(model, None, data=lambda: (batch,), micro_batches=2, steps=200)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.__name__)
def test_it_stays_quiet(run):
    with told() as found:
        run()
    assert found == []


# These reach the checks that look at a tensor's value, a skip or a rate. The rest go by the same numbers on any device.
@pytest.mark.parametrize(
    "run",
    [
        a_warm_up_from_zero_and_a_decay_to_zero,
        a_gan_of_two_guards,
        a_pairwise_ranking_loss,
        an_energy_distance,
        early_float16_overflows,
        a_stray_bad_batch,
        bfloat16_weights_at_an_ordinary_rate_or_with_a_master_copy,
    ],
    ids=lambda run: run.__name__,
)
def test_it_stays_quiet_on_a_gpu(run, gpu):
    test_it_stays_quiet(run)
