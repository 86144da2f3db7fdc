import inspect
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from surestep import LBFGS, DivergenceError, DynamicScale, PipelineStep, TrainStep, split_sequential
from surestep.integrations.mindformers import MFPipelineWithLossScaleCell
from tests.ranks import common
from tests.ranks.common import adan, language_model, mesh, on_gpu, on_model, text, token_loss, wrapped
from tests.ranks.replicas import own_rows
from tests.support.steps import batches, network


def own_stages(model, schedule="1f1b", line=None):
    line = line or mesh()
    count = line.size() if schedule in ("gpipe", "1f1b") else max(4, line.size())
    return split_sequential(model, count)[line.get_local_rank() :: line.size()]


def pair(schedule="1f1b", loss=token_loss, how=None, tied=False, make=language_model, **options):
    """Return a pipeline and a single-process step of the same model, each with its modules."""
    grid = mesh("pp", "dp") if how else None
    stages = own_stages(make(tied), schedule, grid and grid["pp"])
    stages, reference = [wrapped(stage, how, grid and grid["dp"]) for stage in stages], make(tied)

    def settings(modules):
        optimizer = adan(modules)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        shared = {
            "max_grad_norm": 0.3,
            "local_norm": True,
            "micro_batches": 4,
            "loss_scale": DynamicScale(256, window=2),
        }
        return {"optimizer": optimizer, "scheduler": scheduler, **shared, **options}

    step = PipelineStep(stages, loss_fn=loss, schedule=schedule, mesh=grid, **settings(stages))
    return step, stages, TrainStep(reference, loss_fn=on_model(loss), **settings([reference])), reference


def matches_one_process(schedule, loss, how, tied):
    step, stages, single, reference = pair(schedule, getattr(common, loss), how, tied)
    index = {id(p): i for i, p in enumerate(reference.parameters())}
    by_name = {name: index[id(p)] for name, p in reference.named_parameters(remove_duplicate=False)}
    own = list(
        dict.fromkeys(
            by_name[name] for stage in stages for name, _ in getattr(stage, "module", stage).named_parameters()
        )
    )
    for seed, (rows, length) in enumerate([(8, 4), (16, 4), (10, 6), (3, 2), (8, 4), (5, 1), (1, 3)]):
        x, y = batch = text(rows, length, seed)
        x, y = own_rows(batch, mesh("pp", "dp")["dp"]) if how else batch
        report, expected = step(x, target=y), single(*batch)
        common.assert_same_report(report, expected)
        torch.testing.assert_close(report.local_norms, expected.local_norms[own], rtol=1e-4, atol=1e-7)
    common.assert_same_weights(stages, reference)


def each_replica_pads_to_its_own_length(how):
    """A length that a pipeline knows costs no extra forward, whatever the other's is."""
    step, stages, single, reference = pair(how=how)
    replica, forwards = mesh("pp", "dp")["dp"].get_local_rank(), []
    getattr(stages[0], "module", stages[0]).register_forward_hook(lambda *_: forwards.append(None))
    for lengths in [(2, 3), (3, 2), (3, 5), (2, 2), (3, 3)]:
        shares = [text(4 + 2 * index, length, length) for index, length in enumerate(lengths)]
        forwards.clear()
        common.assert_same_report(step(shares[replica][0], target=shares[replica][1]), single.accumulate(shares))
    assert len(forwards) == 4
    common.assert_same_weights(stages, reference)


def only_the_ends_need_the_batch():
    step, stages, single, reference = pair()
    first, last = dist.get_rank() == 0, dist.get_rank() == dist.get_world_size() - 1
    for rows in (8, 10, 8):
        x, y = text(rows)
        common.assert_same_report(step(*[x] * first, target=y if last else None), single(x, y))
    parts = [text(2, 3), text(5, 1)]
    common.assert_same_report(step.accumulate(parts), single.accumulate(parts))
    common.assert_same_weights(stages, reference)


def the_verdict_is_one_collective():
    step, *_ = pair(tied=True)
    x, y = text(8)
    step(x, target=y)
    with common.collectives() as seen:
        step(x, target=y)
    assert seen.total() == 1


