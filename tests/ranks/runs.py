"""Rollback, Run and export on several ranks."""

import contextlib
import copy
import math
import os
import signal
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

from surestep import AdamW, Guard, Run
from surestep._torch.tensors import local_shard
from surestep.checkpoint import checked_file
from surestep.cli import main
from surestep.run import agreement
from tests.ranks import common
from tests.ranks.common import language_model, text, token_loss, whole
from tests.ranks.optimizers import build
from tests.support.tensors import assert_identical


def adamw(modules):
    return AdamW(nn.ModuleList(modules).parameters(), lr=0.02)


def shards(step):
    state = step.state_dict()
    parts = [state["model"], *state["optimizer"]["state"].values(), state.get("average", {})]
    return copy.deepcopy([{key: local_shard(value) for key, value in part.items()} for part in parts])


def damage_on_one_rank_takes_all_back(how, value):
    if how.startswith("guard"):
        model = common.wrapped(language_model(), how.split()[1])
        modules, loss = [model], lambda n: token_loss(model(text(9, seed=n)[0]), text(9, seed=n)[1])[0] / 20
        step = Guard(model, adamw(modules), ema=0.5, rollback=lambda: loss(0))
        train = lambda n: (step.backward(loss(n % 2)), step.step())  # noqa: E731
    else:
        step, modules, train = build(how, adamw, ema=0.5, rollback=True)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for n in range(25):
            train(n % 2)
        good = shards(step)
        if dist.get_rank() == 1:
            local_shard(list(modules[-1].parameters())[-1]).data[0] = value
        while step.steps < 31 and not any("rollback" in str(each.message) for each in told):
            train(step.steps % 2)
        assert len(set(common.gathered(step.steps))) == 1
        assert_identical(shards(step), good)
        assert math.isfinite(float(train(0)[1].loss if how.startswith("guard") else train(0).loss))


def frozen_model():
    model = language_model(dtype=torch.float64)
    model[1].requires_grad_(False)
    return model


def a_run_stops_on_any_ranks_signal_and_resumes(how):
    def run(folder, stop_at=None, **options):
        step, modules, train = build(how, adamw, model=frozen_model(), ema=0.5)
        for n in Run(step, range(4), folder, steps=7, save_every=2, progress=False, **options):
            if step.steps == stop_at and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            train(n)
        return step, modules

    expected, folder = shards(run(f"whole-{how}")[0]), Path(f"parts-{how}")
    with pytest.raises(SystemExit, match="143"):
        run(folder, 2, include_frozen=False)
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-00000002", "step-00000003"]
    dist.barrier()
    if dist.get_rank() == 0:
        next(folder.glob("step-00000003/*/rank-1.pt")).write_bytes(b"torn")
    dist.barrier()
    with pytest.warns(UserWarning, match="resumes from step-00000002"):
        step, modules = run(folder)
    assert_identical(shards(step), expected)

    output = f"{how}-{dist.get_rank()}.safetensors"
    assert main(["export", str(folder), output]) == 0
    (exported := frozen_model()).load_state_dict(safetensors.torch.load_file(output))
    common.assert_same_weights(modules, exported, 0)
    single, (alone,), _ = build(None, lambda modules: torch.optim.SGD(modules[0].parameters()))
    single.load(folder, only="weights")
    assert_identical([whole(p) for p in alone.parameters()], [p.detach() for p in exported.parameters()])


def a_failed_write_on_one_rank_is_raised_on_all():
    step, _, train = build("ddp", adamw)
    full = mock.patch.object(checked_file, "write", side_effect=OSError("No space left on device"))
    with full if dist.get_rank() else contextlib.nullcontext(), pytest.raises(OSError, match="No space"):
        for n in Run(step, range(4), "full", steps=10**6, save_every=3, progress=False):
            train(n)
    assert len(set(common.gathered(step.steps))) == 1


