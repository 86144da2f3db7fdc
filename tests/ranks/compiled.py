"""`compile=True` on real ranks."""

import contextlib
import math
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from surestep import TrainStep
from surestep._torch import compiler
from tests.ranks import common, losses
from tests.ranks.common import adan, language_model, on_model, text, wrapped
from tests.ranks.replicas import own_rows
from tests.support.compiling import advection, burgers, cheaply, mlp, points, sgd
from tests.support.findings import told


def terms(logits, labels):
    total, count = common.token_loss(logits, labels)
    return {"rows": losses.Loss(mean=common.row_loss(logits, labels)), "tokens": losses.Loss(sum=total, count=count)}


class WithOwnForward(nn.Sequential):
    """Under FSDP2, torch.compile passes over a model that has only torch's own code."""

    def forward(self, tokens):
        return self[5](self[4](self[3](self[1](self[0](tokens)).tanh())))


def matches_one_process(how, loss, parts):
    model, reference = wrapped(WithOwnForward(*language_model()), how.split()[0]), language_model()
    if how == "ddp with a hook":
        model.register_comm_hook(None, allreduce_hook)
    loss_fn = on_model(terms if loss == "terms" else losses.entropy)
    step = TrainStep(model, adan([model]), loss_fn, micro_batches=parts, compile=True)
    single = TrainStep(reference, adan([reference]), loss_fn)
    with cheaply() as graphs, told() as found:
        for seed, rows in enumerate((8, 8, 9, 8)):  # The third is new to one rank alone.
            losses.assert_same(step(*own_rows(text(rows, seed=seed))), single(*text(rows, seed=seed)))
        assert step.audit(*text(8)) == []
        losses.assert_same(step(*own_rows(text(8))), single(*text(8)))
    common.assert_same_weights([model], reference)
    assert (found, bool(graphs)) == ([], True), found


def one_rank_cannot_compile(with_a_hook):
    """It runs eagerly beside the other, and both end as uncompiled DDP does."""
    models, batches = [wrapped(mlp(nn.BatchNorm1d(5)), "ddp") for _ in range(2)], points(*[8] * 4)
    batches[2][0][0] = math.nan
    if with_a_hook:
        models[1].register_comm_hook(None, allreduce_hook)
    is_in_pieces = with_a_hook or not compiler.traces_autograd()  # Then no rank can compile this loss.
    failing = mock.patch.object(compiler, "inductor", side_effect=RuntimeError("No compiler"))
    with cheaply(), failing if dist.get_rank() else contextlib.nullcontext(), told() as found:
        for model, compile in zip(models, (False, True), strict=True):
            step = TrainStep(model, sgd(model.parameters()), advection, micro_batches=2, compile=compile)
            reports = [step(*(tensor.chunk(2)[dist.get_rank()] for tensor in batch)) for batch in batches]
            assert [bool(report.skipped) for report in reports] == [False, False, True, False]
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert len(found) == (1 if is_in_pieces else dist.get_rank())


def double_backward_in_pieces():
    models = [wrapped(mlp(), "ddp") for _ in range(2)]
    models[1].register_comm_hook(None, allreduce_hook)
    with cheaply(), told() as found:
        for model, compile in zip(models, (False, True), strict=True):
            step = TrainStep(model, sgd(model.parameters()), burgers, compile=compile)
            for batch in points(8, 8):
                step(*own_rows(batch))
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert ["differentiates" in str(each) for each in found] == [True]
