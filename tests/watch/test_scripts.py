"""`surestep watch` on plain scripts. Most are one loop, with a mistake or a variation written into it."""

import gc
import json
import os
import re
import subprocess
import sys
import textwrap
import warnings
from typing import NamedTuple

import pytest
import torch

from surestep.cli import main
from surestep.watch import gradients
from tests.support.cuda import host_waits
from tests.support.launch import environment
from tests.support.manual import ROOT

LOOP = """
import hashlib, math, sys
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
x = torch.randn(80, 4)
data = TensorDataset(x, (x.sum(1) > 0).long())
loader = DataLoader(data, 8)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
scaler = torch.amp.GradScaler("cpu", 2.0**10)
for epoch in range(3):
    model.train()
    for index, (inputs, labels) in enumerate(loader):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    scheduler.step()
    model.eval()
    with torch.no_grad():
        print(F.cross_entropy(model(x), data.tensors[1]).item())
state = [*model.state_dict().values(), *(v for s in optimizer.state.values() for v in s.values()), torch.rand(1)]
print(hashlib.sha1(repr([v.tolist() for v in state if torch.is_tensor(v)]).encode()).hexdigest())
"""
STEP = """optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()"""
ZERO = "optimizer.zero_grad()"
BACKWARD = "loss.backward()"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.5)"
UPDATE = "optimizer.step()"
ADAM = "torch.optim.AdamW(model.parameters(), 0.01)"
CLOSURE = """def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            return loss
        optimizer.step(closure)"""
LBFGS = {STEP: CLOSURE, ADAM: "torch.optim.LBFGS(model.parameters(), 0.01, max_iter=2)"}
SCALED = {BACKWARD: "scaler.scale(loss).backward()", UPDATE: "scaler.step(optimizer); scaler.update()"}
UNSCALED = SCALED | {CLIP: f"scaler.unscale_(optimizer); {CLIP}"}
SAMPLER = {"DataLoader(data, 8)": "DataLoader(data, 8, sampler=DistributedSampler(data, 1, 0))"}
ONE_CYCLE = {"StepLR(optimizer, 1, 0.7)": "OneCycleLR(optimizer, 0.01, 30)"}
LOOKAHEAD = {
    f"optimizer = {ADAM}": f"""
class Outer(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {{}})
        self.inner = inner
    def step(self):
        self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
        self.inner.param_groups[0]["betas"] = 0.9 - self.param_groups[0]["calls"] / 100, 0.99
        self.inner.step()
optimizer = Outer({ADAM})"""
}


def edited(changes, source=LOOP):
    for old, new in changes.items():
        assert old in source
        source = source.replace(old, new)
    return source


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def findings(self):
        assert "fault of its own" not in self.err
        return re.findall(r"^surestep: (\w+) at train.py, line (\d+)$", self.err, re.MULTILINE)


