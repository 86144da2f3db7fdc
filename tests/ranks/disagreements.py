"""Ranks that disagree, or do not share the work, on real ranks."""

import contextlib
import os
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from surestep import AdamW, Guard, PipelineStep, TrainingWarning, TrainStep, split_sequential
from surestep._torch.tensors import local_shard
from surestep.distributed import ranks, store_barrier
from surestep.plugins import drift
from tests.ranks import common
from tests.ranks.common import language_model, mesh, on_model, row_loss, text, wrapped
from tests.support.tensors import assert_identical


@contextlib.contextmanager
def told():
    """Yield a list, filled on exit, of the warnings' texts."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if each.category in (TrainingWarning, UserWarning)]
    found[:] = [message for message in found if "view tensor" not in message]


def built(how, lr=0.01, **options):
    """Return this rank's module, its step, and a function that trains on the batch with some seed."""
    model = language_model()
    if how == "pipeline":
        grid = mesh("pp", "dp")
        model = split_sequential(model, 2)[grid["pp"].get_local_rank()]
        step = PipelineStep(model, AdamW(model.parameters(), lr), row_loss, mesh=grid, **options)
        return model, step, lambda seed: step(text(2, seed=seed)[0], target=text(2, seed=seed)[1])
    outer = wrapped(model, "fsdp", mesh("copies", "shards")) if how == "hsdp" else wrapped(model, how.split()[-1])
    if not how.startswith("guard"):
        step = TrainStep(outer, AdamW(model.parameters(), lr), on_model(row_loss), **options)
        return model, step, lambda seed: step(*text(2, seed=seed))
    guard = Guard(outer, AdamW(model.parameters(), lr), **options)
    return model, guard, lambda seed: (guard.backward(on_model(row_loss)(outer, *text(2, seed=seed))), guard.step())


def own(seed, how=""):
    return 10 * seed + (dist.get_rank() % 2 if how == "pipeline" else dist.get_rank())


def flip_a_bit(param):
    local_shard(param).detach().view(-1).view(torch.int32)[-1] ^= 1 << 10


def a_flipped_bit_is_told_in_time():
    """It flips right after its slice was compared, which is the longest wait."""
    model, _, train = built("ddp", lr=1e-4)
    smallest = min(model.named_parameters(), key=lambda each: each[1].numel())
    with told() as found:
        for seed in range(1 + 194):
            train(own(seed))
            if not seed and dist.get_rank():
                flip_a_bit(smallest[1])
    assert found == [mock.ANY]
    assert (
        f"replica_drift: The replicas differ in {smallest[0]}: {smallest[0]} has other bits on rank 1 than" in found[0]
    )


def replicas_are_compared(how):
    model, step, train = built(how, lr=1e-4, checks=None)
    last, partners = dist.get_world_size() - 1, {"hsdp": "rank 1", "pipeline": "rank 2"}.get(how, "rank")
    name, param = list(model.named_parameters())[-1]
    name = common.gathered(name)[last]
    with mock.patch.object(drift, "_PERIOD", 1):
        with told() as found:
            train(own(0, how)), train(own(1, how)), step.save("healthy")
        assert found == []
        if dist.get_rank() == last:
            flip_a_bit(param)
        with told() as found:
            for seed in range(9):
                train(own(seed, how))
    assert len(found) == 1
    assert f"in {name}: {name} has other bits on rank {last} than on {partners}" in found[0]


def other_options_are_told(how):
    with told() as found:
        built(how, lr=0.01 * (1 + dist.get_rank()))[2](own(0))
    assert "lr of group 0 is 0.01 on rank 0, but 0.02 on rank 1" in found[0], found
    with pytest.raises(TrainingWarning, match=r"max_grad_norm is 1\.0 on rank 0, but 2\.0"):
        built(how, max_grad_norm=1 + dist.get_rank(), checks="raise")[2](own(0))


def save_takes_one_replica(how):
    model, step, train = built(how)
    train(own(0, how))
    first = {name: local_shard(value).clone() for name, value in model.state_dict().items()}
    moments = [local_shard(each["exp_avg"]) for each in step.state_dict()["optimizer"]["state"].values()]
    expected = [moment.clone() for moment in moments]
    if {"hsdp": dist.get_rank() > 1, "pipeline": dist.get_rank() % 2}.get(how, dist.get_rank()):
        for tensor in (*map(local_shard, model.state_dict().values()), *moments):
            tensor.neg_()
    for _ in range(2):
        with pytest.warns(TrainingWarning, match="first replica's weights"):
            step.save("drifted")
    step.load("drifted")
    assert_identical({name: local_shard(value) for name, value in model.state_dict().items()}, first)
    loaded = step.state_dict()["optimizer"]["state"].values()
    assert_identical([local_shard(each["exp_avg"]) for each in loaded], expected)


