"""However the loop is left, the same command goes on with the first batch that was not trained on."""

import collections
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from surestep import AdamW, DivergenceError, Guard, Run, TrainStep
from tests.support.launch import ROOT, environment
from tests.support.runs import Augmented, finish, kept, start, stateful_loader, train
from tests.support.steps import batches, mse, network
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:'set_vital'")
WAYS = ["break before", "break after", "error before", "error inside", "error after", "signal", "signal and break"]


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


def leave(folder, loader, way, at):
    step, data = start(loader)
    for batch in Run(step, data, folder, steps=12, progress=False):
        now = way if step.steps >= at else ""
        if now == "break before":
            break
        if now == "error before":
            torch.rand(())
            fail()
        if now == "error inside":
            step._training.modules[0][-1].register_forward_hook(fail)  # After dropout and BatchNorm have run.
        if now.startswith("signal"):
            os.kill(os.getpid(), signal.SIGTERM)
        step(*batch)
        if now == "error after":
            fail()
        if now in ("break after", "signal and break"):
            break


@settings(max_examples=12)
@given(
    loader=st.sampled_from(["shuffled", "own generator", "stream", "stateful"]),
    exits=st.lists(st.tuples(st.sampled_from(WAYS[:-1]), st.integers(0, 11)), min_size=2, max_size=4),
)
def test_any_way_of_leaving_resumes_bit_for_bit(loader, exits):
    with tempfile.TemporaryDirectory() as folder:
        for way, at in exits:
            with contextlib.suppress(Failure, SystemExit):
                leave(Path(folder, "parts"), loader, way, at)
        found, expected = (train(Path(folder, name), loader, steps=12, save_every=None) for name in ("parts", "whole"))
    assert_identical(found, expected)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_saves_and_keeps_its_effect(tmp_path, way, request):
    request.addfinalizer(lambda tracer=sys.gettrace(): sys.settrace(tracer))  # noqa: B008
    expected = Failure if "error" in way else SystemExit if "signal" in way else None
    with pytest.raises(expected) if expected else contextlib.nullcontext() as caught:
        leave(tmp_path, "shuffled", way, 6)
    assert kept(tmp_path) == ["6" if "before" in way or "inside" in way else "7"]
    assert expected is not SystemExit or caught.value.code == 143
    assert_identical(train(tmp_path, steps=9, save_every=None), train(tmp_path / "whole", steps=9, save_every=None))


def test_a_zip_that_ends_first_and_an_iterator_that_is_kept(tmp_path):
    step, data = start()
    for _, batch in zip(range(4), Run(step, data, tmp_path, steps=4, progress=False), strict=False):
        step(*batch)
    assert kept(tmp_path) == ["4"]
    iterator = iter(Run(step, data, tmp_path, steps=9, progress=False))
    step(*next(iterator))
    finish(Run(step, data, tmp_path, steps=7, progress=False), step)
    assert kept(tmp_path) == ["4", "5", "7"]
    assert_identical(step.state_dict()["model"], train(tmp_path / "whole", steps=7)[1])


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_second_loop_takes_the_next_batch_even_from_a_generator(tmp_path, is_trained):
    step, _ = start()
    run = Run(step, enumerate(batches(6)), tmp_path, progress=False)
    trained = []
    for last in (2, 4, None):
        for number, batch in run:
            if number == last and not is_trained:
                break
            step(*batch)
            trained.append(number)
            if number == last:
                break
    assert (trained, step.steps) == ([*range(6)], 6)


def test_two_runs_may_take_turns_on_one_folder(tmp_path):
    step, data = start()
    runs = [Run(step, data, tmp_path, steps=9, progress=False) for _ in range(2)]
    for run in runs * 2:
        for batch in run:
            step(*batch)
            if step.steps % 2:
                break
    assert_identical((step.steps, step.state_dict()["model"]), train(tmp_path / "whole", steps=7, save_every=None))


def test_an_error_of_the_data_saves(tmp_path):
    def failing():
        yield from batches(3)
        fail()

    with pytest.raises(Failure):
        train(tmp_path, failing, steps=9, save_every=None)
    assert kept(tmp_path) == ["3"]


