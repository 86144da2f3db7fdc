import copy
import json
import math
import os
import shutil
import signal
import time

import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

from surestep import AdamW, Guard, Run
from surestep.checkpoint import checked_file
from surestep.cli import main
from tests.support.runs import Augmented, finish, kept, start, train
from tests.support.steps import batches, mse, network
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CURVE = [None, 5.0, 4.0, 4.5, 3.0, math.nan, 3.0, 3.5, 1.0, 2.0, 2.0, 2.0, 2.0]


def on_the_curve(folder, leave_at=None, loader="shuffled", **options):
    """Validate every second step. Return the run, the steps of its validations, and the weights at each."""
    step, data = start(loader)
    seen = {}

    def validate():
        seen[step.steps] = copy.deepcopy(step.state_dict()["model"])
        return torch.tensor(CURVE[step.steps // 2])

    run = Run(step, data, folder, **{"steps": 24, "progress": False, "validate_every": 2, **options}, validate=validate)
    for batch in run:
        step(*batch)
        if step.steps == leave_at:
            break
    return run, step, seen


def exported(path, *options):
    output = path.with_name("exported.safetensors")
    assert main(["export", str(path), str(output), *options]) == 0
    return dict(sorted(safetensors.torch.load_file(output).items()))


def test_it_keeps_the_best_and_stops_early(tmp_path):
    run, step, seen = on_the_curve(tmp_path, patience=3, keep=1, save_every=1)
    assert (run.best, step.steps, list(seen), kept(tmp_path)) == ((8, 3.0), 14, [2, 4, 6, 8, 10, 12, 14], ["14"])
    assert_identical(exported(tmp_path / "best"), dict(sorted(seen[8].items())))
    run, step, seen = on_the_curve(tmp_path, patience=3)
    assert (run.best, step.steps, seen) == ((8, 3.0), 14, {})
    run, step, _ = on_the_curve(tmp_path, patience=4)
    assert (run.best, step.steps) == ((16, 1.0), 24)


def test_all_of_that_resumes(tmp_path):
    whole, whole_step, _ = on_the_curve(tmp_path / "whole", patience=3)
    validated = []
    for leave_at in (3, 4, 8, 9, 12, None):
        run, step, seen = on_the_curve(tmp_path / "parts", leave_at, patience=3)
        validated += seen
    assert (run.best, step.steps, validated) == (whole.best, 14, [2, 4, 6, 8, 10, 12, 14])
    assert_identical(step.state_dict()["model"], whole_step.state_dict()["model"])
    assert_identical(exported(tmp_path / "parts/best"), exported(tmp_path / "whole/best"))


@pytest.mark.parametrize("loader", ["shuffled", "stream", "list"])
def test_a_kill_after_a_new_best_resumes_from_it(tmp_path, loader):
    def run(folder, epochs):
        step, data = start(loader)
        finish(Run(step, data, folder, epochs=epochs, validate=lambda: abs(step.steps - 10), progress=False), step)
        return step.steps, step.state_dict()["model"]

    whole = run(tmp_path / "whole", 3)
    (tmp_path / "killed").mkdir()
    shutil.copy(tmp_path / "whole/best", tmp_path / "killed")
    assert run(tmp_path / "killed", 0)[0] == 10
    assert_identical(run(tmp_path / "killed", 3), whole)


@pytest.mark.parametrize("loader", ["shuffled", "stream"])
@pytest.mark.parametrize(
    ("limits", "expected"), [({"epochs": 3}, [5, 10, 15]), ({"steps": 12}, [5, 10]), ({"steps": 3}, [3])]
)
def test_it_runs_after_each_epoch_and_changes_no_bit_of_training(tmp_path, loader, limits, expected):
    step, data = start(loader)
    (model,) = step._training.modules
    seen = []

    def validate():
        seen.append((step.steps, model[3].training))
        return step.evaluate(DataLoader(Augmented(), 10, shuffle=True))

    run = finish(Run(step, data, tmp_path, validate=validate, progress=False, **limits), step)
    assert (seen, run.best[0] in expected) == ([(at, False) for at in expected], True)
    assert_identical((step.steps, step.state_dict()["model"]), train(tmp_path / "without", loader, **limits))


def test_a_guard_may_validate_with_gradients(tmp_path):
    def run(folder, validates):
        model = network(0.3)
        guard = Guard(model, AdamW(model.parameters()))
        options = {"validate": lambda: mse(model, *batches(1)[0]), "validate_every": 1} if validates else {}
        for x, y in Run(guard, batches(4), tmp_path / folder, progress=False, **options):
            guard.backward(mse(model, x, y))
            guard.step()
        return model.state_dict()

    assert_identical(run("with", True), run("without", False))


def test_the_figures_are_in_the_log_and_the_report(tmp_path, capsys):
    step, data = start("list", log=tmp_path / "log")
    validate = lambda: {"loss": 1 / step.steps, "accuracy": torch.tensor(0.5)}  # noqa: E731
    finish(Run(step, data, tmp_path, epochs=2, validate=validate), step)
    rows = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [(row["step"], row["record"]) for row in rows if "record" in row] == [
        (5, {"val_loss": 0.2, "val_accuracy": 0.5}),
        (10, {"val_loss": 0.1, "val_accuracy": 0.5}),
    ]
    assert "step 10, validation loss 0.1, the best so far" in capsys.readouterr().err
    assert (main(["report", str(tmp_path / "log")]), "val_loss" in capsys.readouterr().out) == (0, True)


def test_the_export_of_the_best_has_the_weights_that_were_validated(tmp_path):
    step, data = start("list", ema=0.9)

    def validate():
        with step.averaged():
            return step.evaluate(data)["loss"]

    run = finish(Run(step, data, tmp_path, epochs=3, validate=validate, progress=False), step)
    (model,) = step._training.modules
    model.load_state_dict(exported(tmp_path / "best"))
    assert step.evaluate(data)["loss"] == run.best[1]
    model.load_state_dict(exported(tmp_path / "best", "--no-average"))
    assert step.evaluate(data)["loss"] != run.best[1]


def test_a_signal_ends_a_validation_which_the_resumed_run_repeats(tmp_path):
    step, data = start("list")
    with pytest.raises(SystemExit, match="143"):
        finish(Run(step, data, tmp_path, epochs=2, validate=lambda: os.kill(os.getpid(), signal.SIGTERM)), step)
    step, data = start("list")
    run = finish(Run(step, data, tmp_path, epochs=2, validate=lambda: step.steps), step)
    assert (run.best, kept(tmp_path)) == ((5, 5.0), ["10", "5"])


def test_a_best_of_the_users_own_is_not_replaced(tmp_path):
    step, data = start("list")
    step.save(tmp_path / "best", extras="mine")
    with pytest.raises(FileExistsError, match="not written by a Run"):
        finish(Run(step, data, tmp_path, validate=lambda: 1.0), step)
    assert (step.steps, step.load(tmp_path / "best")) == (0, "mine")


def test_nor_is_one_that_the_loop_writes(tmp_path):
    step, data = start("list")
    with pytest.raises(FileExistsError, match="not written by a Run"):
        for batch in Run(step, data, tmp_path, validate=lambda: 1.0):
            step(*batch)
            step.save(tmp_path / "best", extras="mine")
    assert (kept(tmp_path), step.load(tmp_path / "best")) == (["5"], "mine")


def test_going_back_to_the_best_waits_for_its_write_and_costs_no_patience(tmp_path, monkeypatch):
    monkeypatch.setattr(checked_file, "sync_folder", lambda _: time.sleep(0.05))
    step, data = start("list")
    seen = []
    run = Run(step, data, tmp_path, steps=6, validate=lambda: seen.append(step.steps) or -len(seen), validate_every=2)
    for number, batch in enumerate(run):
        step(*batch)
        if number == 4:
            step.load(tmp_path / "best")
            assert step.steps == 4
    assert seen == [2, 4, 6]


def test_a_zip_that_ends_with_the_run_validates(tmp_path):
    step, data = start("list")
    run = Run(step, data, tmp_path, steps=4, validate=lambda: -step.steps, validate_every=2, progress=False)
    for _, batch in zip(range(4), run, strict=False):
        step(*batch)
    assert (run.best, torch.load(tmp_path / "best")["counters"]["steps"]) == ((4, -4.0), 4)


def test_a_generator_that_both_loaders_share_is_put_back(tmp_path):
    step, data = start("own generator")
    held_out = DataLoader(Augmented(), 10, shuffle=True, generator=data.generator)
    finish(Run(step, data, tmp_path, epochs=2, validate=lambda: step.evaluate(held_out), progress=False), step)
    assert_identical(step.state_dict()["model"], train(tmp_path / "without", "own generator", epochs=2)[1])


def test_a_truncated_best_is_passed_over(tmp_path):
    on_the_curve(tmp_path, steps=10)
    (tmp_path / "best").write_bytes((tmp_path / "best").read_bytes()[:999])
    with pytest.warns(UserWarning, match="best is damaged"):
        assert on_the_curve(tmp_path, steps=14)[0].best == (12, 3.0)


def test_a_best_that_is_gone_is_forgotten(tmp_path):
    on_the_curve(tmp_path, steps=10)
    (tmp_path / "best").unlink()
    assert on_the_curve(tmp_path, steps=14)[0].best == (12, 3.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validate": 1}, "validate must be a function"),
        ({"patience": 2}, "patience needs a validation"),
        ({"validate": float, "validate_every": 0}, "validate_every"),
        ({"validate": lambda: None}, "returned None"),
        ({"validate": lambda: {"accuracy": 1}}, 'no "loss"'),
        ({"validate": lambda: torch.ones(2)}, r"shape \(2,\)"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(tmp_path, options, message):
    step, data = start("list")
    with pytest.raises((TypeError, ValueError), match=message):
        finish(Run(step, data, tmp_path, progress=False, **options), step)
    assert kept(tmp_path) == ([str(step.steps)] if step.steps else [])
