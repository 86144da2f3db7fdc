"""Health by layer: what a step logs of each tensor, and what `report` makes of it."""

import io
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from surestep import LBFGS, TrainStep
from surestep.cli import main
from surestep.cli.log_reader import read_log
from surestep.cli.picture import draw


def rows_of(log):
    return [json.loads(line) for line in log.getvalue().splitlines()]


def test_the_log_has_each_tensors_true_norms_at_the_looks(target):
    model = nn.ModuleDict({"big": nn.Linear(600, 400), "unused": nn.Linear(1, 1, bias=False)}).to(target)
    x = torch.randn(8, 600).to(target)

    def loss_fn(model, x):
        return model["big"](x).square().mean()

    log = io.StringIO()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, fused=True)
    step = TrainStep(model, optimizer, loss_fn, max_grad_norm=0.5, loss_scale=8.0, log=log)
    weight = model["big"].weight
    before = weight.detach().clone()
    (grad,) = torch.autograd.grad(loss_fn(model, x), weight)
    step(x)
    update = (weight - before).norm().item()
    for number in range(2, 28):
        step(x * (math.nan if number == 25 else 10 if number % 4 == 0 else 0.1))
    step.check()

    rows = rows_of(log)
    assert [row["step"] for row in rows if "layers" in row] == [1, 26]
    layers = rows[0]["layers"]
    assert list(layers) == ["big.weight", "big.bias", "unused.weight"]
    assert layers["big.weight"]["grad_norm"] == pytest.approx(grad.norm().item(), rel=1e-3)
    assert layers["big.weight"]["weight_norm"] == pytest.approx(before.norm().item(), rel=1e-3)
    assert layers["big.weight"]["update_norm"] == pytest.approx(update, rel=0.02)  # From a third of its values.
    assert (layers["unused.weight"]["grad_norm"], layers["unused.weight"]["update_norm"]) == (0, 0)
    clipped = [row["grad_norm"] > 0.5 for row in rows[1:26] if not row["skipped"]]
    assert 0 < rows[25]["clipped_share"] == round(sum(clipped) / 24, 4) < 1


def test_a_solvers_update_is_that_of_its_whole_step():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    TrainStep(model, LBFGS(model.parameters()), lambda m, x: (m(x) - 4).square().mean(), log=(log := io.StringIO()))(
        torch.ones(1, 1)
    )
    assert rows_of(log)[0]["layers"] == {"weight": {"grad_norm": 6, "weight_norm": 1, "update_norm": 3}}


def test_the_stored_sample_is_read():
    run = read_log(Path(__file__).parents[1] / "samples" / "log_v1_with_layers.jsonl")
    assert (run.layers.names, run.layers.grad_norms.tolist()) == (["weight", "bias"], [[4], [2]])
    assert run.layers.clipped_shares.tolist() == [1]
    assert [check for check, _ in run.warnings] == ["never_stepped"]


def write(path, looks):
    rows = ({"step": 1 + 24 * n, "loss": 1, "skipped": False, "layers": layers} for n, layers in enumerate(looks))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_dead_and_an_exploding_tensor_show_among_a_thousand(tmp_path, capsys):
    def look(n):
        sizes = np.random.default_rng(n).lognormal(size=1000)
        sizes[[333, 700]] = 0, 10.0**n
        names = [f"$\x1b{index}" if index == 333 else f"block{index}" for index in range(1000)]
        return {
            name: {"grad_norm": size, "weight_norm": 1, "update_norm": size / 1e3}
            for name, size in zip(names, sizes, strict=True)
        }

    log = write(tmp_path / "run.jsonl", map(look, range(6)))
    assert main(["report", str(log)]) == 0
    out = capsys.readouterr().out
    assert "exploding: tensor block700\n" in out
    assert "no gradient: tensor $\\x1b333\n" in out
    for axes in draw(read_log(log)).axes[-2:]:
        labels = [label.get_text() for label in axes.get_yticklabels() if label.get_weight() == "bold"]
        assert labels == ["block700 (exploding)", "$\\x1b333 (no gradient)"]
        (mesh,) = axes.collections
        last = mesh.norm(mesh.get_array()[:, -1])
        assert (np.flatnonzero(last < 0).tolist(), np.flatnonzero(last > 0.99).tolist()) == ([20], [42])


@pytest.mark.parametrize(
    ("layers", "status"),
    [([1], 2), ({"w": 1}, 2), ({"w": {"grad_norm": "x"}}, 2), ({"w": {}}, 0), ({"w": {"grad_norm": 1e308}}, 0)],
)
def test_odd_layers_are_refused_or_drawn(layers, status, tmp_path, capsys):
    assert main(["report", str(write(tmp_path / "run.jsonl", [layers]))]) == status
    assert ("as 'layers' on line 1" in capsys.readouterr().err) == bool(status)