def test_a_signal_ends_a_wait_for_data(tmp_path):
    def stalling():
        yield from batches(3)
        threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGTERM]).start()
        time.sleep(600)

    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, stalling, steps=9, save_every=None)
    assert kept(tmp_path) == ["3"]


SCRIPT = """
    import os, signal, sys, time
    from torch.utils.data import DataLoader
    from tests.support.runs import *

    class Slow(Augmented):
        def __getitem__(self, index):
            if index == 12:
                while not os.path.exists(sys.argv[1] + "/trained"):
                    time.sleep(0.01)
                time.sleep(0.2)
                os.killpg(0, signal.SIGTERM)
                time.sleep(600)
            return super().__getitem__(index)

    step, data = start("list")
    held = iter(Run(step, data, sys.argv[1] + "/held"))
    step(*next(held))

    step, data = start(lambda: DataLoader(Slow(), 4, num_workers=1))
    for batch in Run(step, data, sys.argv[1] + "/workers"):
        step(*batch)
        if step.steps == 3:
            open(sys.argv[1] + "/trained", "w").close()
"""


def test_a_signal_to_the_workers_too_and_a_loop_that_is_open_at_exit(tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT), str(tmp_path)]
    ended = subprocess.run(command, cwd=ROOT, env=environment(), start_new_session=True, timeout=120, check=False)
    assert (ended.returncode, kept(tmp_path / "workers"), kept(tmp_path / "held")) == (143, ["3"], ["1"])


def test_a_guards_open_step_is_left_out_but_can_be_finished(tmp_path):
    def run(folder, leave_at=None):
        model = network(0.3)
        guard = Guard(model, AdamW(model.parameters()))
        for x, y in Run(guard, batches(5), tmp_path / folder, progress=False):
            guard.backward(mse(model, x, y))
            if guard.steps == leave_at:
                break
            guard.step()
        if leave_at is not None:
            guard.step()
        return model.state_dict()

    finished = run("parts", 4)
    assert kept(tmp_path / "parts") == ["4"]
    assert_identical([finished, run("parts")], [run("whole")] * 2)


def test_what_the_body_did_before_a_failed_step_is_done_again(tmp_path):
    def run(folder, fails=False):
        model = network()
        optimizer = AdamW(model[4].parameters(), 0.1)
        step = TrainStep(model, optimizer, mse, checks=None)
        for batch in Run(step, batches(5), tmp_path / folder, progress=False):
            if step.steps == 2:
                optimizer.param_groups[0]["lr"] /= 2
                optimizer.add_param_group({"params": model[0].parameters()})
                if fails:
                    fail()
            step(*batch)
        return model.state_dict()

    with pytest.raises(Failure):
        run("parts", fails=True)
    assert_identical(run("parts"), run("whole"))


def test_a_state_that_is_not_whole_is_not_saved_and_a_second_loop_goes_back(tmp_path):
    step, data = start("list")
    run = Run(step, data, tmp_path, steps=6, save_every=2, progress=False)
    with pytest.warns(UserWarning, match="left after step 3, which could not be saved.*non-finite: 4.bias"):
        for batch in run:
            step(*batch)
            if step.steps == 3:
                step.state_dict()["model"]["4.bias"].fill_(torch.nan)
                break
    assert kept(tmp_path) == ["2"]
    finish(run, step)
    assert_identical(step.state_dict()["model"], train(tmp_path / "whole", "list", steps=6)[1])


def test_half_an_iteration_of_two_guards_is_not_saved(tmp_path):
    (first, data), (second, _) = start("list"), start("list")
    with pytest.warns(UserWarning, match="left half-way"):
        for batch in Run(second, data, tmp_path, stateful={"first": first}, progress=False):
            first(*batch)
            if first.steps == 3:
                break
            second(*batch)
    assert kept(tmp_path) == []


