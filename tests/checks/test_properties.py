"""Each property of a healthy run, broken in several ways, beside the healthy runs that look most like those."""

import copy
import threading
import warnings
import weakref

import lightning
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from surestep import LBFGS, Guard, LevenbergMarquardt, Loss, TrainStep
from surestep.integrations.lightning import GuardCallback as LightningCallback
from surestep.integrations.transformers import GuardCallback as TrainerCallback
from tests.clients.tiny_models import gpt2
from tests.support.cuda import host_waits, quick_kernels
from tests.support.findings import told

CASES = {}


def case(*expected, words=""):
    def register(function):
        CASES[function.__name__] = function, list(expected), words
        return function

    return register


def mlp(*middle, inputs=3, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


def mse(model, x, y):
    return (model(x) - y).square().mean()


class Fit:
    """Trains through one of the engine's callers. `between` gets the number of the step that has ended."""

    def __init__(self, way, checks="warn"):
        self.checks = checks
        self.way = way
        self.device = "cuda" if way == "GPU" else "cpu"

    def __call__(self, model, loss_fn=mse, steps=4, *, params=None, lr=1e-2, schedule=None, between=None, data=None):
        model.to(self.device)
        optimizer = torch.optim.Adam(params or model.parameters(), lr, fused=True)
        options = {"scheduler": schedule and schedule(optimizer), "checks": self.checks}
        is_step = self.way in ("TrainStep", "GPU")
        guard = TrainStep(model, optimizer, loss_fn, **options) if is_step else Guard(model, optimizer, **options)
        for number in range(steps):
            x = torch.randn(16, 3)
            batch = [each.to(self.device) for each in (data() if data else (x, x.sum(1, keepdim=True).sin()))]
            if is_step:
                guard(*batch)
            else:
                loss = loss_fn(model, *batch)
                guard.backward(loss) if self.way == "Guard" else loss.backward()
                guard.step()
            if between:
                between(number)
        guard.check()


def slopes(model, x, **options):
    x = x.clone().requires_grad_()
    u = model(x)
    return u, torch.autograd.grad(u.sum(), x, **({"create_graph": True} | options))[0]


# Every trainable leaf is trained, and every term has a gradient.


@case("untrained_parameter", words="a tensor of shape ()")
def a_coefficient_outside_the_optimizer(fit):
    viscosity = nn.Parameter(torch.zeros((), device=fit.device))
    fit(mlp(), lambda m, x, y: (viscosity.exp() * slopes(m, x)[1] - y).square().mean(), 28)


@case("untrained_parameter", words="a tensor of shape (1,)")
def a_bare_coefficient_outside_the_optimizer(fit):
    rate = torch.ones(1, requires_grad=True, device=fit.device)
    fit(mlp(), lambda m, x, y: (rate * m(x) - y).square().mean(), 28)


@case("untrained_parameter", words="2.weight, 2.bias")
def a_head_outside_the_optimizer(fit):
    model = mlp().to(fit.device)
    fit(model, steps=28, params=model[0].parameters())


@case("untrained_parameter", words="a tensor of shape (1, 3)")
def a_second_network_with_a_term_of_its_own(fit):
    critic = nn.Linear(3, 1, device=fit.device)
    fit(mlp(), lambda m, x, y: mse(m, x, y) + mse(critic, x, y), 28)


@case()
def a_copy_that_the_weights_stay_near(fit):
    anchor = torch.nn.Parameter(torch.ones(16, device=fit.device))
    fit(mlp(), lambda m, x, y: mse(m, x, y) + (m[0].bias - anchor).square().sum(), 28)


@case("untrained_parameter", words="nn.ModuleList")
def layers_in_a_plain_list(fit):
    model = nn.Linear(16, 1)
    model.hidden = [nn.Linear(3, 16, device=fit.device)]
    fit(model, lambda m, x, y: mse(m, m.hidden[0](x).tanh(), y), 28)


@case("untrained_parameter", words="nn.Parameter")
def weights_that_are_no_parameter(fit):
    model = nn.Linear(3, 32)
    model.head = torch.randn(1, 32, requires_grad=True, device=fit.device)
    fit(model, lambda m, x, y: (m(x) @ m.head.T - y).square().mean(), 28)


@case("untrained_parameter", words="__init__")
def a_layer_that_forward_builds(fit):
    fit(mlp(outputs=2), lambda m, x, y: mse(m, x, y) + mse(nn.Linear(2, 1, device=fit.device), m(x), y))


@case()
def points_that_the_model_keeps_and_a_random_layer_on_the_data(fit):
    model = mlp()
    model.points = torch.randn(16, 3, requires_grad=True, device=fit.device)
    fit(model, lambda m, x, y: mse(m, 2 * m.points, y) + mse(m, nn.Linear(3, 3, device=fit.device)(x), y), 28)


@case()
def a_boundary_point_a_perceptual_loss_and_a_coefficient_with_its_own_rule(fit):
    point = torch.zeros(1, 3, requires_grad=True, device=fit.device)
    features = nn.Linear(1, 2, device=fit.device)
    multiplier = nn.Parameter(torch.ones((), device=fit.device))

    def loss_fn(model, x, y):
        return (features(model(x)) - features(y)).square().mean() + multiplier * model(point).square().mean()

    fit(mlp(), loss_fn, 28, between=lambda _: multiplier.data.add_(0.01))


@case()
def a_sum_that_starts_from_a_zero_with_a_gradient(fit):
    zero = torch.zeros((), requires_grad=True, device=fit.device)
    fit(mlp(), lambda m, x, y: zero + mse(m, x, y), 28)


@case("detached_term", words="no_grad")
def a_term_under_no_grad(fit):
    def loss_fn(model, x, y):
        with torch.no_grad():
            penalty = (model(x) - model(x.flip(0))).square()
        return ((model(x) - y).square() + 0.1 * penalty).mean()

    fit(mlp(), loss_fn)


@case("detached_term")
def a_term_that_went_through_a_number(fit):
    fit(mlp(), lambda m, x, y: mse(m, x, y) + m(x).abs().mean().item())


@case("detached_term")
def a_number_that_python_has_scaled(fit):
    fit(mlp(), lambda m, x, y: mse(m, x, y) + 0.1 * m(x).abs().mean().item(), 26)


@case()
def a_constant_beside_a_logged_number(fit):
    fit(mlp(), lambda m, x, y: (m(x).abs().mean().item(), mse(m, x, y) + 0.918938)[1], 26)


@case("detached_term")
def a_detached_term_that_is_added_in_place(fit):
    fit(mlp(), lambda m, x, y: mse(m, x, y).sub_(m[0].weight.data.norm()))


@case("detached_term")
def a_detached_term_in_a_stack(fit):
    fit(mlp(), lambda m, x, y: torch.stack([mse(m, x, y), m(x).detach().abs().mean()]).sum(), 2)


@case("detached_term", words="argmax")
def a_score_of_rounded_outputs(fit):
    fit(mlp(), lambda m, x, y: mse(m, x, y) + ((m(x) > 0) != (y > 0)).float().mean(), 2)


@case()
def a_detached_term_whose_factor_is_zero(fit):
    fit(mlp(), lambda m, x, y: mse(m, x, y) + 0.0 * m(x).detach().abs().mean(), 2)


@case("detached_term", words="create_graph=True")
def a_derivative_without_a_graph(fit):
    def loss_fn(model, x, y):
        u, slope = slopes(model, x, create_graph=False, retain_graph=True)
        return (slope[:, :1] + u - y).square().mean()

    fit(mlp(), loss_fn)


@case()
def detached_values_that_shape_the_gradient(fit):
    def loss_fn(model, x, y):
        with torch.no_grad():
            target = y + 0.9 * model(x.flip(0))
        attack = slopes(model, x, create_graph=False)[1]
        out = model(x + 0.01 * attack)
        peak = out.max().detach()
        soft = out.sigmoid().mean()
        terms = [(out - target).square().mean(), (out - peak).exp().sum().log() + peak, (out - target).mean()]
        return sum(terms) + (soft.round() - soft).detach() + soft + (out + (out.round() - out).detach()).square().mean()

    fit(mlp(), loss_fn)


@case()
def a_reentrant_checkpoint(fit):
    fit(mlp(), lambda m, x, y: checkpoint(mse, m, x.requires_grad_(), y, use_reentrant=True) + mse(m, x, y))


@case()
def a_last_bias_when_only_forces_are_trained(fit):
    def loss_fn(model, x, y):
        energies, forces = slopes(model, x)
        energies.detach().tolist()  # For a log.
        return (forces - y).square().mean()

    fit(mlp(), loss_fn, 200)


@case()
def a_head_whose_result_is_dropped_and_one_that_never_runs(fit):
    model = nn.ModuleDict({"body": mlp(), "pooler": nn.Linear(1, 1), "spare": nn.Linear(1, 1)})
    fit(model, lambda m, x, y: (m["pooler"](m["body"](x)).detach(), mse(m["body"], x, y))[1], 200)


# The weights still move.


@case("no_gradient", words="exactly zero")
def a_dead_relu_on_the_output(fit):
    model = mlp().append(nn.ReLU())
    nn.init.constant_(model[2].bias, -10)
    fit(model, steps=26)


@case("no_gradient", words="A layer is dead")
def weights_that_start_at_zero(fit):
    model = mlp()
    nn.utils.vector_to_parameters(torch.zeros(81), model.parameters())
    fit(model, steps=52)


@case()
def a_large_part_whose_term_is_switched_off(fit):
    model = nn.ModuleList([nn.Linear(3, 1), mlp()])
    fit(model, lambda m, x, y: mse(m[0], x, y) + 0.0 * mse(m[1], x, y), 52)


@case()
def weights_that_start_tiny_under_a_noisy_loss(fit):
    model = nn.Linear(3, 1)
    nn.init.normal_(model.weight, std=1e-4)
    fit(model, lambda m, x, y: mse(m, x, y) + 10, 52)


@case()
def a_hinge_that_is_met(fit):
    fit(mlp(), lambda m, x, y: (m(x) - 100).relu().mean(), 52)


@case("zero_lr", words="counts epochs")
def a_decay_that_was_meant_for_epochs(fit):
    fit(mlp(), steps=66, schedule=lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.7))