def all_stages_skip_together():
    step, stages, single, reference = pair(loss_scale=None, max_skips=1)
    scaled, scaled_stages, *_ = pair(precision="fp16")
    x, y = text(8)
    poison = [math.inf if dist.get_rank() == 0 else 1]
    for stage in (stages[0], scaled_stages[0]):
        next(stage.parameters()).register_hook(lambda grad: grad * poison[0])
    assert [(report.overflow, report.loss_scale) for report in [scaled(x, target=y) for _ in range(2)]] == [
        (True, 256),
        (True, 128),
    ]
    step(x, target=y)
    with pytest.raises(DivergenceError, match=r"Involved: 0\.weight") as caught:
        step(x, target=y)
        step.check()
    assert (caught.value.explanation.rank, caught.value.explanation.phase) == (0, "backward")
    poison[0] = 1
    empty = step(x, target=torch.full_like(y, -100))
    assert (empty.skipped, empty.overflow) == (True, False)
    expected = single(x, y)
    common.assert_same_report(step(x, target=y), expected)
    assert scaled(x, target=y).grad_norm.item() == pytest.approx(expected.grad_norm.item(), rel=1e-2)
    common.assert_same_weights(stages, reference)


def batch_norm_sees_true_rows_and_no_poison():
    step, stages, single, reference = pair(loss=nn.functional.mse_loss, make=lambda _: network(), loss_scale=None)
    for index, (x, y) in enumerate(batches(3, rows=10)):
        x = x * math.nan if index == 1 else x
        common.assert_same_report(step(x, target=y), single(x, y))
    common.assert_same_weights(stages, reference)
    found = step.explain()
    assert (found.module, found.bad_input, found.micro_batch) == ("0", True, 0)


class Embed(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).transpose(0, 1), tokens > 1


class Head(nn.Linear):
    def forward(self, hidden, mask):
        return super().forward(hidden.relu_().transpose(0, 1)) * mask[..., None]


def tuples_frozen_stages_and_stated_ties(schedule):
    def both():
        torch.manual_seed(0)
        return Embed(7, 5), Head(5, 7)

    stage, reference = both()[dist.get_rank()], nn.ModuleList(both())
    reference[1].weight = reference[0].weight
    with pytest.raises(ValueError, match="no stage has"):
        PipelineStep(stage, adan([stage]), token_loss, tied=[("weight", "wieght")])
    step = PipelineStep(
        stage, adan([stage]), token_loss, schedule=schedule, micro_batches=2, tied=[("stage0.weight", "stage1.weight")]
    )
    single = TrainStep(reference, adan(reference), lambda m, x, y: token_loss(m[1](*m[0](x)), y))
    for trainable in (True, False, True):
        stage.weight.requires_grad_(trainable), reference[0].weight.requires_grad_(trainable)
        x, y = text(5)
        common.assert_same_report(step(x, target=y), single(x, y))
    common.assert_same_weights([stage], reference[dist.get_rank()])


def sixteen_bit_weights_lose_nothing():
    stage = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(stage.weight)
    step = PipelineStep(
        stage, torch.optim.SGD(stage.parameters(), lr=0), lambda y, _: y.mean(), micro_batches=512, max_grad_norm=None
    )
    step(torch.ones(512, 1, dtype=torch.bfloat16))
    assert stage.weight.grad == 1


def mistakes_are_raised_on_all_ranks():
    stage, rank = nn.Linear(2, 2), dist.get_rank()
    for message, stages, make, options in [
        ("schedule", stage, adan, {"schedule": "fast"}),
        ("one stage per rank", [stage] * (1 + rank), adan, {}),
        ("equally many", [stage] * (1 + rank), adan, {"schedule": "interleaved"}),
        ("DDP", stage, lambda modules: LBFGS(modules[0].parameters()), {}),
        ('named "pp"', stage, adan, {"mesh": mesh("dp", "tp")}),
        ("DDP spans", wrapped(stage, "ddp"), adan, {}),
    ]:
        with pytest.raises(ValueError, match=message):
            PipelineStep(stages, make([stage]), None, **options)
    step = PipelineStep(stage, adan([stage]), lambda output, _: output.mean())
    with pytest.raises(RuntimeError, match="shapes"):
        step(torch.ones(1, 3))
    assert not step(torch.ones(1, 2)).skipped