@pytest.mark.parametrize("at", [1, 4])
def test_a_scheduler_that_has_not_followed_the_step_is_not_saved_behind_it(tmp_path, at):
    def run(folder, fails_at=None):
        step = TrainStep(model := network(), optimizer := AdamW(model.parameters(), 0.1), mse)
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for batch in Run(step, batches(6), tmp_path / folder, save_every=3, stateful={"s": halving}, progress=False):
            step(*batch)
            if step.steps == fails_at:
                fail()
            halving.step()
        return model.state_dict()

    with pytest.warns(UserWarning, match="left half-way"), pytest.raises(Failure):
        run("parts", at)
    assert_identical(run("parts"), run("whole"))


@pytest.mark.parametrize("is_before", [False, True])
def test_a_mode_that_was_meant_for_a_moment_is_not_saved(tmp_path, is_before):
    step, data = start("list")
    (model,) = step._training.modules
    with pytest.raises(Failure):
        for batch in Run(step, data, tmp_path, progress=False):
            if not (is_before and step.steps == 2):
                step(*batch)
            if step.steps == 2 and model[3].training and (not is_before or batch is data[2]):
                model[3].eval()
                model[0].requires_grad_(not is_before)
                step._training.optimizers[0].param_groups[0]["weight_decay"] *= 1 + is_before
                fail()
    assert_identical(train(tmp_path, "list"), train(tmp_path / "whole", "list"))


def test_a_stop_for_too_many_skips_saves_and_deletes_nothing(tmp_path):
    step, data = start("list", max_skips=1)
    data[2:4] = [(x * torch.nan, y) for x, y in data[2:4]]
    with pytest.raises(DivergenceError):
        finish(Run(step, data, tmp_path, save_every=2, keep=1, progress=False), step)
    assert kept(tmp_path) == ["2", "4"]


class WithExtraState(nn.Linear):
    def __init__(self, extra):
        super().__init__(3, 1)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class WithArguments(nn.Linear):
    """Like neuraloperator's models, it puts its constructor's arguments into its state dict."""

    def __init__(self):
        super().__init__(3, 1)
        self.arguments = {"modes": (4, 4), "non_linearity": nn.functional.gelu, "block": nn.Conv2d}

    def state_dict(self, *args, **kwargs):
        return super().state_dict(*args, **kwargs) | {"_metadata": self.arguments}

    def load_state_dict(self, state):
        assert state.pop("_metadata") == self.arguments
        super().load_state_dict(state)


@pytest.mark.parametrize("make", [WithArguments, lambda: WithExtraState({"activation": lambda x: x, "count": 1})])
def test_functions_in_a_state_dict_come_from_the_script(tmp_path, make):
    def run(folder, steps):
        torch.manual_seed(0)
        step = TrainStep(model := make(), AdamW(model.parameters()), mse)
        finish(Run(step, batches(4), tmp_path / folder, steps=steps, progress=False), step)
        assert callable(getattr(model, "extra", {"activation": len})["activation"])
        return model.weight

    run("parts", 2)
    assert_identical(run("parts", 4), run("whole", 4))


class OddLoader(list):
    def state_dict(self):
        return {"seen": collections.deque()}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("extra", "data", "key"),
    [
        ({"history": [1, collections.deque()]}, batches(2), r"\['model'\]\['_extra_state'\]\['history'\]\[1\]"),
        (None, OddLoader(batches(2)), r"\['loader'\]\['seen'\]"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_the_first_step(tmp_path, extra, data, key):
    step = TrainStep(model := WithExtraState(extra), AdamW(model.parameters()), mse)
    with pytest.raises(TypeError, match=f"collections.deque at .*{key}"):
        finish(Run(step, data, tmp_path, progress=False), step)
    assert step.steps == 0


def test_a_stateful_loader_is_not_replayed(tmp_path, monkeypatch):
    leave(tmp_path, "stateful", "break before", 3)
    loaded = []
    monkeypatch.setattr(
        Augmented, "__getitem__", lambda *args, get=Augmented.__getitem__: loaded.append(1) or get(*args)
    )
    train(tmp_path, stateful_loader, steps=4)
    assert len(loaded) == 4
