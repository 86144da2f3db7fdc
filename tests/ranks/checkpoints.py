import copy
import errno
import math
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from surestep import DivergenceError, DynamicScale, PipelineStep, TrainStep
from surestep.checkpoint import checked_file
from tests.ranks import common
from tests.ranks.common import adan, language_model, on_model, text, token_loss, whole, wrapped
from tests.ranks.pipelines import own_stages
from tests.ranks.replicas import own_rows
from tests.support.steps import batches, mse, network
from tests.support.tensors import assert_identical


def build(how, seed=0, make=adan):
    """Return a step, its modules, and a function that trains it on the batch with a given number."""
    model = language_model(tied=True, seed=seed)
    modules = own_stages(model) if how == "pipeline" else [wrapped(model, how) if how else model]
    optimizer = make(modules)
    options = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3), "loss_scale": DynamicScale(window=3)}
    options["max_grad_norm"] = 1.0
    if how == "pipeline":
        step = PipelineStep(modules, optimizer, token_loss, **options)
        return step, modules, lambda n: step(text(9, seed=n)[0], target=text(9, seed=n)[1])
    step = TrainStep(modules[0], optimizer, on_model(token_loss), **options)
    return step, modules, lambda n: step(*(own_rows(text(9, seed=n)) if how else text(9, seed=n)))


def save_after_two_steps(how, path):
    step, _, train = build(how)
    train(0), train(1)
    step.save(path, {"epoch": 5})


def resume_for_two_steps(how, path):
    step, modules, train = build(how, seed=1)
    _, (reference,), train_reference = build(None)
    assert (step.load(path), step.steps) == ({"epoch": 5}, 2)
    expected = [train_reference(n).as_dict() for n in range(4)]
    torch.testing.assert_close([train(n).as_dict() for n in (2, 3)], expected[2:], rtol=1e-5, atol=1e-6)
    common.assert_same_weights(modules, reference)


def resuming_is_bit_for_bit(how):
    def make(seed):
        model = network(0.3, torch.bfloat16 if how == "fsdp" else torch.float32, seed)
        if how == "pipeline":  # Both stages call their layers 0, 1, ...
            model = nn.Sequential(*own_stages(model)[0])
            step = PipelineStep(model, torch.optim.NAdam(model.parameters()), nn.functional.mse_loss, micro_batches=2)
            return model, step, lambda x, y: step(x, target=y)
        step = TrainStep(model := wrapped(model, how), adan([model]), mse)
        return model, step, lambda x, y: step(x + dist.get_rank(), y)

    data, results = batches(4, torch.bfloat16 if how == "fsdp" else torch.float32), []
    for seed in (0, 1):
        model, step, train = make(seed)
        if seed:
            assert step.load(f"exact-{how}") == dist.get_rank()
        else:
            torch.manual_seed(dist.get_rank())
            for batch in data[:2]:
                train(*batch)
                step.save(f"exact-{how}", dist.get_rank())
        results.append(
            [train(*batch).as_dict() for batch in data[2:]] + [whole(t) for t in model.state_dict().values()]
        )
    assert_identical(*results)
    assert len(os.listdir(f"exact-{how}")) == 2


def a_folder_replaces_a_file():
    if dist.get_rank() == 0:
        save_after_two_steps(None, "was-a-file")
    dist.barrier()
    resume_for_two_steps("fsdp", "was-a-file")
    step = build("ddp")[0]
    torch.manual_seed(100 + dist.get_rank())
    step.load("was-a-file")
    assert len(set(common.gathered(torch.rand(()).item()))) == 2
    resume_for_two_steps("pipeline", "was-a-file")
    save_after_two_steps("ddp", "was-a-file")
    resume_for_two_steps("ddp", "was-a-file")


def faults_on_one_rank_are_raised_on_all():
    save_after_two_steps("fsdp", path := Path("faults"))
    step, (model,), train = build("fsdp", seed=1)
    train(0)
    listing, second = sorted(path.rglob("*")), dist.get_rank() == 1
    full_disk = OSError(errno.ENOSPC, "No space left on device") if second else os.fsync
    with mock.patch.object(os, "fsync", side_effect=full_disk), pytest.raises(OSError, match="No space"):
        step.save(path)
    with pytest.raises(TypeError, match="Nothing was saved"):
        step.save(path, (lambda: 0) if second else None)
    dist.barrier()
    assert sorted(path.rglob("*")) == listing

    before = copy.deepcopy([whole(param) for param in model.parameters()])
    for file in filter(Path.is_file, listing):
        data = file.read_bytes()
        dist.barrier()
        if second:
            file.write_bytes(data[:100] + bytes([data[100] ^ 1]) + data[101:])
        dist.barrier()
        with pytest.raises(ValueError, match="corrupted"):
            step.load(path)
        if second:
            file.write_bytes(data)
        dist.barrier()
    with pytest.raises(ValueError, match="optimizer is Adan"):
        build("fsdp", make=lambda modules: torch.optim.SGD(modules[0].parameters()))[0].load(path)
    other = wrapped(network(), "fsdp")
    with pytest.raises(ValueError, match="does not match"):
        TrainStep(other, adan([other])).load(path)
    assert_identical([whole(param) for param in model.parameters()], before)

    model[1].bias.detach().to_local().mul_(math.nan if second else 1)
    with pytest.raises(DivergenceError, match=r"1\.bias"):
        step.save(path)
    resume_for_two_steps("fsdp", path)


def rank_1_is_killed(how, moment):
    save_after_two_steps(how, "killed")
    step, _, train = build(how, seed=1)

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == 1:
        die() if moment == "step" else mock.patch.object(checked_file, "checksum", die).start()
    train(0)
    step.save("killed")


def a_new_cut_keeps_each_groups_schedule():
    def make(schedule):
        stages = own_stages(language_model(), schedule)
        layers = [(int(name), layer) for stage in stages for name, layer in stage.named_children()]
        optimizer = torch.optim.SGD([{"params": layer.parameters(), "lr": 2.0**-i} for i, layer in layers if i != 2])
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        return optimizer, PipelineStep(stages, optimizer, token_loss, schedule=schedule, scheduler=scheduler)

    make("1f1b")[1].save("recut")
    optimizer, step = make("interleaved")
    rates = [group["lr"] for group in optimizer.param_groups]
    step.load("recut")
    step(text(4)[0], target=text(4)[1])
    assert [group["lr"] for group in optimizer.param_groups] == rates