@case("stuck_weights", words="lr=1e-10")
def a_rate_that_is_far_too_low(fit):
    fit(mlp(), steps=172, lr=1e-10)


@case("lr_cycle", words="T_max")
def a_cosine_that_counts_epochs(fit):
    fit(mlp(), steps=26, schedule=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10))


@case("lr_cycle")
def a_cosine_of_two_epochs(fit):
    fit(mlp(), steps=10, schedule=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 2))


@case()
def a_triangular_cycle(fit):
    fit(mlp(), steps=34, schedule=lambda o: lr_scheduler.CyclicLR(o, 1e-5, 1e-2, 6, cycle_momentum=False))


# No accidental outer product.


@case("broadcast", words="test_properties.py, line")
def a_residual_of_a_vector_and_a_column(fit):
    def loss_fn(model, x, y):
        u, slope = slopes(model, x)
        return (slope[:, 0] + u * slope[:, 1]).square().mean()

    fit(mlp(), loss_fn)


@case("broadcast")
def a_policy_ratio_times_its_advantages(fit):
    def loss_fn(model, x, y):
        ratio = (model(x) - y).exp()
        return -torch.min(ratio * y[:, 0], ratio.clamp(0.8, 1.2) * y[:, 0]).mean()

    fit(mlp(), loss_fn)