@pytest.fixture
def watch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    gc.collect()
    gc.freeze()  # Or watch would search all that the other tests have imported.

    def run(source, *options, arguments=()):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            return Outcome(main(["watch", *options, "train.py", *arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def plain(capsys):
    def run(source):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            exec(source, {})
        return capsys.readouterr().out

    return run


HEALTHY = {
    "plain": {},
    "zeros in place": {ZERO: "optimizer.zero_grad(set_to_none=False)"},
    "zeros through data": {ZERO: "[p.grad.data.zero_() for p in model.parameters() if p.grad is not None]"},
    "clearing last": {ZERO: "pass", UPDATE: f"{UPDATE}; model.zero_grad()"},
    "accumulation": {ZERO: "pass", UPDATE: f"index % 2 and ({UPDATE}, {ZERO})"},
    "gradients by hand": {
        ZERO: "params = list(model.parameters())",
        BACKWARD: "[setattr(p, 'grad', g) for p, g in zip(params, torch.autograd.grad(loss, params))]",
    },
    "a closure": {STEP: CLOSURE},
    "L-BFGS": LBFGS,
    "a scaler that overflows": UNSCALED | {CLIP: "model[0].bias.grad *= math.inf if index == 2 else 1"},
    "a fused optimizer under a scaler": SCALED | {CLIP: "pass", "0.01)": "0.01, fused=True)"},
    "an optimizer inside another": LOOKAHEAD,
    "a sampler with its epoch": SAMPLER | {"model.train()": "model.train(); loader.sampler.set_epoch(epoch)"},
    "targets in training mode": {"labels)\n": "torch.no_grad()(model)(inputs).argmax(1))\n"},
    "an attack": {
        ZERO: "inputs.requires_grad_(); model(inputs).sum().backward(); inputs = (inputs + inputs.grad / 9).detach(); "
        + ZERO
    },
    "a second optimizer that is never used": {"for epoch": "spare = torch.optim.LBFGS(model.parameters())\nfor epoch"},
    "dropout that is turned on to sample": {"model.eval()": "model.eval(); model[3].train()"},
    "a one-cycle schedule": ONE_CYCLE | {UPDATE: f"{UPDATE}; scheduler.step()", "    scheduler.step()\n": ""},
    "dropout that is sampled": {
        "nn.BatchNorm1d(8)": "nn.Identity()",
        "model.eval()": "[torch.no_grad()(model)(x) for _ in range(5)]; model.eval()",
    },
    "pseudo-labels that are not sure yet": {
        ZERO: f"assert not (torch.no_grad()(model)(inputs) > 99).any(); {ZERO}",
    },
    "a plateau that has ended the run": {
        "StepLR(optimizer, 1, 0.7)": "ReduceLROnPlateau(optimizer, 'min', 1e-5, 0)",
        "scheduler.step()": "scheduler.step(1.0)",
        "range(3)": "range(6)",
    },
    "a first pass in a block for another device": {
        "for epoch": "with torch.device('meta'): nn.Linear(1, 1)(torch.ones(1))\nfor epoch"
    },
    "a parameter that is swapped": {
        "state = [": "torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(8)))\nstate = ["
    },
    "statistics that are fitted again": {"state = [": "torch.optim.swa_utils.update_bn(loader, model)\nstate = ["},
    "gradients that the script combines": {
        STEP: "[(optimizer.zero_grad(), model(inputs).sum().backward()) for _ in 'ab']; model[0].bias.grad /= 2; "
        + UPDATE
    },
    "a compiled model": {"optimizer = ": "model = torch.compile(model, backend='eager')\noptimizer = "},
    "a step of ours": {
        STEP: "step(inputs, labels)",
        "for epoch": "import surestep\nstep = surestep.TrainStep(model, optimizer, "
        "lambda m, x, y: F.cross_entropy(m(x), y))\nfor epoch",
    },
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_has_the_same_output_and_no_finding(name, watch, plain):
    source = edited(HEALTHY[name])
    expected = plain(source)
    for options in [["--strict"], ["--guard", "--log", "log.jsonl"]][: 1 if "overflows" in name else 2]:
        outcome = watch(source, *options)
        assert (outcome.status, outcome.out, outcome.findings) == (0, expected, []), outcome.err
        assert re.search(r"no findings\n  \w+ at train.py, line \d+: (60|30|15) steps", outcome.err)


# The changes, the finding, and a part of the line that it must name.
MISTAKES = {
    "no zero_grad": ({ZERO: "pass"}, "stale_gradient", BACKWARD),
    "no zero_grad in a closure": (LBFGS | {ZERO: "pass"}, "stale_gradient", BACKWARD),
    "zero_grad of one layer": ({ZERO: "model[0].zero_grad()"}, "stale_gradient", BACKWARD),
    "no zero_grad while accumulating": (
        {ZERO: "pass", UPDATE: f"index == 9 and {UPDATE}", CLIP: "pass"},
        "stale_gradient",
        BACKWARD,
    ),
    "neither eval nor no_grad": (
        {"model.eval()": "[model(each) for each, _ in loader]; model.eval()"},
        "train_mode",
        "model(each)",
    ),
    "zero_grad before the step": ({CLIP: ZERO}, "no_gradient", UPDATE),
    "zero_grad while accumulating": ({UPDATE: f"index % 2 and {UPDATE}"}, "cleared_gradient", BACKWARD),
    "no backward": ({BACKWARD: "pass"}, "no_gradient", UPDATE),
    "no step": ({UPDATE: "pass"}, "never_stepped", BACKWARD),
    "two steps": ({UPDATE: f"{UPDATE}; {UPDATE}"}, "optimizer_twice", UPDATE),
    "no scheduler step": ({"scheduler.step()": "pass"}, "never_stepped", UPDATE),
    "a schedule in steps, stepped by epoch": (ONE_CYCLE, "never_stepped", UPDATE),
    "a new optimizer each step": ({ZERO: f"optimizer = {ADAM}; {ZERO}"}, "new_optimizer", BACKWARD),
    "another model's optimizer": (
        {"for epoch": "model = __import__('copy').deepcopy(model)\nfor epoch"},
        "no_gradient",
        UPDATE,
    ),
    "a backbone left out": ({ADAM: "torch.optim.SGD(model[4].parameters(), 0.1)"}, "untrained_parameter", BACKWARD),
    "clipping first": ({CLIP: "pass", BACKWARD: f"{CLIP}; {BACKWARD}"}, "misplaced_clip", CLIP),
    "clipping last": ({CLIP: "pass", UPDATE: f"{UPDATE}; {CLIP}"}, "misplaced_clip", CLIP),
    "clipping scaled gradients": (SCALED, "misplaced_clip", CLIP),
    "no eval": ({"model.eval()": "pass"}, "train_mode", "print(F.cross"),
    "dropout that forward builds": (
        {"nn.Dropout(0.1)": "type('D', (nn.Module,), {'forward': lambda _, x: nn.Dropout()(x)})()"},
        "train_mode",
        "nn.Dropout()",
    ),
    "no train": ({"model.train()": "pass"}, "eval_mode", UPDATE),
    "a softmax": ({"model(inputs)": "model(inputs).softmax(1)"}, "loss_input", "softmax"),
    "one batch": (
        {ZERO: f"inputs, labels = next(iter(loader)); {ZERO}", "enumerate(loader)": "enumerate(zip(x[:9], x))"},
        "stale_batch",
        "next(",
    ),
    "no set_epoch": (SAMPLER, "stale_batch", "enumerate(loader)"),
    "a tiny rate": ({"0.01)": "1e-12)", "0.7": "1.0"}, "stuck_weights", UPDATE),
    "a rate of zero": ({"0.01)": "0.0)"}, "zero_lr", UPDATE),
    "no train, in a short run": ({"model.train()": "pass", "range(3)": "range(2)"}, "eval_mode", UPDATE),
    "a huge rate": ({"0.01)": "50.0, weight_decay=0)", "0.7": "1.0"}, "risen_loss", UPDATE),
    "a NaN": ({ZERO: f"inputs[0, 0] = math.nan if index == 4 else 0; {ZERO}"}, "non_finite", BACKWARD),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_told_with_its_line(name, watch, plain):
    changes, check, words = MISTAKES[name]
    source = edited(changes)
    outcome = watch(source, "--strict")
    lines = source.splitlines()
    assert [(found, words in lines[int(line) - 1]) for found, line in outcome.findings] == [(check, True)], outcome.err
    assert (outcome.status, outcome.out) == (1, plain(source))


def test_a_finding_fails_only_a_strict_run_and_can_be_ignored(watch):
    source = edited({ZERO: "pass"})
    assert watch(source).status == 0
    assert watch(source, "--strict", "--ignore", "stale_gradient").status == 0
    assert watch(source + "sys.exit(7)", "--strict").status == 7


PARTS = """
import copy, torch
from torch import nn
torch.manual_seed(0)
parts = nn.ModuleDict({"first": nn.Linear(3, 3), "second": nn.Linear(3, 3)})
optimizer = torch.optim.Adam(parts.parameters())
for _ in range(5):
    x = torch.randn(8, 3)
    with torch.no_grad():
        fixed = parts.second(x)
    optimizer.zero_grad()
    (parts.first(x + 1) - fixed).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("", [("never_a_gradient", "10")]),
        ("parts.second.eval(); ", []),
        ("parts['second'] = copy.deepcopy(parts.first); ", []),
    ],
)
def test_a_part_without_gradients_may_be_a_teacher_or_a_target(change, expected, watch):
    assert watch(edited({"optimizer = ": f"{change}optimizer = "}, PARTS)).findings == expected


@pytest.mark.parametrize(
    ("start", "expected"), [("pass", ["untrained_parameter"]), ("[p.data.normal_() for p in first.parameters()]", [])]
)
def test_an_encoder_outside_the_optimizer_must_have_been_trained(start, expected, watch):
    source = f"""
        import torch
        first, head = torch.nn.Linear(3, 8), torch.nn.Linear(8, 1)
        torch.nn.init.orthogonal_(first.weight, 2), torch.nn.init.zeros_(first.bias)
        {start}
        optimizers = [torch.optim.SGD(head.parameters(), 0.01), torch.optim.Adam(head.parameters())]
        for optimizer in optimizers * 4:
            optimizer.zero_grad()
            head(first(torch.randn(8, 3))).square().mean().backward()
            optimizer.step()
    """
    assert [name for name, _ in watch(source).findings] == expected


def test_workers_that_repeat_a_stream_are_told_at_once(watch):
    stream = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(data)
loader = DataLoader(Stream(), 40, num_workers=2)"""
    source = edited({"loader = DataLoader(data, 8)": stream, "range(3)": "range(1)"})
    assert [name for name, _ in watch(source).findings] == ["stale_batch"]


def test_berts_pooler_may_go_unused(watch):
    source = """
        import torch, transformers
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
        model = transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randint(8, (2, 5))).last_hidden_state[..., 0].mean().backward()
            optimizer.step()
            histograms = [param.detach().numpy() for param in model.parameters()]
        print(model.pooler.dense.weight.grad)
    """
    outcome = watch(source)
    assert (outcome.out, outcome.findings) == ("None\n", [])


def test_the_readme_has_its_real_output(watch):
    (shown,) = re.findall(r"\$ surestep watch .*?\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    outcome = watch((ROOT / "examples" / "two_mistakes.py").read_text())
    assert outcome.err.replace("train.py", "two_mistakes.py").split() == shown.split()


def test_an_installed_command_is_found_on_the_path(watch, tmp_path, monkeypatch, capsys):
    command = tmp_path / "bin" / "fit"
    command.parent.mkdir()
    command.write_text(f"#!{sys.executable}\nprint('fitted')")
    command.chmod(0o755)
    monkeypatch.setenv("PATH", str(command.parent))
    assert (main(["watch", "fit"]), capsys.readouterr().out) == (0, "fitted\n")


GAN = """
import torch
from torch import nn
maker = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
for_maker, for_critic = (torch.optim.Adam(each.parameters()) for each in (maker, critic))
for step in range(30):
    fake = maker(torch.randn(8, 2))
    for_critic.zero_grad()
    critic(fake.detach()).mean().backward()
    (-critic(torch.randn(8, 2)).mean()).backward()
    for_critic.step()
    for_maker.zero_grad()
    (-critic(fake).mean()).backward()
    for_maker.step()
    with torch.no_grad():
        samples = maker(torch.ones(4, 2))
"""


def test_a_gan_has_a_log_for_each_optimizer_and_its_mistakes_are_told(watch, tmp_path):
    assert watch(GAN, "--log", "gan.jsonl").findings == []
    assert [len((tmp_path / name).read_text().splitlines()) for name in ("gan.jsonl", "gan.2.jsonl")] == [30, 30]
    late = {"    for_critic.zero_grad()\n": "", "for_critic.step()": "for_critic.step(); for_critic.zero_grad()"}
    assert [name for name, _ in watch(edited(late, GAN)).findings] == ["foreign_gradient"]


@pytest.mark.parametrize("bad", [0, 4])
@pytest.mark.parametrize(
    "changes",
    [{}, {STEP: CLOSURE}, LBFGS, LOOKAHEAD, UNSCALED | {"2.0**10": "1.0, backoff_factor=1 - 1e-12"}],
    ids=["plain", "closure", "L-BFGS", "nested", "scaler"],
)
def test_a_guarded_step_that_is_not_finite_is_as_if_left_out(changes, bad, watch, plain, target):
    source = edited(changes | {"nn.Dropout(0.1)": "nn.Identity()", "range(3)": "range(1)"})
    source = edited(
        {"x = torch.randn(80, 4)": f"x = torch.randn(80, 4).to('{target}')", "2))": f"2)).to('{target}')"}, source
    )
    if target == "cuda":
        source = source.replace('GradScaler("cpu"', 'GradScaler("cuda"')
    loop = "enumerate(loader):\n"
    outcome = watch(
        edited({loop: f"{loop}        inputs = inputs * (math.nan if index == {bad} else 1)\n"}, source), "--guard"
    )
    assert outcome.out == plain(edited({loop: f"{loop}        if index == {bad}: continue\n"}, source))
    assert [name for name, _ in outcome.findings] == ["non_finite"]
    assert f"Step {bad + 1} is the first" in outcome.err
    assert "1 not finite, 1 skipped" in outcome.err


@pytest.mark.parametrize(("changes", "is_skipped"), [({}, True), (LOOKAHEAD, True), ({"AdamW": "Rprop"}, False)])
def test_a_guarded_step_whose_finite_gradient_overflows_the_state_is_as_if_left_out(changes, is_skipped, watch, plain):
    source = edited(changes | {"nn.Dropout(0.1)": "nn.Identity()", "range(3)": "range(1)"})
    huge = edited({CLIP: "model[4].bias.grad[0] += 1e25 * (index == 4)"}, source)
    left_out = edited({CLIP: "pass", ZERO: f"if index == 4: continue\n        {ZERO}"}, source)
    outcome = watch(huge, "--guard")
    assert outcome.out == plain(left_out if is_skipped else huge)
    assert [name for name, _ in outcome.findings] == ["non_finite"] * is_skipped


def test_a_guarded_step_spares_the_statistics_of_a_frozen_backbone(watch):
    changes = {
        "optimizer = ": "backbone = nn.BatchNorm1d(4).requires_grad_(False)\noptimizer = ",
        "model(inputs)": "model(backbone(inputs * (math.nan if index == 4 else 1)))",
        "range(3)": "range(1)",
    }
    ending = "print(backbone.num_batches_tracked.item(), backbone.running_var.isfinite().all().item())"
    assert watch(edited(changes) + ending, "--guard").out.endswith("9 True\n")


def test_a_square_image_may_be_fitted_by_a_row_and_a_column(watch):
    source = """
        import torch
        rates, grid, image = torch.ones(2, requires_grad=True), torch.arange(8.0), torch.rand(8, 8)
        optimizer = torch.optim.SGD([rates], 0.01)
        for _ in range(4):
            optimizer.zero_grad()
            ((rates[0] * grid.view(-1, 1)).sin() * (rates[1] * grid).cos() - image).square().mean().backward()
            optimizer.step()
    """
    assert watch(source).findings == []


def test_tensors_may_be_replaced_and_stages_may_have_optimizers_of_their_own(watch):
    source = """
        import torch
        points = torch.zeros(2, requires_grad=True)
        for steps in (200, 200, 25):
            optimizer = torch.optim.SGD([points], 1e-4, 0.5)
            for step in range(steps):
                if steps == 25 and step == 9:
                    points = optimizer.param_groups[0]["params"][0] = torch.zeros(3, requires_grad=True)
                optimizer.zero_grad()
                points.sum().backward()
                optimizer.step()
    """
    assert watch(source).findings == []


def test_a_gpu_is_read_one_step_late(watch, gpu):
    source = """
        import torch
        model = torch.nn.Linear(3, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(30):
            torch.nn.functional.nll_loss(model(torch.randn(8, 3)), torch.randint(2, (8,))).backward()
            optimizer.step()
    """
    with host_waits() as waits:
        outcome = watch(source, "--log", "log.jsonl")
    assert sorted(name for name, _ in outcome.findings) == ["loss_input", "stale_gradient"]
    assert waits.count("event") == 30
    assert len(waits) <= 33  # The others are at the run's beginning and end.


def test_the_log_has_the_scripts_own_numbers(watch, tmp_path, capsys):
    changes = UNSCALED | {CLIP: f"scaler.unscale_(optimizer); print('step', loss.item(), {CLIP}.item())"}
    outcome = watch(edited(changes | {"scheduler.step()": "pass"}), "--log", "log.jsonl")
    printed = [[float(value) for value in line.split()[1:]] for line in outcome.out.splitlines() if "step" in line]
    *rows, last = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert [[row["loss"], row["grad_norm"]] for row in rows] == printed
    assert {(row["max_grad_norm"], row["loss_scale"]) for row in rows} == {(0.5, 1024)}
    total = sum(layer["grad_norm"] ** 2 for layer in rows[0]["layers"].values()) ** 0.5
    assert total == pytest.approx(printed[0][1], rel=1e-3)
    assert rows[24]["clipped_share"] == pytest.approx(sum(norm > 0.5 for _, norm in printed[1:25]) / 24, abs=1e-4)
    assert last["warnings"][0]["check"] == "never_stepped"
    assert main(["report", "log.jsonl"]) == 0
    assert "never_stepped at step 30" in capsys.readouterr().out


def test_a_fault_of_ours_ends_only_the_watch(watch, plain, monkeypatch):
    monkeypatch.setattr(gradients.GradientHistory, "note_use", lambda *_, **__: 1 / 0)
    before = torch.Tensor.backward, torch.nn.utils.clip_grad_norm_
    outcome = watch(LOOP, "--guard")
    assert (outcome.status, outcome.out) == (0, plain(LOOP))
    assert outcome.err.count("fault of its own") == 1
    assert (torch.Tensor.backward, torch.nn.utils.clip_grad_norm_) == before


def test_a_model_that_the_script_lets_go_of_is_freed_and_judged(watch):
    source = """
        import torch, weakref
        def fit():
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), 1e-12)
            for _ in range(20):
                optimizer.zero_grad()
                model(torch.ones(2)).sum().backward()
                optimizer.step()
            return weakref.ref(model)
        first = fit()
        torch.nn.Linear(2, 1)
        print(first())
    """
    outcome = watch(source)
    assert (outcome.out, [name for name, _ in outcome.findings]) == ("None\n", ["stuck_weights"])


def test_names_are_escaped(watch):
    outcome = watch(
        edited({BACKWARD: "pass", "optimizer = ": "model.add_module('\\x1b[2J', nn.PReLU())\noptimizer = "})
    )
    assert ("\x1b" in outcome.err, r"\x1b[2J" in outcome.err) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give a script"),
        (["-m"], "give a script"),
        (["missing.py"], "cannot read missing.py"),
        (["-m", "missing.module"], "no module missing.module"),
        (["torchrun", "train.py"], "Put it first"),
        ([sys.executable, "train.py"], "Leave it out"),
        (["--log", ".", "train.py"], "cannot write"),
        (["--log", "train.py", "train.py"], "would write into the script"),
    ],
)
def test_bad_input_is_refused_in_one_line(arguments, words, watch, capsys):
    watch("")
    assert main(["watch", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def python(folder, *arguments):
    env = environment()
    run = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    return Outcome(run.returncode, run.stdout, run.stderr)


@pytest.mark.parametrize("program", [["tool/__main__.py"], ["-m", "tool"]])
def test_the_program_sees_what_python_would_show_it(program, tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "__main__.py").write_text(
        "import atexit, sys\n"
        "print(sys.argv, sys.path[0], __name__, __file__, __package__)\n"
        "print({'torch', 'numpy'} & set(sys.modules), '\\x1b')\n"
        "atexit.register(lambda: print(vars(sys.modules['__main__']) is globals()))\n"
        "sys.exit('stopped')\n"
    )
    arguments = [*program, "--log", "--", "-m", "--strict", "-h"]
    own = python(tmp_path, *arguments)
    watched = python(tmp_path, "-m", "surestep", "watch", *arguments)
    assert watched._replace(err=watched.err.partition("surestep: no findings")[0]) == own


def test_an_error_has_the_scripts_own_traceback(watch):
    outcome = watch(edited({BACKWARD: "(loss * torch.ones(2)).backward()"}))
    files = re.findall(r'File "(.*)", line', outcome.err)
    assert (outcome.status, files[0].endswith("train.py"), len(files) > 1) == (1, True, True)
    assert not any(f"surestep{os.sep}" in file for file in files)


RANKS_APART = """
def fit(width, wrap, call, seed):
    torch.manual_seed(0)
    model = wrap(nn.Linear(width, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(seed)
    for _ in range(4):
        optimizer.zero_grad()
        call(model)(torch.randn(4, width)).square().mean().backward()
        optimizer.step()
        torch.distributed.barrier()
fit(2, nn.parallel.DistributedDataParallel, lambda model: model, 0)
fit(3, nn.parallel.DistributedDataParallel, lambda model: model.module, rank)
fit(4, lambda model: model, lambda model: model, rank)
torch.distributed.destroy_process_group()
"""


def test_under_torchrun_all_ranks_skip_together_and_are_compared(tmp_path):
    changes = {
        "optimizer = ": "torch.distributed.init_process_group('gloo')\nrank = torch.distributed.get_rank()\n"
        "model = nn.parallel.DistributedDataParallel(model)\noptimizer = ",
        "range(3)": "range(1)",
        "model(inputs), labels)": "model(inputs.roll(rank, 1)), labels) + (math.inf if (rank, index) == (1, 3) else 0)",
    }
    ending = "open(f'rank{rank}', 'w').write(repr([p.tolist() for p in model.parameters()]))\n"
    (tmp_path / "train.py").write_text(edited(changes) + ending + RANKS_APART)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = ["-m", "--", "surestep", "watch", "--guard", "--log", "log.jsonl", "train.py"]
    outcome = python(tmp_path, *launch, "--local-addr=127.0.0.1", *command)
    assert outcome.status == 0, outcome.err
    assert (tmp_path / "rank0").read_text() == (tmp_path / "rank1").read_text()
    rows = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if row["skipped"]] == [4]
    found = re.findall(r"^surestep \(rank (\d)\): (\w+) at train.py", outcome.err, re.MULTILINE)
    expected = [("0", "no_ddp"), ("0", "non_finite"), ("0", "replica_drift"), ("0", "same_batch"), ("1", "non_finite")]
    assert sorted(found) == expected, outcome.err
    assert outcome.err.count("not finite on another rank") == 1
