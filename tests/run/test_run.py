import datetime
import errno
import functools
import io
import itertools
import random
import shutil
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from surestep import AdamW, Guard, Run
from surestep.checkpoint import checked_file
from tests.support.runs import LOADERS, Augmented, kept, script, start, train
from tests.support.steps import batches, mse, network
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error:The run goes on")
UNSTORABLE = types.SimpleNamespace(state_dict=lambda: {"last": object()}, load_state_dict=None)


@pytest.mark.parametrize("loader", LOADERS)
def test_it_resumes_bit_for_bit_inside_and_between_epochs(tmp_path, loader):
    whole = train(tmp_path / "whole", loader, epochs=3)
    for leave_at in (1, 3, 6, 7, 11, 15):
        train(tmp_path / "parts", loader, leave_at, epochs=3)
    assert_identical(train(tmp_path / "parts", loader, epochs=3), whole)
    assert whole[0] == 15


@pytest.mark.parametrize("loader", ["shuffled", "own generator", "persistent workers", "stateful"])
def test_a_finished_run_does_nothing_more_unless_it_is_extended(tmp_path, loader):
    whole = train(tmp_path / "whole", loader, steps=13)
    for limits in ({}, {}, {"steps": 7}, {"steps": 7}, {"steps": 10}):
        assert train(tmp_path / "parts", loader, **limits)[0] == limits.get("steps", 5)
    assert_identical(train(tmp_path / "parts", loader, steps=13), whole)


def test_it_gives_what_a_plain_loop_does(tmp_path):
    step, data = start("distributed sampler")
    for epoch in range(2):
        data.sampler.set_epoch(epoch)
        for batch in data:
            step(*batch)
    assert_identical(train(tmp_path, "distributed sampler", epochs=2)[1], step.state_dict()["model"])
    step, data = start()
    run = Run(step, data, tmp_path / "other", steps=7, epochs=3, progress=False)
    assert [(step(*batch), run.epoch)[1] for batch in run] == [0] * 5 + [1] * 2


def test_it_tells_where_it_cannot_be_exact(tmp_path):
    def persistent():
        return DataLoader(Augmented(), 4, num_workers=1, persistent_workers=True)

    train(tmp_path, persistent, 8, epochs=2)
    with pytest.warns(UserWarning, match="next batch is another one"):
        train(tmp_path, persistent, 9, epochs=2)
    with pytest.warns(UserWarning, match="5 batches an epoch, and now has 1 and 10"):
        assert train(tmp_path, lambda: DataLoader(Augmented(), 2), epochs=2)[0] == 11


def test_signals_to_it_and_its_workers(tmp_path, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # As in the script, for the same order of sums.
    for name, at, code, newest in (("SIGTERM", 3, 143, "4"), ("SIGINT", 4, -signal.SIGINT, "5")):
        assert (script(tmp_path, name, at).wait(120), kept(tmp_path)[-1]) == (code, newest)
    assert script(tmp_path, "SIGKILL", 9).wait(120) == -signal.SIGKILL  # While step 9 is being written.
    assert_identical(train(tmp_path, "workers", steps=14), train(tmp_path / "whole", "workers", steps=14))
    assert not list(tmp_path.glob(".step*"))


def test_a_second_process_is_refused(tmp_path):
    with script(tmp_path, "wait", 1, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == "training\n"
        with pytest.raises(RuntimeError, match="Another process"):
            train(tmp_path)
    assert (first.returncode, train(tmp_path, "workers", steps=14)[0]) == (0, 14)


def test_when_it_saves_and_what_it_keeps(tmp_path):
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), threading.active_count()
    for name, options, expected in (
        ("default", {"save_every": None}, ["9"]),
        ("time", {"save_every": datetime.timedelta(0), "keep": 2}, ["8", "9"]),
        ("steps", {"save_every": 2}, ["6", "8", "9"]),
    ):
        train(tmp_path / name, steps=9, **options)
        assert kept(tmp_path / name) == expected
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), threading.active_count()) == before
    step, _ = start()
    assert (step.load(tmp_path / "steps"), step.steps) == (None, 9)