@case("broadcast")
def advantages_that_are_a_table_already(fit):
    fit(mlp(), lambda m, x, y: (m(x)[:, 0] * (y[:, 0] - m(x).detach())).mean())


@case("broadcast")
def weights_for_each_row(fit):
    fit(mlp(), lambda m, x, y: ((m(x) - y).square() * x[:, 0].abs()).sum(1).mean())


@case("broadcast")
def a_residual_that_is_cut_to_the_interior(fit):
    fit(mlp(), lambda m, x, y: (m(x) - y[:, 0])[4:].square().mean())


@case("broadcast", words="(16, 1, 3) and (16, 3)")
def images_with_and_without_their_channel(fit):
    fit(mlp(outputs=3), lambda m, x, y: (m(x).view(16, 1, 3) - x).abs().mean())


@case("broadcast")
def a_residual_that_is_compared_with_zeros_like_it(fit):
    fit(mlp(), lambda m, x, y: functional.mse_loss(error := m(x) - y[:, 0], torch.zeros_like(error)), 2)


@case()
def distances_between_all_pairs(fit):
    def loss_fn(model, x, y):
        made = model(x)
        return -(2 * made @ x.T - (made.square().sum(1, keepdim=True) + x.square().sum(1))).exp().mean()

    fit(mlp(outputs=3), loss_fn, 2)


