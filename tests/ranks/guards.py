"""Guard, and several optimizers, on real ranks."""

import contextlib
import math
from unittest import mock

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
from torch import nn

from surestep import Adan, DivergenceError, DynamicScale, Guard, PipelineStep, TrainStep, split_sequential
from tests.ranks import common
from tests.ranks.common import adan, language_model, on_gpu, on_model, row_loss, text, whole, wrapped
from tests.support.steps import batches, mse, network
from tests.support.tensors import assert_identical


def without_sync(model, how):
    if how == "ddp":
        return model.no_sync()
    stack = contextlib.ExitStack()
    model.set_requires_gradient_sync(False)
    stack.callback(model.set_requires_gradient_sync, True)
    return stack


def matches_one_process(how, ending):
    """`ending` says how the last micro-batch runs."""
    model, reference, size = wrapped(language_model(), how), language_model(), dist.get_world_size()
    plain = ending == "plain backward"
    guard = Guard(model, adan([model]), loss_scale=None if plain else DynamicScale(window=1), max_grad_norm=0.3)
    single = TrainStep(reference, adan([reference]), on_model(row_loss), max_grad_norm=0.3)
    backward = torch.Tensor.backward if plain else guard.backward
    for seed in range(4):
        batch = text(4 * size, seed=seed)
        first, last = zip(*(tensor.chunk(size)[dist.get_rank()].chunk(2) for tensor in batch), strict=True)
        with without_sync(model, how):
            backward(row_loss(model(first[0]), first[1]) / 2)
        with without_sync(model, how) if ending == "no sync" else contextlib.nullcontext():
            backward(row_loss((model.module if ending == "bypass" else model)(last[0]), last[1]) / 2)
        if how == "fsdp" and ending == "no sync":
            with pytest.raises(RuntimeError, match="set_requires_gradient_sync"):
                guard.step()
            return
        with common.collectives() as seen:
            report = guard.step()
        expected = single(*batch)
        assert report.grad_norm.item() == pytest.approx(expected.grad_norm.item(), rel=1e-5)
        assert plain or report.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)
        assert sum(seen.values()) == 1 + (ending in ("no sync", "bypass")), seen
    common.assert_same_weights([model], reference)


def one_bad_rank_stops_all(how):
    models = [wrapped(network(), how) for _ in range(2)]
    clean, guard = (Guard(model, adan([model]), max_skips=1) for model in models)
    (x, y), bad = batches(1)[0], 1e25 if dist.get_rank() == 1 else 1

    def train(index, x):
        (clean, guard)[index].backward(mse(models[index], x + dist.get_rank(), y))
        return (clean, guard)[index].step()

    train(0, x), train(1, x)
    assert train(1, x * bad).cause == "buffer"
    with pytest.raises(DivergenceError, match=r"1\.running_var"):
        train(1, x * bad), guard.check()
    models[1](x)
    guard.discard()
    guard.save(f"guard-{how}")
    train(1, x), guard.load(f"guard-{how}")
    train(0, x), train(1, x), guard.check()
    assert_identical(*([whole(tensor) for tensor in model.state_dict().values()] for model in models))


def lost_weights_stop_all_ranks(how, by_check):
    """Only the last row is lost, which one rank holds under FSDP2."""
    table = wrapped(nn.Embedding(4, 1), how)
    optimizer = torch.optim.Adam(table.parameters(), eps=0.0, fused=True)
    step = TrainStep(table, optimizer, lambda m: m(torch.arange(3)).sum())
    with pytest.raises(DivergenceError, match="lost: weight") as caught:
        step()
        step.check() if by_check else [step() for _ in range(1 + (on_gpu() and how == "fsdp"))]
    assert (caught.value.step, caught.value.cause) == (1, "weights")


def two_optimizers(how, seed=0):
    model = language_model(seed=seed)
    module = (
        split_sequential(model, dist.get_world_size())[dist.get_rank()] if how == "pipeline" else wrapped(model, how)
    )
    matrices, others = ([p for p in module.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
    optimizers = [torch.optim.AdamW(matrices, lr=0.05, eps=0.1), Adan(others, lr=0.05, eps=0.1)]
    options = {
        "scheduler": [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers],
        "max_grad_norm": 0.3,
    }
    if how == "pipeline":
        step = PipelineStep(module, optimizers, row_loss, micro_batches=2, **options)
        return module, step, lambda x, y: step(x, target=y)
    return module, (step := TrainStep(module, optimizers, on_model(row_loss), **options)), step


def several_optimizers_resume_under_another_layout(first, second):
    (_, step, train), (module, resumed, go_on) = two_optimizers(first), two_optimizers(second, seed=1)
    reference, _, single = two_optimizers(None)
    for seed in range(4):
        if seed == 2:
            step.save("several"), resumed.load("several")
        common.assert_same_report((train if seed < 2 else go_on)(*text(4, seed=seed)), single(*text(4, seed=seed)))
    common.assert_same_weights([module], reference)


def a_wrapped_optimizer_resumes_under_ddp():
    models = [wrapped(network(seed=seed), "ddp") for seed in (0, 1)]
    step, resumed = (
        TrainStep(m, pytorch_optimizer.Lookahead(torch.optim.Adam(m.parameters()), k=2), mse) for m in models
    )
    x, y = batches(1)[0]
    step(x, y), step.save("wrapped"), resumed.load("wrapped")
    step(x, y), resumed(x, y * math.nan), resumed(x, y)
    assert_identical(*(model.state_dict() for model in models))


def a_groups_first_tensor_comes_from_all_ranks():
    """As NCCL needs it. The tie is between the first stage and the last."""
    stage, calls = split_sequential(language_model(tied=True), dist.get_world_size())[dist.get_rank()], []

    def noting(name):
        original = getattr(dist, name)
        return mock.patch.object(dist, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))

    with noting("all_reduce"), noting("batch_isend_irecv"):
        PipelineStep(stage, adan([stage]), row_loss)
    assert common.gathered(calls[:1]) == [["all_reduce"]] * dist.get_world_size()
    assert ("batch_isend_irecv" in calls) == (dist.get_rank() in (0, dist.get_world_size() - 1))


def ddp_loops_that_bend_the_pattern():
    x, y = (tensor + dist.get_rank() for tensor in batches(1)[0])
    inner = nn.Linear(3, 1)
    guard = Guard(inner, adan([inner]))
    with pytest.raises(ValueError, match="DDP wrapper"):
        wrapped(inner, "ddp")(x)
    maker, critic = wrapped(nn.Linear(3, 3), "ddp"), wrapped(nn.Linear(3, 1), "ddp")
    guard, optimizer = Guard([maker, critic], adan([critic])), adan([maker])
    for _ in range(4):
        fake = maker(x)  # Its backward comes after the critic's step.
        guard.begin()
        guard.backward(mse(critic, fake.detach(), y))
        if dist.get_rank() == 0:
            with torch.no_grad():
                critic(x)
        guard.step()
        mse(critic, fake, y).backward()
        optimizer.step()
    assert len(set(common.gathered(repr([p.tolist() for p in (*maker.parameters(), *critic.parameters())])))) == 1