class LastStage(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, hidden, labels):
        return common.row_loss(self.layers(hidden), labels)


def mindformers_adapter():
    for clip, local in ((True, False), (False, True)):
        (stage,), reference = own_stages(language_model()), language_model()
        cell = MFPipelineWithLossScaleCell(
            LastStage(stage) if dist.get_rank() else stage, adan([stage]), clip, 0.3, torch.tensor([8.0]), 2, local
        )
        expected = TrainStep(
            reference, adan([reference]), on_model(common.row_loss), max_grad_norm=0.3 if clip else None
        )(*text(5))
        loss, overflow, scale, lr, norm, *rest = cell(*text(5))
        assert (loss.item(), overflow, scale, lr) == (pytest.approx(expected.loss.item()), False, 8, 0.05)
        assert norm.item() == pytest.approx(expected.grad_norm.item()) if clip else norm is None
        assert [len(part) for part in rest] == [len(list(stage.parameters()))] * 2 * local
        common.assert_same_weights([stage], reference)


class Branch(nn.Linear):
    def forward(self, x):
        return x @ self.weight, self.bias.exp()


class Join(nn.Module):
    def forward(self, pair):
        return pair[0] * pair[1]


def zero_bubble_reaches_weights_beside_the_input():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), Branch(3, 3), Join(), nn.Linear(3, 1))

    model, reference, (x, y) = make(), make(), batches(1)[0]
    stages = [model[:1], model[1:2], model[2:3], model[3:]][dist.get_rank() :: 2]
    step = PipelineStep(stages, adan(stages), nn.functional.mse_loss, schedule="zero-bubble", micro_batches=2)
    single = TrainStep(reference, adan([reference]), on_model(nn.functional.mse_loss))
    common.assert_same_report(step(x, target=y), single(x, y))
    common.assert_same_weights(stages, reference)


def ties_that_would_drift_are_refused():
    (stage,), rank = own_stages(language_model(tied=True)), dist.get_rank()
    with pytest.raises(ValueError, match="optimized alike"):
        PipelineStep(stage, torch.optim.AdamW(stage.parameters(), weight_decay=0.1 * rank), token_loss)
    with pytest.raises(ValueError, match="groups of names"):
        PipelineStep(stage, adan([stage]), token_loss, tied=("0.weight", "5.weight"))
    step = PipelineStep(stage, adan([stage]), token_loss)
    stage.requires_grad_(rank == 1)
    with pytest.raises(ValueError, match="frozen on only some"):
        step(text(4)[0], target=text(4)[1])


def a_stage_may_have_nothing_to_train():
    stage = nn.Tanh() if dist.get_rank() else nn.Linear(3, 1)
    optimizer = torch.optim.SGD([{"params": stage.parameters()}], lr=0.1 + dist.get_rank())
    step, (x, y) = PipelineStep(stage, optimizer, nn.functional.mse_loss, local_norm=True), batches(1)[0]
    first, second = step(x, target=y), step(x, target=y)
    assert (second.loss < first.loss, second.lr, len(second.sizes)) == (True, 0.1, 2 - 2 * dist.get_rank())
    step.save("idle-stage"), step.load("idle-stage")
    by_group = PipelineStep(stage, optimizer, nn.functional.mse_loss, local_norm="group")(x, target=y)
    assert by_group.local_norms.tolist() == [0 if dist.get_rank() else pytest.approx(by_group.grad_norm.item())]


def validation_on_one_stage():
    step, stages, single, reference = pair(how="fsdp")
    grid = mesh("pp", "dp")
    for seed in range(3):
        x, y = own_rows(batch := text(10, 2 + seed, seed), grid["dp"])
        common.assert_same_report(step(x, target=y), single(*batch))
        if grid["pp"].get_local_rank() == 0:
            with torch.no_grad():
                stages[0](x)
    common.assert_same_weights(stages, reference)