@case()
def a_table_of_differences_whose_mean_is_right(fit):
    fit(mlp(), lambda m, x, y: (m(x).square() - m(-x)[:, 0]).mean())


@case()
def tables_that_are_meant(fit):
    def loss_fn(model, x, y):
        scores = model(x)[:, 0]
        hinge = (1 - (scores[:, None] - model(-x)[:, 0])).relu().mean()
        kernel = (-(model(x) - y[:, 0]).square()).logsumexp(1).mean()
        masked = ((model(x) - y[:, 0]).square() * (y > y.T)).mean()
        hidden = model[0](x)  # It has as many columns as rows.
        return hinge + kernel + masked + (hidden - hidden.mean(1, keepdim=True) + model[0].bias).square().mean()

    fit(mlp(), loss_fn)


# Each loss gets what it expects.

LOSSES = {
    "softmax": (lambda out, y: functional.cross_entropy(out.softmax(1), y), "softmax"),
    "softmax by hand": (lambda out, y: nn.CrossEntropyLoss()(out.exp() / out.exp().sum(1, True), y), "probabilities"),
    "one class": (lambda out, y: functional.cross_entropy(out[:, :1], y * 0), "single class"),
    "rows for classes": (lambda out, y: functional.cross_entropy(out[:, 0], y.float()), "takes its rows"),
    "logits": (functional.nll_loss, "log_softmax"),
    "the wrong axis": (lambda out, y: functional.nll_loss(out.log_softmax(0), y), "rows of the batch"),
    "probabilities": (lambda out, y: functional.kl_div(out.softmax(1), out.detach().softmax(1), None, None, "sum"), ""),
    "two sigmoids": (lambda out, y: nn.BCEWithLogitsLoss()(out.sigmoid()[:, 0], y.float()), "sigmoid"),
    "signs": (lambda out, y: nn.BCEWithLogitsLoss()(out[:, 0], 2.0 * y - 1), "outside 0 to 1"),
}
for name, (function, words) in LOSSES.items():
    CASES[name] = (
        lambda fit, f=function: fit(mlp(outputs=4), lambda m, x, y: f(m(x), (y[:, 0] > 0).long())),
        ["loss_input"],
        words,
    )


@case("loss_input", words="log-probabilities")
def probabilities_of_many_classes(fit):
    fit(mlp(outputs=500), lambda m, x, y: functional.kl_div(m(x).softmax(1), y.abs() / 500, reduction="sum"), 2)