def leaving_on_all_ranks_or_on_one_saves(how):
    """Each way ends on all ranks, with the step at which the next one goes on."""
    is_second = dist.get_rank() == 1

    def numbers(failing):
        for number in range(9):
            if number == failing and is_second:
                raise KeyError("no such row")
            yield number

    def run(folder, way=None, at=None):
        step, _, train = build(how, adamw)
        for n in Run(step, numbers(at if way == "data" else None), folder, progress=False):
            if way == "all before" and n == at:
                break
            train(n)
            if step.steps == at and (way == "all after" or (way == "one breaks" and is_second)):
                break
            if step.steps == at and way == "one raises" and is_second:
                raise KeyError("in the body")
        return step

    folder = Path(f"left-{how}")
    for at, way in enumerate(("all after", "all before", "one breaks", "one raises", "data"), 2):
        error = None if "all" in way or (is_second and way == "one breaks") else KeyError if is_second else RuntimeError
        with pytest.raises(error) if error else contextlib.nullcontext():
            run(folder, way, at)
        assert max(folder.glob("step-*")).name == f"step-{at:08}"
        dist.barrier()
    assert_identical(shards(run(folder)), shards(run(f"stayed-{how}")))


def a_rank_that_leaves_alone_does_not_wait_for_ever():
    step, _, train = build("ddp", adamw)
    is_second = dist.get_rank() == 1
    with (
        mock.patch.object(agreement, "_SECONDS_FOR_OTHERS", 0.2),
        pytest.warns(UserWarning, match="did not leave it too"),
        contextlib.nullcontext() if is_second else pytest.raises(RuntimeError, match="Another rank has left"),
    ):
        for n in Run(step, range(4), "left-alone", progress=False):
            train(n)
            if is_second:
                break
            while not Path("has-left").exists():
                time.sleep(0.01)
    Path("has-left").touch()
    dist.barrier()


def ranks_with_fewer_batches_end_the_run():
    step, _, train = build("ddp", adamw)
    with pytest.warns(UserWarning, match="different numbers of batches"):
        for n in Run(step, range(2 + dist.get_rank()), "uneven", progress=False):
            train(n)
    assert (step.steps, Path("uneven/step-00000002").exists()) == (2, True)


def validation_and_a_changed_script_resume(how):
    def run(folder, leave_at=None, lr=0.02):
        def make(modules):
            return AdamW([p for p in nn.ModuleList(modules).parameters() if p.dim() > 1], lr)

        def validate():
            with step.averaged():
                averages[step.steps] = copy.deepcopy([whole(param) for param in modules[0].parameters()])
            return abs(step.steps - 4) + dist.get_rank()

        step, modules, train = build(how, make, ema=0.5, checks=None)
        options = {"validate": validate, "validate_every": 2, "patience": 2, "keep": 1, "progress": False}
        for n in (looping := Run(step, range(4), folder, steps=20, **options)):
            if step.steps == 1:
                vectors = [p for p in nn.ModuleList(modules).parameters() if p.dim() == 1]
                step._training.optimizers[0].add_param_group({"params": vectors, "lr": 0.01})
            train(n)
            if step.steps == leave_at:
                break
        return looping, step, modules

    averages = {}
    _, expected, _ = run(f"validated-{how}")
    folder = Path(f"interrupted-{how}")
    run(folder, 5)
    dist.barrier()
    if dist.get_rank() == 0:
        (folder / "step-00000005" / "notes.txt").touch()
    found, step, modules = run(folder)
    assert (found.best, step.steps, os.listdir(folder / "step-00000005")) == ((4, 0.5), 8, ["notes.txt"])
    assert_identical(shards(step), shards(expected))

    output = f"best-{how}-{dist.get_rank()}.safetensors"
    assert main(["export", str(folder / "best"), output]) == 0
    exported = safetensors.torch.load_file(output)
    assert_identical(
        [exported[name] for name in step._training.names.of([*modules[0].parameters()])],
        [p.detach() for p in averages[4]],
    )
    with pytest.warns(UserWarning, match="lr from 0.02 to 0.05"):
        step = run(folder, lr=0.05)[1]
    assert [group["lr"] for group in step._training.optimizers[0].param_groups] == [0.05, 0.01]