def float16_with_a_count_of_all_elements(how):
    def summed(output, target):
        counted = target != 0
        return ((output.float() - target) * counted).square().sum(), counted.sum()

    def make(_):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2000))

    step, _, single, _ = pair(loss=summed, how=how, make=make, precision="fp16", loss_scale=2.0**16)
    batch = torch.randn(10, 3), torch.randn(10, 2000)
    batch[1][: 0 if how or on_gpu() else 3] = 0  # The host can see that a first part counts nothing.
    x, y = own_rows(batch, mesh("pp", "dp")["dp"]) if how else batch
    report, expected = step(x, target=y), single(*batch)
    assert (report.skipped, report.loss.item()) == (False, pytest.approx(expected.loss.item(), rel=1e-3))
    assert report.grad_norm.item() == pytest.approx(expected.grad_norm.item(), rel=1e-2)


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x).tanh())


class Reentrant(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


def zero_bubble_with_a_backward_that_does_not_split(kind):
    def make():
        torch.manual_seed(0)
        layer = {"twice": Twice, "reentrant": Reentrant, "compiled": nn.Linear}[kind]
        return nn.Sequential(nn.Linear(3, 3), layer(3, 3), layer(3, 3), nn.Sequential(layer(3, 3), nn.Linear(3, 1)))

    model, reference = make(), make()
    stages = [model[index : index + 1] for index in range(dist.get_rank(), 4, 2)]
    for stage in stages if kind == "compiled" else ():
        stage.forward = torch.compile(stage.forward, backend="aot_eager")
    step = PipelineStep(stages, adan(stages), nn.functional.mse_loss, schedule="zero-bubble", micro_batches=2)
    single = TrainStep(reference, adan([reference]), on_model(nn.functional.mse_loss))
    for x, y in batches(2):
        common.assert_same_report(step(x, target=y), single(x, y))
    common.assert_same_weights(stages, reference)


class WithLengths(nn.Linear):
    def forward(self, x):
        return super().forward(x), (x[..., 0] != 0).sum(1)


class Recurrent(nn.GRU):
    def forward(self, pair):
        return super().forward(nn.utils.rnn.pack_padded_sequence(*pair, batch_first=True, enforce_sorted=False))[1][0]


def lengths_may_cross_a_boundary():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(WithLengths(3, 3), Recurrent(3, 3), nn.Tanh(), nn.Linear(3, 1))

    model, reference, x, y = make(), make(), torch.randn(4, 5, 3), torch.randn(4, 1)
    x[1, 2:] = 0
    stages = [model[index : index + 1] for index in range(dist.get_rank(), 4, 2)]
    step = PipelineStep(stages, adan(stages), nn.functional.mse_loss, schedule="interleaved", micro_batches=2)
    single = TrainStep(reference, adan([reference]), on_model(nn.functional.mse_loss))
    common.assert_same_report(step(x, target=y), single(x, y))


def mindformers_inputs_are_routed():
    class Stage(nn.Linear):
        def __init__(self, forward):
            super().__init__(1, 1)
            self.forward = lambda *inputs: forward(*inputs) + 0 * self.weight.sum()
            self.forward.__signature__ = inspect.signature(forward)

    inputs = [torch.full((2,), value) for value in (1.0, 2.0, 3.0)]
    for first, last, expected in [
        (lambda x, mask: x + mask, lambda h, labels, weights=1: (h + 10 * labels * weights).mean(), 33),
        (lambda x, mask=0: x + mask, lambda h, labels=0, weights=1: (h + 10 * labels * weights).mean(), 33),
        (lambda x: x, lambda h, labels, weights=1: (h + 10 * labels * weights).mean(), 61),
        (lambda x, y=0, mask=0: x, lambda h, y, mask=1: (h + 10 * y + 100 * mask).mean(), 321),
        (lambda x, mask=0: x, lambda h, mask=0, y=0: (h + 10 * y + 100 * mask).mean(), 231),
        (lambda x, a, b: x, lambda h, y=0: (h + 10 * y).mean(), 31),
        (lambda x, a, y: x, lambda h, y, weights=1: (h + 10 * y * weights).mean(), 31),
        (lambda x: x, lambda *values: sum(values).mean(), 6),
    ]:
        stage = Stage(last if dist.get_rank() else first)
        assert MFPipelineWithLossScaleCell(stage, adan([stage]))(*inputs)[0] == expected