@case("loss_input", words="log-probabilities")
def raw_scores_whose_losses_are_averaged_by_hand(fit):
    fit(mlp(outputs=4), lambda m, x, y: functional.nll_loss(m(x), (y[:, 0] > 0).long(), reduction="none").mean(), 2)


@case()
def losses_that_get_what_they_expect(fit):
    def loss_fn(model, x, y):
        logs = model(x).log_softmax(1)
        labels = (y[:, 0] > 0).long()
        focal = functional.nll_loss((1 - logs.exp()) ** 2 * logs, labels)
        return focal + functional.cross_entropy(logs, labels) + nn.KLDivLoss(reduction="sum")(logs, logs.exp().flip(0))

    fit(mlp(outputs=4), loss_fn)


def language(fit, labels_of, model=None, steps=3):
    model = model or hf.GPT2LMHeadModel(gpt2())
    fit(model, lambda m, x: m(x[:, :-1], labels=labels_of(x)).loss, steps, data=lambda: [torch.randint(5, (6, 7))])


@case("shifted_labels", words="shifted twice")
def labels_shifted_for_a_model_that_shifts_them(fit):
    language(fit, lambda x: x[:, 1:].contiguous())


@case()
def labels_for_a_model_that_shifts_them(fit):
    language(fit, lambda x: x[:, :-1].contiguous())


# The model and the data are what they seem.


@case("untied_weights", words="lm_head.weight")
def weights_that_to_empty_has_untied(fit):
    model = hf.GPT2LMHeadModel(gpt2())
    state = copy.deepcopy(model.state_dict())
    model.to("meta").to_empty(device=fit.device).load_state_dict(state)
    language(fit, lambda x: x[:, :-1].contiguous(), model, 1)


@case("stale_batch", words="manual_seed")
def a_seed_in_the_loop(fit):
    fit(mlp(), lambda m, x, y: (m(x) - torch.randn_like(y)).square().mean(), 27, between=lambda _: torch.manual_seed(1))


# Modes fit.


def validating(fit, model, before, after):
    def between(number):
        if number % 10 == 9:
            with torch.no_grad():
                model.train(before)(torch.randn(16, 3, device=fit.device))
            model.train(after)

    fit(model, steps=28, between=between)


@case("eval_mode", words="batch statistics")
def batch_norm_left_in_eval_mode(fit):
    validating(fit, mlp(nn.BatchNorm1d(16)), False, False)


@case("train_mode", words="model.eval()")
def validation_in_training_mode(fit):
    validating(fit, mlp(nn.BatchNorm1d(16)), True, True)


@case()
def validation_in_evaluation_mode(fit):
    validating(fit, mlp(nn.BatchNorm1d(16)), False, True)


@case()
def targets_from_a_pass_before_each_step(fit):
    model = mlp(nn.BatchNorm1d(16))
    fit(model, steps=12, between=torch.no_grad()(lambda _: model(torch.randn(16, 3, device=fit.device))))


LONG = [name for name in CASES if name.startswith(("a_last_bias", "a_head_whose", "a_rate_that"))]
WAYS = [(name, "TrainStep") for name in CASES]
WAYS += [(name, ("Guard", "backward")[index % 2]) for index, name in enumerate(CASES) if name not in LONG]
WAYS += [pytest.param(name, "GPU", marks=pytest.mark.simulated) for name in CASES if name not in LONG[:2]]


@pytest.mark.parametrize(("name", "way"), WAYS)
def test_it_is_told_once_or_not_at_all(name, way):
    function, expected, words = CASES[name]
    fit = Fit(way)
    with told() as found, quick_kernels(fit.device):
        function(fit)
    assert [(each.check, words in str(each)) for each in found] == [(check, True) for check in expected], found


@pytest.mark.parametrize(
    ("check", "name"), {CASES[name][1][0]: name for name in reversed(CASES) if CASES[name][1]}.items()
)
def test_its_name_silences_it(check, name):
    with told() as found:
        CASES[name][0](Fit("TrainStep", {check: None}))
    assert check not in [each.check for each in found]


