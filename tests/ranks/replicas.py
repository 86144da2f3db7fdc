import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from surestep import LBFGS, DivergenceError, DynamicScale, SSBroyden, TrainStep, derivatives
from tests.ranks import common
from tests.ranks.common import adan, language_model, mesh, on_model, text, token_loss, whole, wrapped
from tests.support.derivatives import by_nested_autograd, mlp
from tests.support.steps import batches, column, mse, network
from tests.support.tensors import assert_identical

OPTIONS = {"max_grad_norm": 0.3, "local_norm": True}


def own_rows(batch, line=None):
    """Uneven shares: rank 0 has one row, or none if there are few."""
    line = line or mesh()
    edges = [0, *range(int(len(batch[0]) > 4), len(batch[0]), 2)][: line.size()]
    edges += [len(batch[0])] * (line.size() + 1 - len(edges))
    return [tensor[edges[line.get_local_rank()] : edges[line.get_local_rank() + 1]] for tensor in batch]


def compare(model, loss, line=None, micro_batches=3, rows=(9, 12, 4, 10, 9), call=lambda model, x: model(x)):
    reference = language_model()
    single = TrainStep(reference, adan([reference]), on_model(loss), loss_scale=DynamicScale(window=2), **OPTIONS)
    step = TrainStep(
        model,
        adan([model]),
        lambda m, x, y: loss(call(m, x), y),
        loss_scale=DynamicScale(window=2),
        micro_batches=micro_batches,
        **OPTIONS,
    )
    for seed, count in enumerate(rows):
        batch = text(count, seed=seed)
        report, expected = step(*own_rows(batch, line)), single(*batch)
        common.assert_same_report(report, expected)
        torch.testing.assert_close(
            (report.local_norms, report.sizes), (expected.local_norms, expected.sizes), rtol=1e-4, atol=1e-7
        )
    common.assert_same_weights([model], reference)


def matches_one_process(how, loss):
    compare(wrapped(language_model(), how), getattr(common, loss))


def ddp_ranks_may_use_different_parameters():
    """Each rank uses an expert of its own, and none the third."""
    model, reference = Experts(), Experts()
    model.unused = nn.Parameter(torch.ones(1))
    step = TrainStep(DistributedDataParallel(model, find_unused_parameters=True), adan([model]))
    single = TrainStep(reference, adan([reference]))
    for _ in range(2):
        report = step(column(1, 2, 3)[dist.get_rank() :], dist.get_rank())
        common.assert_same_report(report, single.accumulate([(column(1, 2, 3), 0), (column(2, 3), 1)]))
    assert model.unused.grad is None
    torch.testing.assert_close(model.first.weight.grad, reference.first.weight.grad)


def tensor_parallel(with_fsdp):
    grid, model = mesh("tp", "dp"), language_model()
    plan = {
        "1": ColwiseParallel(use_local_output=False),
        "3": RowwiseParallel(output_layouts=Shard(1)),
        "4": SequenceParallel(),
        "5": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate(), use_local_output=False),
    }
    parallelize_module(model, grid["tp"], plan)
    if with_fsdp:
        fully_shard(model, mesh=grid["dp"])
    model.register_forward_hook(lambda _, __, output: output.to_local())
    compare(model, token_loss, grid["dp"], rows=(9, 12, 10))


def gradients_are_reduced_once(how):
    counts = []
    for parts in (1, 3):
        model = wrapped(language_model(), how)
        step = TrainStep(model, adan([model]), on_model(token_loss), micro_batches=parts)
        step(*text(6)), step(*text(6))
        with common.collectives() as seen:
            step(*text(6))
        counts.append({name: count for name, count in seen.items() if "gather" not in name})
    assert counts[0] == counts[1] != {}


def sixteen_bit_weights_lose_nothing(how):
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    step = TrainStep(
        wrapped(model, how),
        torch.optim.SGD(model.parameters(), lr=0),
        lambda m, x: m(x).mean(),
        micro_batches=1000,
        max_grad_norm=None,
    )
    step(torch.ones(1000, 1, dtype=torch.bfloat16))
    assert whole(model.weight.grad).item() == pytest.approx(1, abs=2**-7)


def ranks_may_accumulate_different_counts(how):
    model, reference, batch = wrapped(language_model(), how), language_model(), text(9)
    report = TrainStep(model, adan([model]), on_model(token_loss)).accumulate(
        zip(*(t.split(1) for t in own_rows(batch)), strict=True)
    )
    common.assert_same_report(report, TrainStep(reference, adan([reference]), on_model(token_loss))(*batch))
    common.assert_same_weights([model], reference)


