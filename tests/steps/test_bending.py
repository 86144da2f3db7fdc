"""Checkpoints that load into something other than what saved them, and their export."""

import copy
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn

from surestep import AdamW, Run, SSBroyden, TrainStep
from surestep.cli import main
from tests.clients.tiny_models import gpt2
from tests.support.steps import batches, build, mse, network
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error:The optimizer was built")
(BATCH,) = batches(1)


def adapter(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4000).requires_grad_(False), nn.Linear(4000, 1).requires_grad_(False))
    model[1].bias.requires_grad_()
    return model, TrainStep(model, AdamW(model.parameters()), mse)


def test_frozen_weights_are_left_out_and_verified(tmp_path):
    model, step = adapter()
    step(*BATCH)
    step.save(tmp_path / "small", include_frozen=False)
    step.save(tmp_path / "whole")
    assert (tmp_path / "whole").stat().st_size - (tmp_path / "small").stat().st_size > 4 * 20_000
    resumed, again = adapter()
    again.load(tmp_path / "small")
    assert_identical(resumed.state_dict(), model.state_dict())
    other, wrong = adapter()
    other[0].weight[7, 1] += 1e-6
    for only in (None, "weights"):
        with pytest.raises(ValueError, match=r"not the ones it was trained with: 0\.weight\."):
            wrong.load(tmp_path / "small", only=only)
    assert (wrong.steps, other[1].bias.item()) == (0, adapter()[0][1].bias.item())


def test_a_weight_that_was_trained_before_it_was_frozen_stays(tmp_path):
    models = [network() for _ in range(3)]
    steps = [TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), mse) for model in models]
    steps[0](*BATCH)
    for model, earlier, later in zip(models, steps, steps[1:], strict=False):
        model[0].requires_grad_(False)
        earlier.save(tmp_path / "ck", include_frozen=False)
        later.load(tmp_path / "ck")
    assert_identical(models[2].state_dict(), models[0].state_dict())


def test_the_stored_version_3_loads():
    model = nn.Linear(3, 1)
    nn.init.ones_(model.weight.requires_grad_(False))
    step = TrainStep(model, AdamW(model.parameters()), mse)
    step.load(Path(__file__).parents[1] / "samples" / "checkpoint_v3.pt")
    assert (step.steps, abs(model.bias.item())) == (1, pytest.approx(1e-3))


def test_another_phase_takes_the_weights_and_goes_on_in_the_log(tmp_path, capsys):
    def phase(make, dtype):
        model, gain = network(dtype=dtype, seed=dtype.itemsize), torch.ones((), dtype=dtype, requires_grad=True)
        optimizer = make([*model.parameters(), gain])
        return model, gain, TrainStep(model, optimizer, lambda m, x, y: mse(m, x, gain * y), log=tmp_path / "log")

    model, gain, step = phase(AdamW, torch.float32)
    for _ in range(3):
        step(*BATCH)
    step.save(tmp_path / "adam", extras=7)
    wide, wide_gain, step = phase(SSBroyden, torch.float64)
    assert (step.load(tmp_path / "adam", only="weights"), step.steps, wide_gain.item()) == (7, 0, gain.item())
    assert_identical(wide.state_dict(), model.double().state_dict())
    step.record(start=1.0)
    for _ in range(2):
        step(*(tensor.double() for tensor in BATCH))
    assert main(["report", str(tmp_path / "log")]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("5 (1 to 5)", "AdamW from step 1, SSBroyden from step 4", "1 at step 3"))
    assert "Resumed" not in printed
    with pytest.warns(UserWarning, match="beside the model"):
        build("SGD").load(tmp_path / "adam", only="weights")


def test_fused_state_follows_another_memory_format():
    def trained(layout, state=None):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 2, 2).to(memory_format=layout)
        step = TrainStep(model, torch.optim.AdamW(model.parameters(), 0.1, fused=True), lambda m, x: m(x).sin().mean())
        for _ in range(2) if state is None else [step.load_state_dict(state)]:
            saved = copy.deepcopy(step.state_dict())
            step(torch.arange(27.0).view(1, 3, 3, 3).cos())
        return model.weight, saved

    expected, state = trained(torch.contiguous_format)
    torch.testing.assert_close(trained(torch.channels_last, state)[0], expected)


