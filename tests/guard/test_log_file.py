"""A log that cannot be written costs its rows, and nothing else."""

import contextlib
import errno
import json
import resource
import warnings
from pathlib import Path

import pytest

from surestep.cli.log_reader import read_log
from tests.support.steps import column, one_weight


@contextlib.contextmanager
def room_for(size):
    """The system cuts a write short at this size, and refuses the next, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [0, 1, 50])
@pytest.mark.parametrize("is_open", [False, True])
def test_training_goes_on_and_rows_resume(tmp_path, device, is_open, room):
    path = tmp_path / "run.jsonl"
    with path.open("a") as file, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        weight, step = one_weight(log=file if is_open else path)
        step(column(1))
        step.check()
        with room_for(path.stat().st_size + room):
            for _ in range(3):
                step(column(1))
                step.record(val_loss=1)
            step.check()
        step(column(1))
        step.check()
    assert weight.item() == pytest.approx(0.5)
    assert [f"Could not write the log {path}: File too large." in str(each.message) for each in told] == [True]
    steps = read_log(path).columns["step"].tolist()
    assert (steps[0], steps[-1]) == (1, 5)
    if not is_open:
        assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == ([1, 2, 5] if room else [1, 5])


def test_a_disk_that_is_full_from_the_start(tmp_path, monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "logs" / "run.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", no_space)
        _, step = one_weight(log=path)
        with pytest.warns(UserWarning, match=r"run\.jsonl: No space left"):
            step(column(1))
    step(column(1))
    assert json.loads(path.read_text())["step"] == 2


def test_a_wrong_path_is_refused_before_the_run(tmp_path):
    with pytest.raises(IsADirectoryError):
        one_weight(log=tmp_path)
