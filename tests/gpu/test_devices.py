"""Several GPUs in one process, a default device, and a device without float64."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import surestep
from surestep import LBFGS, AdamW, LevenbergMarquardt, PerRow, Run, SSBroyden, TrainStep
from tests.support.cuda import quick_kernels
from tests.support.findings import told
from tests.support.steps import OPTIMIZERS, batches, build, mse, network
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def _quickly():
    with quick_kernels():
        yield


class Spread(nn.Module):
    """It drops out on its second device, and takes the batch on its first."""

    def __init__(self, first, second):
        super().__init__()
        self.devices = first, second
        self.front = nn.Linear(3, 8).to(first)
        self.back = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1)).to(second)

    def forward(self, x, y):
        first, second = self.devices
        return (self.back(self.front(x.to(first)).to(second)) - y.to(second)).square().mean()


def spread(devices, seed=0, **options):
    torch.manual_seed(seed)
    model = Spread(*devices)
    return TrainStep(model, AdamW(model.parameters(), 0.05), **options)


@pytest.mark.parametrize(
    ("saved_on", "resumed_on"),
    [
        (("cuda:0", "cuda:1"),) * 2,
        (("cuda:3", "cuda:0"),) * 2,
        (("cpu", "cuda:2"),) * 2,
        (("cuda:1", "cpu"),) * 2,
        (("cuda:0", "cuda:1"), ("cuda:2", "cuda:3")),
    ],
)
def test_dropout_on_another_device_resumes_bit_for_bit(saved_on, resumed_on, tmp_path):
    data = batches(5)
    data[1][0].fill_(math.nan)
    options = {"micro_batches": 2, "ema": 0.5, "loss_scale": 4, "max_grad_norm": 1.0, "local_norm": True}
    step = spread(saved_on, **options)
    assert [bool(step(*batch).skipped) for batch in data[:3]] == [False, True, False]
    step.save(tmp_path / "checkpoint")
    expected = [step(*batch).as_dict() for batch in data[3:]]
    resumed = spread(resumed_on, seed=1, **options)
    resumed.load(tmp_path / "checkpoint")
    assert [resumed(*batch).as_dict() for batch in data[3:]] == expected


def test_replays_leave_another_gpus_stream_alone():
    first, second = batches(2)
    step = spread(("cuda:0", "cuda:1"))
    assert step(first[0] * math.nan, first[1]).skipped
    before = torch.cuda.get_rng_state_all()
    assert (step.explain().reproduced, step.audit(*second)) == (True, [])
    assert_identical(torch.cuda.get_rng_state_all(), before)


def test_a_solver_notices_draws_on_another_gpu():
    model = Spread("cuda:0", "cuda:1")
    optimizer = LBFGS(model.parameters(), max_iter=1)

    def closure():
        optimizer.zero_grad()
        loss = model(*batches(1)[0])
        loss.backward()
        return loss

    with pytest.warns(UserWarning, match="draws random numbers"):
        optimizer.step(closure)


def test_a_state_with_one_gpus_stream_still_loads():
    """Earlier releases stored only the stream of the first weight's device."""
    step = spread(("cuda:1", "cuda:1"))
    state = step.state_dict()
    del state["random"]["other_accelerators"]
    expected = torch.rand(3, device="cuda:1").cpu()
    resumed = spread(("cuda:2", "cuda:2"), seed=1)
    untouched = torch.cuda.get_rng_state(1)
    resumed.load_state_dict(state)
    assert_identical([torch.rand(3, device="cuda:2").cpu(), torch.cuda.get_rng_state(1)], [expected, untouched])


@pytest.fixture
def default_gpu():
    yield surestep.set_gpu_device(1)
    surestep.set_gpu_device("cpu")
    torch.cuda.set_device(0)


@pytest.mark.parametrize("has_generator", [False, True])
def test_a_run_shuffles_under_a_default_gpu_and_resumes(default_gpu, has_generator, tmp_path):
    def train(folder, steps):
        model = network(0.3)
        step = TrainStep(model, AdamW(model.parameters()), mse)
        generator = torch.Generator(default_gpu).manual_seed(1) if has_generator else None
        loader = DataLoader(TensorDataset(*batches(1, rows=12)[0]), 4, shuffle=True, generator=generator)
        held_out = DataLoader(loader.dataset, 6, shuffle=True)
        options = {"steps": steps, "validate": lambda: step.evaluate(held_out), "progress": False}
        for batch in Run(step, loader, tmp_path / folder, **options):
            step(*batch)
        return model.state_dict()

    train("parts", 4)
    assert_identical(train("parts", 8), train("whole", 8))