def loading_on_one_rank_or_from_two_places_is_told():
    model, step, train = built("ddp")
    if dist.get_rank() == 0:
        model[3].load_state_dict(language_model(seed=1)[3].state_dict())
    with pytest.warns(TrainingWarning, match=r"differ in 3\.weight, 3\.bias"):
        train(own(0))
    _, step, train = built("fsdp")
    for index in range(2):
        train(own(index)), step.save(f"number-{index}")
    with pytest.warns(UserWarning, match="different checkpoints.*number-0.*rank 1.*number-1"):
        step.load(f"number-{dist.get_rank()}")
    with told() as found:
        step.load("number-1"), train(own(0))
    assert found == []


def parameters_that_ddp_ignores_may_differ():
    model = language_model(seed=dist.get_rank())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1.weight"])
    step = TrainStep(wrapped(model, "ddp"), AdamW(model.parameters()), on_model(row_loss), max_grad_norm=None)
    with told() as found:
        step(*text(2, seed=own(0)))
    assert found == []
    with pytest.warns(TrainingWarning, match=r"differ in 1\.weight:.*none of the others'"):
        step.save("ignored")


def the_same_batch_is_told(how):
    for is_same in True, False:
        *_, train = built(how)
        with told() as found:
            for seed in range(4):
                train(seed if is_same or not seed else own(seed, how))
        assert [message.split(":")[0] for message in found] == ["same_batch"] * is_same


def a_forgotten_ddp_is_told():
    with pytest.warns(TrainingWarning, match="no_ddp: This is one of 2 processes.*log"):
        built("plain")[2](0)


def a_call_on_the_first_rank_alone_is_told():
    _, step, train = built("ddp")
    with mock.patch.object(store_barrier, "_PATIENCE", 0.2):
        for method in step.save, step.load, step.save:
            if dist.get_rank() == 0:
                with pytest.raises(RuntimeError, match=f"Only rank 0 called {method.__name__}.*Every rank must"):
                    method("alone")
            train(own(0))
        assert not os.path.exists("alone")
        time.sleep(0 if dist.get_rank() else 1)  # The others may wait for a first rank that validates.
        with told() as found:
            step.save("together")
        assert len(found) == dist.get_rank()
    step.load("together")


def sums_are_alike_everywhere():
    for members in [0, 1, 2, 3], [0, 1, 3]:
        group = dist.new_group(members)
        if dist.get_rank() in members:
            terms = [torch.rand(5, dtype=torch.float64, generator=torch.manual_seed(rank)) for rank in members]
            each = ranks.Ranks(group)
            total = each.total(terms[each.rank])
            torch.testing.assert_close(total, sum(terms))
            assert each.gather(total.tolist()) == [total.tolist()] * len(members)
            assert each.union(["a", f"r{each.rank // 2}", "b"]) == ["a", "r0", "b", "r1"]


def optimizers_may_list_parameters_in_any_order(how):
    def trained(direction, make=AdamW, **options):
        model, grid = language_model(), mesh("pp", "dp") if how == "pipeline" else None
        model = split_sequential(model, 2)[grid["pp"].get_local_rank()] if grid else model
        outer = model if grid else wrapped(model, "ddp")
        if how == "by hand":
            model[1].bias.requires_grad_(False)
        optimizer = make(list(model.parameters())[::direction])
        if grid:
            step = PipelineStep(model, optimizer, row_loss, mesh=grid, max_grad_norm=None)
        else:
            step = TrainStep(outer, optimizer, on_model(row_loss), max_grad_norm=None, **options)
        x, y = text(2, seed=own(0, how))
        step(x, target=y) if grid else step(x, y)
        return model.state_dict()

    direction = -1 if dist.get_rank() % 2 else 1
    with told() as found:
        assert_identical(trained(direction), trained(1))
    assert found == []
    if how == "ddp":
        with pytest.warns(TrainingWarning, match="the order of the optimizer's parameters"):
            trained(direction, local_norm=True)


def a_checkpoint_of_other_options_heals_and_a_new_drift_is_told():
    _, step, train = built("ddp", lr=0.01 * (1 + dist.get_rank()))
    with told() as found:
        train(own(0)), step.save("other-rates")
    assert len(found) == 2
    model, step, train = built("ddp")
    for _ in range(2):
        with told() as found:
            step.load("other-rates"), train(own(1)), step.load("other-rates")
        assert found == []
        if dist.get_rank():
            flip_a_bit(model[1].weight)
        with pytest.warns(TrainingWarning, match=r"1\.weight has other bits"):
            train(own(2))
