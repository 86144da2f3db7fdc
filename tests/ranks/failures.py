"""An error on one rank, on real ranks. The reference is the same run without the batches that failed."""

import contextlib
import copy
import datetime
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from surestep import LBFGS, SOAP, AdamW, DynamicScale, Guard, Loss, Muon, TrainStep
from surestep.distributed import collective_trace, failures
from surestep.runtime.trees import tensors_in
from tests.ranks import common
from tests.ranks.common import mesh, on_gpu, whole
from tests.support.cuda import seeded
from tests.support.tensors import assert_identical


class Refused(LookupError):
    def __init__(self, code, place):
        super().__init__(f"code {code} {place}")


class _Trap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise Refused(7, "in backward")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.second, self.head = (
            nn.Linear(3, 4),
            nn.BatchNorm1d(4),
            nn.Linear(4, 4),
            nn.Linear(4, 1),
        )

    def forward(self, x, fault=None):
        hidden = self.norm(self.first(x))
        if fault == "forward":
            raise Refused(7, "in forward")
        return self.head(self.second(_Trap.apply(hidden) if fault == "backward" else hidden).tanh())


def wrapped(how):
    model = Net()
    if how in ("fsdp", "hsdp"):
        for module in (model.first, model.second, model):
            fully_shard(module, mesh=mesh() if how == "fsdp" else mesh("copies", "shards"))
        return model
    return DistributedDataParallel(model, bucket_cap_mb=1e-5, find_unused_parameters=how == "ddp, unused")


def loss_of(form):
    def loss_fn(model, x, y, fault=None):
        fault = fault if (x[:, 0] == 9).any() else None  # One row is marked, so the fault has its micro-batch.
        if fault == "before":
            raise Refused(7, "before the model")
        error = ((model.module if form == "past ddp" else model)(x, fault) - y).square()
        if fault == "after":
            raise Refused(7, "after the model")
        if form == "terms":
            return {"all": Loss(mean=error.mean()), "large": Loss(sum=(error * (y > 0)).sum(), count=(y > 0).sum())}
        return Loss(sum=error.sum()) if form == "sum" else {"loss": error.mean(), "worst": error.max()}

    return loss_fn


def batch(seed, fault=None, row=0):
    x, y = torch.randn(6, 4, generator=seeded(10 * seed + dist.get_rank())).split([3, 1], 1)
    if fault is not None:
        x[row, 0] = 9
    return x[:, :2] if fault == "shape" else x, y[:5] if fault == "rows" else y, fault


def state_of(model, step):
    state = step.state_dict()
    moments = map(whole, tensors_in(state["optimizer"]["state"]))
    return [*map(whole, model.state_dict().values()), *moments, state["scale"], state["counters"]]


KINDS = {"shape": RuntimeError, "rows": (ValueError, RuntimeError)}


def a_step_goes_on(how, form, parts, kind="adamw"):
    make = {
        "adamw": lambda m: AdamW(m.parameters(), 0.05),
        "muon": Muon,
        "soap": lambda m: SOAP(m.parameters(), precondition_frequency=3),
        "lbfgs": lambda m: LBFGS(m.parameters(), max_iter=2),
    }
    models = wrapped(how), wrapped(how)
    step, clean = (
        TrainStep(m, make[kind](m), loss_of(form), micro_batches=parts, loss_scale=DynamicScale(4, window=3))
        for m in models
    )
    faults = [("forward", 5), ("backward", 5), ("after", 0), ("before", 5), ("shape", 0), ("rows", 0), ("backward", 0)]
    # The first two come before any step has shown its collectives.
    for seed, (fault, row) in enumerate([*faults[:2], *faults, ("after", 5)]):
        culprit = seed % dist.get_world_size()
        with pytest.raises(KINDS.get(fault, Refused), match=f"On rank {culprit}: ") as caught:
            step(*batch(seed, fault if dist.get_rank() == culprit else None, row))
            assert on_gpu()
            step(*batch(99)) if seed % 2 else step.check()
        assert (caught.value.__cause__ is not None) == (dist.get_rank() == culprit)
        assert step.steps == clean.steps
        if seed:
            assert step(*batch(seed)).as_dict() == clean(*batch(seed)).as_dict()
    assert_identical(state_of(models[0], step), state_of(models[1], clean))


def a_guard_goes_on(how, form):
    models, loss_fn = (wrapped(how), wrapped(how)), loss_of(form)
    guard, clean = (Guard(m, AdamW(m.parameters(), 0.05), loss_scale=DynamicScale(4, window=3)) for m in models)

    def train(guard, model, x, y, fault):
        try:
            guard.backward("no loss" if fault == "type" else loss_fn(model, x, y, fault))
            return guard.step()
        except Exception:
            guard.discard()
            raise

    for seed, fault in enumerate(["before", "forward", "after", "backward", "type", "discard", "before"]):
        assert train(guard, models[0], *batch(seed)).as_dict() == train(clean, models[1], *batch(seed)).as_dict()
        culprit, kind = seed % 2, {"type": TypeError, "discard": RuntimeError}.get(fault, Refused)
        if dist.get_rank() != culprit:
            with contextlib.nullcontext() if on_gpu() else pytest.raises(kind, match=f"On rank {culprit}: "):
                train(guard, models[0], *batch(seed))
        elif fault == "discard":
            models[0](batch(seed)[0]), guard.discard()
        else:
            with pytest.raises(kind):
                train(guard, models[0], *batch(seed, fault))
        if on_gpu():
            with pytest.raises(kind, match=f"On rank {culprit}: "):
                train(guard, models[0], *batch(99))
    assert_identical(state_of(models[0], guard), state_of(models[1], clean))