def test_the_manuals_shuffled_loader_for_other_loops(default_gpu):
    loader = DataLoader(range(6), batch_size=2, shuffle=True, generator=torch.Generator(default_gpu))
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(6))


def decay(params, t):
    return params[0] * (-params[1] * t).exp() + params[2]


SOLVERS = {
    "LBFGS": LBFGS,
    "LBFGS with bounds": functools.partial(LBFGS, bounds=(0.0, 10.0)),
    "SSBroyden": SSBroyden,
    "LM": LevenbergMarquardt,
    "LM with bounds": functools.partial(LevenbergMarquardt, bounds=(0.0, 10.0)),
    "LM by rows": LevenbergMarquardt,
}


@pytest.fixture(params=["cuda:1", "like MPS"])
def solving_on(request):
    from tests.simulator.watch import only_device, without_float64

    with without_float64() if request.param == "like MPS" else only_device(1):
        yield torch.device("cuda", 1)


@pytest.mark.parametrize("name", SOLVERS)
def test_a_solver_fits_resumes_and_stays_on_its_device(solving_on, name):
    t = torch.linspace(0, 4, 40, device=solving_on)
    y = decay([3.0, 1.5, 0.5], t) + 1e-3 * (7 * t).sin()
    params = torch.ones(3, device=solving_on, requires_grad=True)

    def closure():
        if name.startswith("LM"):
            return decay(params, t) - y if name != "LM by rows" else PerRow(lambda t, y: decay(params, t) - y, t, y)
        params.grad = None
        loss = (decay(params, t) - y).square().sum()
        loss.backward()
        return loss

    first = SOLVERS[name]([params], max_iter=2)
    first.step(closure)
    solver = SOLVERS[name]([params])
    solver.load_state_dict(first.state_dict())
    solver.param_groups[0].update(max_iter=200, max_eval=1000)
    solver.step(closure)
    assert params.tolist() == pytest.approx([3, 1.5, 0.5], abs=2e-3)
    if name.startswith("LM"):
        assert 1e-5 < solver.covariance().diagonal().sqrt().max() < 1e-3


@pytest.mark.parametrize(("width", "rows"), [(8, 64), (100, 16), (100, 320)], ids=["QR", "few rows", "Gram"])
def test_levenberg_marquardt_trains_a_network_in_a_step(solving_on, width, rows):
    model = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1)).to(solving_on)
    x = torch.linspace(-2, 2, rows, device=solving_on)[:, None]
    solver = LevenbergMarquardt(model.parameters(), max_iter=3)
    step = TrainStep(model, solver, lambda m, x, y: PerRow(lambda x, y: m(x) - y, x, y))
    reports = [step(x, y) for y in (x.sin(), x * math.nan, x.sin(), x.sin())]
    assert [bool(report.skipped) for report in reports] == [False, True, False, False]
    assert reports[-1].loss < reports[0].loss / 100


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name.startswith(("Adan", "our", "surestep", "SGD"))])
def test_all_of_a_steps_methods_need_no_float64(like_mps, name, tmp_path):
    options = {"loss_scale": surestep.AdaptiveScale(4), "spike_threshold": "auto", "local_norm": True, "ema": 0.5}
    make = functools.partial(build, name, max_grad_norm=1.0, rollback=True, log=tmp_path / "log", **options)
    step = make()
    data = batches(3)
    with told() as found:
        causes = [step(x * factor, y).cause for (x, y), factor in zip(data, (1, math.nan, 1), strict=True)]
        assert causes == [None, "loss", None]
        assert (step.explain().bad_input, step.audit(*data[0])) == (True, [])
        step.save(tmp_path / "checkpoint")
        resumed = make(seed=1)
        resumed.load(tmp_path / "checkpoint")
        assert resumed.evaluate(data) == step.evaluate(data)
    assert found == []