def test_the_callbacks_run_them(tmp_path):
    class Softened(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 4)

        def forward(self, x, labels):
            return {"loss": functional.cross_entropy(self.layer(x).softmax(1), labels)}

        def training_step(self, batch, _):
            return self(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    rows = [{"x": x, "labels": 1} for x in torch.randn(24, 3)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    arguments = hf.TrainingArguments(tmp_path, num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=True)
    with told() as found:
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[LightningCallback()], **quiet)
        trainer.fit(Softened(), DataLoader(rows, 8))
        hf.Trainer(Softened(), arguments, train_dataset=rows, callbacks=[TrainerCallback()]).train()
    assert [each.check for each in found] == ["loss_input"] * 2


def test_a_traced_validation_with_gradients_keeps_no_graph():
    guard = Guard(model := mlp(outputs=2), torch.optim.SGD(model.parameters(), 0.1))
    guard.backward(model(torch.ones(2, 3)).mean())
    guard.step()
    saved = []
    for _ in range(3):
        x = torch.randn(4, 3)
        assert functional.cross_entropy(model(x), torch.ones(4, dtype=torch.int64)).item() > 0
        assert torch.overrides.has_torch_function((x,))
        saved.append(weakref.ref(x))
    del x
    assert [each() for each in saved] == [None] * 3


def test_a_finding_names_the_line_of_the_mistake():
    def loss_fn(model, x, y):
        penalty = model(x).detach().abs().mean()
        return mse(model, x, y) + penalty

    with told() as found:
        Fit("Guard")(mlp(), loss_fn)
    assert f"cut at test_properties.py, line {loss_fn.__code__.co_firstlineno + 1}." in str(found[0])


def test_a_named_term_without_a_gradient_is_told():
    with told() as found:
        Fit("TrainStep")(mlp(), lambda m, x, y: {"a": Loss(mean=mse(m, x, y)), "b": Loss(mean=mse(m, -x, y).detach())})
    assert [each.check for each in found] == ["detached_term"]


def test_gradients_that_are_zeroed_before_the_step_are_told():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    guard = Guard(model, optimizer)
    with told() as found:
        for _ in range(24):
            guard.backward(mse(model, torch.randn(8, 3), 1))
            optimizer.zero_grad(set_to_none=False)
            guard.step()
    assert [(each.check, "zero_grad()" in str(each)) for each in found] == [("no_gradient", True)]


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.is_split = is_split

    def __iter__(self):
        seed = torch.utils.data.get_worker_info().id * self.is_split
        return iter(torch.randn(26, 8, 3, generator=torch.Generator().manual_seed(seed)))


@pytest.mark.parametrize(("is_split", "expected"), [(False, ["stale_batch"]), (True, [])])
def test_workers_that_repeat_a_stream_are_told(is_split, expected):
    step = TrainStep(model := mlp(), torch.optim.SGD(model.parameters(), 0.01), lambda m, x: mse(m, x, 1))
    with told() as found:
        for x in DataLoader(Stream(is_split), batch_size=None, num_workers=2):
            step(x)
    assert [each.check for each in found] == expected


def test_a_solver_is_checked_in_its_only_step():
    x = torch.linspace(-1, 1, 9)[:, None]
    gain = nn.Parameter(torch.ones(()))
    with told() as found:
        TrainStep(model := nn.Linear(1, 1), LevenbergMarquardt(model.parameters()), lambda m, x: m(x) - 2 * x[:, 0])(x)
        LevenbergMarquardt(model.parameters()).step(lambda: (model(x) - 2 * x[:, 0]).flatten())
        TrainStep(model, LBFGS(model.parameters()), lambda m, x: (gain * m(x) - x).square().mean())(x)
    assert [each.check for each in found] == ["broadcast", "broadcast", "untrained_parameter"]


@pytest.mark.parametrize(
    "loss_at",
    [
        lambda m, x, y, t: mse(m, x, y) + min(t / 5, 20) * (1 + m(x).square().mean()),  # As in a KL warm-up.
        lambda m, x, y, t: mse(m, x, y * (1 if t < 40 else 1 + 10 * torch.randn_like(y))),  # A curriculum.
        lambda m, x, y, t: mse(m, x, 0.05 * y + t * torch.rand_like(y) / 10),  # Returns that grow, as in DQN.
    ],
)
def test_a_loss_may_rise_while_the_weights_are_sound(loss_at):
    steps = iter(range(200))
    with told() as found:
        Fit("TrainStep")(mlp(), lambda m, x, y: loss_at(m, x, y, next(steps)), 200)
    assert found == []


def test_self_adaptive_weights_may_raise_the_loss():
    x = torch.randn(16, 3)
    model = mlp()
    weights = nn.Parameter(torch.full((16, 1), 0.1))
    groups = [{"params": model.parameters(), "lr": 1e-4}, {"params": [weights], "lr": 0.05, "maximize": True}]
    step = TrainStep(model, torch.optim.Adam(groups), lambda m, x: (weights * (m(x) - 3)).square().mean())
    with told() as found:
        losses = [step(x).loss for _ in range(200)]
    assert (found, bool(losses[100] > 100 * losses[0])) == ([], True)


def test_a_replaced_layer_is_silenced_by_its_own_name():
    step = TrainStep(model := mlp(), torch.optim.SGD(model.parameters(), 0.1), mse, checks={"replaced_layer": None})
    model[2] = nn.Linear(16, 1)
    with told() as found:
        for _ in range(28):
            step(torch.randn(8, 3), torch.ones(8, 1))
    assert found == []


def test_tracing_leaves_no_trace():
    """Not in the bits of a frozen encoder that takes torch's fast path, nor in a warning's place, nor on the stack."""

    def outcome(checks):
        torch.manual_seed(0)
        encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval().requires_grad_(False)
        head = nn.Linear(8, 1)

        def loss_fn(model, x):
            with torch.no_grad():
                functional.softmax(x)
                x = encoder(x)
            return model(x).square().mean()

        step = TrainStep(head, torch.optim.SGD(head.parameters(), 0.1), loss_fn, checks=checks)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            losses = [step(torch.randn(4, 5, 8)).loss.item() for _ in range(3)]
        with pytest.raises(RuntimeError):
            TrainStep(head, torch.optim.SGD(head.parameters(), 0.1), mse, checks=checks)(torch.ones(2, 3), 1)
        return (
            losses,
            [(each.filename, each.lineno) for each in caught],
            torch.overrides.has_torch_function((head.bias,)),
        )

    assert outcome("warn") == outcome(None)


def test_a_guard_that_is_left_in_mid_step_takes_its_tracer_along():
    seen = []

    def leave():
        guard = Guard(model := mlp(), torch.optim.SGD(model.parameters(), 0.1))
        guard.backward(model(torch.ones(2, 3)).mean())
        guard.step()
        out = model(torch.ones(2, 3))
        seen.append(torch.overrides.has_torch_function((out,)))
        del guard
        seen.append(torch.overrides.has_torch_function((out,)))

    thread = threading.Thread(target=leave)
    thread.start()
    thread.join()
    assert seen == [True, False]


def test_a_gpu_waits_once_a_step_with_all_checks_and_a_log(gpu, tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), mlp(outputs=5))

    def loss_fn(model, x):
        return functional.cross_entropy(model(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten())

    step = TrainStep(model, torch.optim.Adam(model.parameters(), fused=True), loss_fn, log=tmp_path / "log")
    step(torch.randint(5, (6, 7)))
    with host_waits() as waits, told() as found:
        for _ in range(50):
            step(torch.randint(5, (6, 7)))
    assert (waits, found) == (["event"] * 50, [])