def test_a_damaged_checkpoint_gives_way_but_an_unfit_one_does_not(tmp_path):
    whole = train(tmp_path, steps=6)
    (tmp_path / "step-00000006").write_bytes(b"torn")
    with pytest.warns(UserWarning, match="step-00000006 is damaged, so the run resumes from step-00000005"):
        assert_identical(train(tmp_path, steps=6), whole)
    model = torch.nn.Linear(3, 1)
    with pytest.raises(ValueError, match="does not match"):
        list(Run(Guard(model, AdamW(model.parameters())), [0], tmp_path))
    for path in tmp_path.glob("step-*"):
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="All checkpoints"):
        train(tmp_path)


def test_training_goes_on_during_a_write_and_a_failed_one_is_raised(tmp_path, monkeypatch):
    def write(path, content, write=checked_file.write):
        if path.name.endswith("4"):
            raise OSError(errno.ENOSPC, "No space left on device")
        assert has_stepped.wait(60)
        write(path, content)

    expected, has_stepped = train(tmp_path / "two", steps=2)[1], threading.Event()
    monkeypatch.setattr(checked_file, "write", write)
    step, data = start()
    with pytest.raises(OSError, match="No space"):
        for batch in Run(step, data, tmp_path / "run", steps=50, save_every=2, keep=1):
            step(*batch)
            if step.steps == 3:
                has_stepped.set()
    assert (kept(tmp_path / "run"), step.steps <= 6) == (["2"], True)
    assert_identical(torch.load(tmp_path / "run" / "step-00000002")["model"], expected)


def test_a_guard_that_accumulates_and_the_users_objects(tmp_path):
    def run(folder, leave_at=None, **options):
        model, counter = network(0.3), torch.nn.BatchNorm1d(1)
        guard, data = Guard(model, AdamW(model.parameters())), batches(5)
        for x, y in Run(guard, data, tmp_path / folder, save_every=1, stateful={"counter": counter}, **options):
            guard.backward(mse(model, x, y))
            counter(y)
            if counter.num_batches_tracked % 2 == 0:
                guard.step()
            if counter.num_batches_tracked == leave_at:
                break
        return model.state_dict(), counter.state_dict()

    run("parts", 7, steps=6)
    assert_identical(run("parts", steps=6), run("whole", steps=6))
    with pytest.warns(UserWarning, match="no whole step"):
        run("odd", epochs=1)
    model = network()
    with pytest.raises(ValueError, match="`stateful`: counter"):
        list(Run(Guard(model, AdamW(model.parameters())), [0], tmp_path / "whole"))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress(tmp_path, monkeypatch, is_terminal):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})())
    train(tmp_path, steps=5, progress=None)
    shown = sys.stderr.getvalue()
    assert all(part in shown for part in ("step 5/5", "loss ", "steps/s", "0 skipped", " left"))
    assert ("━" in shown, "\x1b" in shown and not is_terminal) == (is_terminal, False)


def test_a_generator_serves_one_epoch(tmp_path):
    with pytest.raises(ValueError, match="no batch in epoch 1"):
        train(tmp_path / "short", lambda: iter(batches(2)), steps=3)

    def endless():
        return (random.choice(data) for data in itertools.repeat(batches(5)))

    train(tmp_path / "parts", endless, 4, steps=8)
    assert_identical(train(tmp_path / "parts", endless, steps=8), train(tmp_path / "whole", endless, steps=8))


@pytest.mark.parametrize(
    "options",
    [{"steps": -1}, {"keep": 0}, {"save_every": 0.5}, {"stateful": {"a": 1}}, {"stateful": {"a": UNSTORABLE}}],
)
def test_bad_options_are_named(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Run(*start(), tmp_path, **options)


def test_an_option_cannot_be_set_later(tmp_path):
    with pytest.raises(AttributeError, match="patience cannot be changed"):
        Run(*start(), tmp_path).patience = 3


def test_the_stored_version_1_continues(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "samples" / "run_v1.pt", tmp_path / "step-00000007")
    assert_identical(dict(train(tmp_path, "stream", steps=7)[1]), dict(torch.load(tmp_path / "step-00000007")["model"]))
    results = train(tmp_path, "stream", steps=9), train(tmp_path / "whole", "stream", steps=9)
    for _, model in results:  # A bias before BatchNorm follows the rounding of the machine that wrote the sample.
        del model["0.bias"], model["1.running_mean"]
    torch.testing.assert_close(*results)
