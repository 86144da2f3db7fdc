"""What earlier releases have stored goes on."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support.stored_run import train

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.filterwarnings("ignore:The run goes on.*it had 2 ranks")
@pytest.mark.parametrize(("sample", "best"), [("sharded_run_v1", None), ("run_v2", (2, 0.0))])
def test_a_stored_folder_continues_and_is_rotated(tmp_path, sample, best):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "stored")
    for steps in (5, 6, 7):
        run, step, counter = train(folder, steps, validates=best is not None)
    _, whole, _ = train(tmp_path / "whole", 7)
    assert (run.best, counter.count, (folder / "step-00000004").exists()) == (best, 7, False)
    found, expected = step.state_dict(), whole.state_dict()
    torch.testing.assert_close(found["model"], expected["model"])
    torch.testing.assert_close(found["optimizer"]["state"], expected["optimizer"]["state"])
    assert found["scheduler"] == expected["scheduler"]


def test_an_earlier_average_is_taken_as_fully_warmed_up(tmp_path):
    folder = shutil.copytree(SAMPLES / "sharded_run_v1", tmp_path / "stored")
    before = train(folder, 4)[1].state_dict()["average"]["2.bias"]
    with pytest.warns(UserWarning, match="it had 2 ranks"):
        state = train(folder, 5)[1].state_dict()
    torch.testing.assert_close(state["average"]["2.bias"], (before + state["model"]["2.bias"]) / 2)