def one_bad_rank_stops_all(how):
    models = [wrapped(network(), how) for _ in range(2)]
    path = Path(f"log-{how}.jsonl")
    clean, step = (
        TrainStep(m, adan([m]), mse, max_skips=1, micro_batches=2, log=log)
        for m, log in zip(models, (None, path), strict=True)
    )
    (x, y), bad = batches(1)[0], math.nan if dist.get_rank() == 1 else 1
    x = x + dist.get_rank()
    clean(x, y), step(x, y)
    assert step(x, y * bad).overflow
    with pytest.raises(DivergenceError, match="on rank 1") as caught:
        step(x * bad, y)
        step.check()
    assert (caught.value.step, caught.value.explanation.bad_input, step.steps) == (2, True, 3)
    with pytest.raises(ZeroDivisionError), models[1].register_forward_hook(lambda *_: 1 / 0):
        step(x, y)
    clean(x, y), step(x, y), step.check()
    assert_identical(*([whole(t) for t in model.state_dict().values()] for model in models))
    dist.barrier()
    assert len(path.read_text().splitlines()) == 4


def freezing_and_unfreezing(find_unused):
    models = language_model(), language_model()
    for model in models:
        model[1].requires_grad_(False)
    single = TrainStep(models[0], adan(models[:1]), on_model(token_loss))
    ddp = DistributedDataParallel(models[1], find_unused_parameters=find_unused)
    step = TrainStep(ddp, adan(models[1:]), on_model(token_loss), micro_batches=2)
    for seed, frozen in enumerate([[1], [], [1], [1], [1, 3], [3], [1]]):
        for model in models:
            for index, layer in enumerate(model):
                layer.requires_grad_(index not in frozen)
        common.assert_same_report(step(*own_rows(text(9, seed=seed))), single(*text(9, seed=seed)))
    common.assert_same_weights([ddp], models[0])


def quasi_newton_under_ddp():
    size, target = dist.get_world_size(), column(4.0 * dist.get_rank())
    for kind in (LBFGS, SSBroyden):
        for by_hand in (False, True, "compiled"):
            model = wrapped(nn.Linear(1, 1, bias=False), "ddp")
            model = torch.compile(model, backend="eager") if by_hand == "compiled" else model
            optimizer = kind(model.parameters())

            def closure(model=model, optimizer=optimizer):
                optimizer.zero_grad()
                (loss := mse(model, column(1), target)).backward()
                return loss

            optimizer.step(closure) if by_hand else TrainStep(model, optimizer, mse, loss_scale=8)(column(1), target)
            assert common.gathered(model.module.weight.item()) == [pytest.approx(2 * (size - 1), rel=1e-3)] * size
            assert len(set(common.gathered(model.module.weight.item()))) == 1
    alone = nn.Linear(1, 1, bias=False)
    TrainStep(alone, LBFGS(alone.parameters()), mse)(column(1), target)
    assert alone.weight.item() == pytest.approx(target.item(), abs=1e-4)
    sharded = wrapped(nn.Linear(2, 2), "fsdp")
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        LBFGS(sharded.parameters())
    with pytest.raises(ValueError, match="DDP"):
        TrainStep(sharded, torch.optim.LBFGS(sharded.parameters()))


def ddp_that_is_bypassed_or_cannot_finish():
    model = wrapped(language_model(), "ddp")
    compare(model, token_loss, call=lambda model, x: model.module(x))
    model = language_model()
    model.unused = nn.Parameter(torch.ones(1))
    step = TrainStep(wrapped(model, "ddp"), adan([model]), on_model(token_loss))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="find_unused_parameters"):
            step(*own_rows(text(9)))
    assert_identical(model[0].weight, language_model()[0].weight)
    static = DistributedDataParallel(language_model(), static_graph=True)
    with pytest.raises(ValueError, match="static_graph"):
        TrainStep(static, adan([static]), on_model(token_loss), micro_batches=2)(*text(4))
    for strategy, differentiate in [("static", by_nested_autograd), ("static", derivatives), ("fsdp", derivatives)]:
        net = mlp(2, 4, 1)
        net = DistributedDataParallel(net, static_graph=True) if strategy == "static" else wrapped(net, strategy)
        step = TrainStep(net, adan([net]), lambda net, x, by=differentiate: sum(by(net, x, (), (0,))).mean())
        with pytest.raises(ValueError, match="static_graph"):
            step(torch.ones(3, 2, dtype=torch.float64))


def sparse_and_outside_parameters_under_ddp():
    table = wrapped(nn.Embedding(4, 1, sparse=True), "ddp")
    outside = torch.full((1,), 1.0 + dist.get_rank(), requires_grad=True)
    for params in ([*table.parameters()], [*table.parameters(), outside]):
        step = TrainStep(table, torch.optim.SGD(params, lr=0.1), lambda m, rows: (m(rows) * outside).mean())
        assert not step(torch.tensor([dist.get_rank()])).skipped
    assert len(set(common.gathered(repr((table.module.weight.tolist(), outside.item()))))) == 1


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(1, 1), nn.Linear(1, 1)

    def forward(self, x, expert):
        return (self.second if expert else self.first)(x).square().mean()