def all_ranks_fail_at_their_own_places(how):
    model = wrapped(how)
    step = TrainStep(model, AdamW(model.parameters()), loss_of("mean"))
    for others in "", "failed too: 0":  # In the first step, rank 0 is stopped before it can fail.
        with pytest.raises(Refused, match=f"(?s)On rank 1: code 7 before.*{others}"):
            step(*batch(0, "before" if dist.get_rank() == 1 else "after"))
        with pytest.raises(Refused, match=r"^code 7 in forward$"):
            step(*batch(0, "forward"))
        assert not step(*batch(0)).skipped


def accumulate_is_refused_on_one_rank(how):
    model = wrapped(how)
    step = TrainStep(model, AdamW(model.parameters()), loss_of("mean"))

    def broken():
        yield batch(0)
        raise OSError("unreadable")

    for count, (make, kind) in itertools.product((2, 2, 3), ((list, ValueError), (broken, OSError))):
        with pytest.raises(kind, match="On rank 1: "):
            step.accumulate(make() if dist.get_rank() == 1 else [batch(0)] * count)
        assert not step.accumulate([batch(0)] * (count - dist.get_rank())).skipped
    assert how == "fsdp" or "_sync_buffers" in vars(copy.deepcopy(model))


def an_evaluation_fails_on_all_ranks(how):
    model = wrapped(how)
    step = TrainStep(model, AdamW(model.parameters()), loss_of("mean"))

    def batches(fault=None, at=None):
        for seed in range(3 + dist.get_rank()):
            is_faulty = seed == at and dist.get_rank() == 1
            if is_faulty and fault == "loader":
                raise Refused(7, "in the loader")
            yield batch(seed, fault if is_faulty else None)

    for fault, at in ("forward", 0), ("loader", 2), ("before", 3), ("after", 1), ("loader", 0):
        with pytest.raises(Refused, match="On rank 1: code 7"):
            step.evaluate(batches(fault, at))
        clean = wrapped(how)
        assert step.evaluate(batches()) == TrainStep(clean, AdamW(clean.parameters()), loss_of("mean")).evaluate(
            batches()
        )


def a_rollback_forgets_the_failed_batch():
    model = wrapped("ddp")
    step = TrainStep(model, AdamW(model.parameters()), loss_of("mean"), rollback=True)
    step(*batch(0)), step(*batch(1))
    with pytest.raises(Refused):
        step(*batch(2, "after" if dist.get_rank() else None)), step.check()
    step.save("after-a-failure")  # This replays the latest batch.


def a_compiled_step_goes_on(how):
    from tests.support.compiling import cheaply

    model = wrapped(how)
    step = TrainStep(model, AdamW(model.parameters()), lambda m, x, y, _: (m(x) - y).square().mean(), compile=True)
    with cheaply(False):
        for seed in range(2):
            with pytest.raises(RuntimeError, match=r"(?s)On rank 1: .*(6x2|same reduction dim)"):
                step(*batch(seed, "shape" if dist.get_rank() else None))
            assert not step(*batch(seed)).skipped
    assert len(set(common.gathered(repr([whole(p).tolist() for p in model.parameters()])))) == 1


def with_a_collective_of_its_own(model, x, y, fault):
    loss = loss_of("mean")(model, x, y, fault)
    dist.all_reduce(torch.ones(2), group=model.process_group)
    return loss


def all_fail_beside_a_collective_of_their_own():
    model = wrapped("ddp")
    step = TrainStep(model, AdamW(model.parameters()), with_a_collective_of_its_own)
    for _ in range(3):
        with pytest.raises(Refused):
            step(*batch(0, "after"))
        assert not step(*batch(0)).skipped


# If gloo's own thread dropped the last reference to its group, along with DDP's, it would wait for itself.
_DESTROYED = []


def none_waits_where_one_cannot_keep_up(first_steps):
    """The rank that failed stays alive, so only closed connections free the other. The group would wait for ever."""
    group = dist.new_group(timeout=datetime.timedelta(days=1))
    model = DistributedDataParallel(Net(), process_group=group)
    step = TrainStep(model, AdamW(model.parameters()), with_a_collective_of_its_own)
    for seed in range(first_steps):
        step(*batch(seed))
    before = copy.deepcopy(model.state_dict())
    with (
        mock.patch.object(failures, "training_groups", lambda: [group]),  # Later scenarios need the others.
        mock.patch.object(failures, "_FOR_COMPANY", 0.3),
        mock.patch.object(collective_trace, "FOR_AN_ANSWER", 0.3),
    ):
        for fault in ("after" if dist.get_rank() == 1 else None), None:
            with pytest.raises(RuntimeError, match="Rank 1 failed with Refused: code 7 after the model"):
                step(*batch(0, fault))
    assert_identical(model.state_dict(), before)
    dist.destroy_process_group(group)
    _DESTROYED.append(group)
