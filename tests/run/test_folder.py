"""A Run counts and deletes only what it wrote, and everyone agrees on the latest checkpoint."""

import shutil
import time

import pytest
import safetensors.torch
import torch

from surestep import Run
from surestep.cli import main
from tests.support.runs import finish, kept, start, train
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def latest(folder, capsys):
    """Return the step at which `load`, `export` and a resumed Run all find the folder."""
    loaded, _ = start("list")
    loaded.load(folder)
    resumed, data = start("list")
    finish(Run(resumed, data, folder, steps=0, progress=False), resumed)
    output = folder / "exported.safetensors"
    assert main(["export", str(folder), str(output)]) == 0
    assert f"of step {loaded.steps}." in capsys.readouterr().out
    weights = dict(sorted(loaded.state_dict()["model"].items()))
    assert_identical(dict(sorted(safetensors.torch.load_file(output).items())), weights)
    assert_identical(dict(sorted(resumed.state_dict()["model"].items())), weights)
    return loaded.steps


def test_the_users_own_files_are_neither_counted_nor_deleted(tmp_path, capsys):
    step, data = start("list")
    for batch in Run(step, data, tmp_path, steps=8, save_every=2, keep=2, progress=False):
        step(*batch)
        if step.steps in (1, 2):
            for name in (f"step-{step.steps}00", f"step-{step.steps:08}"):
                (tmp_path / name).mkdir()
                (tmp_path / name / "samples.txt").write_text(name)
        if step.steps in (3, 4):
            step.save(tmp_path / f"step-{step.steps}", extras="short")
            step.save(tmp_path / f"step-{step.steps:08}", extras="long")
        if step.steps == 5:
            torch.save({"weights": torch.ones(1)}, tmp_path / "step-00000099")
    assert kept(tmp_path) == sorted(["1", "100", "2", "200", "3", "3", "4", "4", "99", "6", "8"])
    assert (tmp_path / "step-00000002" / "samples.txt").read_text() == "step-00000002"
    assert start("list")[0].load(tmp_path / "step-00000004") == "long"
    assert latest(tmp_path, capsys) == 8


def test_a_backup_and_a_file_of_another_kind_stay(tmp_path, capsys):
    (tmp_path / "step-00000001").write_text("my notes")
    train(tmp_path, "list", steps=2, keep=1)
    shutil.copy(tmp_path / "step-00000002", tmp_path / "step-00000002-20240101")
    train(tmp_path, "list", steps=4, keep=1)
    assert (kept(tmp_path), latest(tmp_path, capsys)) == (["1", "2-20240101", "4"], 4)


def test_a_script_that_goes_back_before_its_loop_does_so_once(tmp_path, capsys):
    whole = train(tmp_path / "whole", steps=5)
    train(tmp_path, steps=8, save_every=2, keep=9)
    for first, limit in ((2, 3), (3, 5)):
        step, data = start()
        step.load(tmp_path / "step-00000002")
        run = Run(step, data, tmp_path, steps=limit, keep=9, progress=False)
        assert [(step.steps, step(*batch))[0] for batch in run] == [*range(first, limit)]
    assert_identical((latest(tmp_path, capsys), step.state_dict()["model"]), whole)


def test_a_name_that_is_taken_gets_a_suffix(tmp_path, capsys):
    (tmp_path / "step-00000003").mkdir()
    train(tmp_path, "list", steps=3, keep=1)
    assert (kept(tmp_path), latest(tmp_path, capsys)) == (["3", "3-2"], 3)


@pytest.mark.parametrize("clock", [time.time_ns, lambda: 0])
def test_going_back_makes_the_earlier_step_the_latest(tmp_path, capsys, monkeypatch, clock):
    train(tmp_path / "early", "list", steps=2)
    train(folder := tmp_path / "run", "list", steps=9)
    monkeypatch.setattr(time, "time_ns", clock)
    step, data = start("list")
    for number, batch in enumerate(Run(step, data, folder, steps=20, save_every=100, progress=False)):
        if number == 0:
            step.load(tmp_path / "early")
        step(*batch)
        if number == 2:
            break
    # The step after going back is saved at once, so that a kill cannot undo it.
    assert (kept(folder), latest(folder, capsys)) == (["3", "5", "9"], 5)


def test_going_back_between_two_loops(tmp_path, capsys):
    step, data = start("list")
    finish(Run(step, data, tmp_path, steps=6, save_every=2, progress=False), step)
    step.load(tmp_path / "step-00000002")
    finish(Run(step, data, tmp_path, steps=3, progress=False), step)
    assert (step.steps, latest(tmp_path, capsys)) == (3, 3)


def test_a_save_into_the_folder_itself_takes_its_place_in_the_order(tmp_path, capsys):
    whole = train(tmp_path / "whole", "list", steps=12)
    folder = tmp_path / "run"
    step, data = start("list")
    for batch in Run(step, data, folder, steps=7, progress=False):
        step(*batch)
        if step.steps == 3:
            step.save(folder)
            shutil.copytree(folder, tmp_path / "killed")
    assert latest(folder, capsys) == 7
    assert latest(tmp_path / "killed", capsys) == 3
    assert_identical(train(tmp_path / "killed", "list", steps=12), whole)

    step.load(folder)
    step.save(folder, extras="afterwards")
    assert start("list")[0].load(folder) == "afterwards"
    assert_identical(train(folder, "list", steps=12), whole)

    with pytest.warns(UserWarning, match="further along, so loading that folder gives its step 12"):
        start("list")[0].save(folder)
    assert latest(folder, capsys) == 12


@pytest.mark.parametrize("place", [0.01, 0.7])
def test_load_and_export_pass_over_a_damaged_checkpoint(tmp_path, capsys, place):
    train(tmp_path, "list", steps=4)
    content = bytearray((newest := tmp_path / "step-00000004").read_bytes())
    content[int(place * len(content))] ^= 1
    newest.write_bytes(content)
    assert main(["export", str(tmp_path), str(tmp_path / "out.safetensors")]) == 0
    printed = capsys.readouterr()
    assert ("of step 3." in printed.out, "step-00000004 is damaged" in printed.err) == (True, True)
    step, _ = start("list")
    with pytest.warns(UserWarning, match="step-00000004 is damaged"):
        step.load(tmp_path)
    assert (step.steps, newest.read_bytes()) == (3, content)