@pytest.mark.parametrize("make", [AdamW, torch.optim.Adam])
def test_a_tensor_as_the_rate_stays_the_users(make):
    def scheduled():
        model, rate = network(), torch.tensor(0.5)
        optimizer = make(model.parameters(), rate)
        return rate, TrainStep(model, optimizer, mse, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))

    (_, first), (rate, second) = scheduled(), scheduled()
    first(*BATCH)
    second.load_state_dict(first.state_dict())
    assert rate == 0.25
    rate.fill_(0.125)
    assert second(*BATCH).lr == 0.125


def test_another_precision_works_and_another_rate_is_told():
    def at_rate(lr, precision="fp32"):
        optimizer = AdamW((model := network()).parameters(), lr)
        return optimizer, TrainStep(model, optimizer, mse, precision=precision)

    optimizer, step = at_rate(0.1, "fp16")
    optimizer.param_groups[0]["lr"] = 0.05  # A schedule of the user's own.
    step(*BATCH)
    (_, wider), (_, narrower) = at_rate(0.1, "bf16"), at_rate(0.1, "fp16")
    wider.load_state_dict(step.state_dict())
    narrower.load_state_dict(wider.state_dict())
    assert (wider(*BATCH).loss_scale, narrower(*BATCH).loss_scale) == (1, 65536)
    with pytest.warns(UserWarning, match=r"after step 1: lr from 0\.1 to 0\.01"):
        at_rate(0.01)[1].load_state_dict(step.state_dict())


def test_nan_in_extras_the_home_folder_and_a_private_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    step = build("SGD")
    step.save("~/ck", extras={"best": math.inf})
    (tmp_path / "ck").chmod(0o600)
    with pytest.warns(UserWarning, match="NaN in `extras`"):
        step.save("~/ck", extras={"losses": [torch.tensor(math.nan)]})
    assert ((tmp_path / "ck").stat().st_mode & 0o777, step.load("~/ck").keys()) == (0o600, {"losses"})


def test_loading_looks_at_each_key_a_few_times(monkeypatch):
    class Key(str):
        looks = 0

        def startswith(self, prefix):
            Key.looks += 1
            return super().startswith(prefix)

    def with_keys(module, state, *_):
        for key in list(state):
            state[Key(key)] = state.pop(key)

    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(200)))
    model.register_state_dict_post_hook(with_keys)
    step = TrainStep(model, AdamW(model.parameters()), mse)
    step.load_state_dict(step.state_dict())
    assert 400 <= Key.looks < 10 * 400


@pytest.mark.parametrize("average", [False, True])
def test_an_export_loads_as_a_state_dict_and_from_pretrained(tmp_path, average, capsys):
    model, offset = hf.GPT2LMHeadModel(gpt2()), torch.zeros((), requires_grad=True)
    optimizer = AdamW([*model.parameters(), offset], 0.1)
    step = TrainStep(model, optimizer, lambda m, x: m(x, labels=x).loss + offset, ema=0.5)
    for tokens in Run(step, torch.randint(32, (2, 2, 5)), tmp_path / "run"):
        step(tokens)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "model.safetensors"), *["--average"] * average]) == 0
    model.config.save_pretrained(tmp_path)
    with step.averaged() if average else torch.no_grad():
        expected, expected_offset = copy.deepcopy(model.state_dict()), offset.item()
    (fresh := hf.GPT2LMHeadModel(gpt2())).load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    for found in (fresh, hf.GPT2LMHeadModel.from_pretrained(tmp_path)):
        assert_identical(found.state_dict(), expected)
    assert [*safetensors.torch.load_file(tmp_path / "model.outside.safetensors").values()] == [expected_offset]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing out.safetensors", "no checkpoint"),
        ("text out.safetensors", "no checkpoint at all"),
        ("ck out.pt", "ends in .safetensors"),
        ("ck out.safetensors --average", "no average"),
        ("ck text/out.safetensors", "cannot write"),
    ],
)
def test_a_bad_export_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    build("SGD").save("ck")
    Path("text").write_text("words")
    assert main(["export", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert (message in line, sorted(path.name for path in tmp_path.iterdir())) == (True, ["ck", "text"])