def fsdp_ranks_may_use_different_parameters():
    model, reference = fully_shard(Experts(), mesh=mesh()), Experts()
    optimizer = adan([model])
    with torch.no_grad():
        model(column(1), 0)  # This leaves the parameters unsharded.
    report = TrainStep(model, optimizer)(column(1), dist.get_rank())
    common.assert_same_report(
        report, TrainStep(reference, adan([reference])).accumulate([(column(1), 0), (column(1), 1)])
    )
    common.assert_same_weights([model], reference)


def fsdp_micro_batches_may_use_different_parameters(dtype):
    dtype = getattr(torch, dtype)
    model, reference = fully_shard(Experts().to(dtype), mesh=mesh()), Experts().to(dtype)
    step, single = (TrainStep(m, torch.optim.SGD(m.parameters(), lr=0)) for m in (model, reference))
    for experts in [(0, 0), (1, 1)], [(0, 1), (0, 0)]:
        parts = [[(column(2).to(dtype), expert) for expert in own] for own in experts]
        found, expected = step.accumulate(parts[dist.get_rank()]), single.accumulate(parts[0] + parts[1])
        assert found.grad_norm.item() == pytest.approx(expected.grad_norm.item(), rel=2 * torch.finfo(dtype).eps)


def validation_between_steps(how, with_grad):
    """Under DDP one rank validates alone. Freezing then finds FSDP2's whole copies in place of the parameters."""
    model, reference = wrapped(language_model(), how), language_model()
    step, single = (TrainStep(m, adan([m]), on_model(token_loss), micro_batches=3) for m in (model, reference))
    layers, shard = getattr(model, "module", model), next(model.parameters())
    for seed, trainable in enumerate([True, True, True, True, False, True, False, True]):
        if seed > 1 and (how == "fsdp" or dist.get_rank() == 0):
            with torch.set_grad_enabled(with_grad):
                model(text(2)[0])
        (layers[0] if seed < 6 else shard).requires_grad_(trainable), reference[0].requires_grad_(trainable)
        if seed == 4:
            step.state_dict()
        common.assert_same_report(step(*own_rows(text(12, seed=seed))), single(*text(12, seed=seed)))
    common.assert_same_weights([model], reference)
    assert how == "fsdp" or model._has_rebuilt_buckets


def zero_redundancy_trains_but_is_not_saved():
    model, reference = wrapped(language_model(), "ddp"), language_model()
    step = TrainStep(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), on_model(token_loss))
    single = TrainStep(reference, torch.optim.Adam(reference.parameters()), on_model(token_loss))
    for _ in range(2):
        common.assert_same_report(step(*own_rows(text(9))), single(*text(9)))
    with pytest.raises(ValueError, match="fully_shard"):
        step.save("zero")


def ddp_around_tensor_parallel_is_refused():
    grid, model = mesh("tp", "dp"), language_model()
    parallelize_module(model, grid["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    ddp = DistributedDataParallel(model, device_mesh=grid["dp"])
    with pytest.raises(ValueError, match="fully_shard"):
        TrainStep(ddp, adan([ddp]))


def explain_spares_gradients_in_buckets():
    model = DistributedDataParallel(nn.Linear(1, 1), gradient_as_bucket_view=True)
    step = TrainStep(model, adan([model]), lambda m, x: m(x).mean())
    step(column(1)), step(column(math.nan)), step(column(3))
    assert (step.explain().bad_input, model.module.weight.grad) == (True, 3)


def dynamic_padding_is_exact():
    def mean(logits, labels):
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    model, reference = wrapped(language_model(), "ddp"), language_model()
    report = TrainStep(model, adan([model]), on_model(mean))(*text(2, 4 + dist.get_rank()))
    single = TrainStep(reference, adan([reference]), on_model(token_loss))
    common.assert_same_report(report, single.accumulate([text(2, 4), text(2, 5)]))


def audit_passes_batch_norm_after_a_step():
    """Each rank has its own statistics by then, which DDP replaces in a pass's first forward only."""
    model = wrapped(network(), "ddp")
    x, y = (tensor + dist.get_rank() for tensor in batches(1, rows=12)[0])
    for loss_fn, faults in ((mse, 0), (lambda *args: mse(*args).sqrt(), 1)):
        step = TrainStep(model, adan([model]), loss_fn, checks={"loss_form": None})
        step(x, y)
        before = [buffer.clone() for buffer in model.buffers()]
        assert len(step.audit(x, y)) == faults
        assert_identical(list(model.buffers()), before)
