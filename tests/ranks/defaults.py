"""What a pipeline does when nothing is asked for, on real ranks."""

import copy
import math
import random
from collections import OrderedDict

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from surestep import AdamW, PipelineStep, TrainStep
from surestep.cli import main
from tests.guard.test_average import by_formula
from tests.ranks import common
from tests.ranks.common import gathered, language_model, mesh, row_loss, text, whole, wrapped
from tests.ranks.pipelines import own_stages
from tests.support.steps import batches, mse
from tests.support.tensors import assert_identical


def a_loop_that_never_clipped_keeps_its_weights():
    plain = language_model()
    optimizer = torch.optim.SGD(plain.parameters(), lr=1e-3)
    (stage,) = own_stages(language_model())
    step = PipelineStep(stage, torch.optim.SGD(stage.parameters(), lr=1e-3), row_loss, micro_batches=2)
    for seed in range(3):
        step.micro_batches = 2**seed
        x, y = text(8, seed=seed)
        optimizer.zero_grad()
        row_loss(plain(x), y * 20).backward()
        optimizer.step()
        assert step(x, target=y * 20).grad_norm > 10
    common.assert_same_weights([stage], plain)


class Noisy(nn.Module):
    """Notes its masks, and a draw from each of the other two streams. `extra` makes ranks draw different amounts."""

    def __init__(self, extra=0):
        super().__init__()
        self.up = nn.Linear(64, 4)
        self.down = nn.Linear(4, 64)
        self.extra = extra
        self.draws = []

    def forward(self, x):
        mask = nn.functional.dropout(torch.ones_like(x))
        self.draws += [tuple(mask.flatten().tolist()), random.random(), np.random.random()]
        torch.rand(self.extra)
        return self.down(self.up(x * mask))


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def next_draws():
    return torch.rand(()).item(), random.random(), np.random.random()


def pipeline_of(stages, **options):
    optimizer = torch.optim.SGD(nn.ModuleList(stages).parameters(), lr=0.1, foreach=False)
    return PipelineStep(stages, optimizer, nn.functional.mse_loss, micro_batches=2, checks=None, **options)


def stages_draw_their_own_masks(schedule, how):
    grid = mesh("pp", "dp") if how else None
    own = [Noisy(dist.get_rank()) for _ in range(1 + (schedule == "interleaved"))]
    named = [nn.Sequential(OrderedDict({f"layer{index}": stage})) for index, stage in enumerate(own)]
    step = pipeline_of([wrapped(stage, how, grid and grid["dp"]) for stage in named], schedule=schedule, mesh=grid)
    x = torch.ones(4, 64)
    step(x, target=x)  # The first also tries the stages out, to learn their shapes.
    step.evaluate([(x, x)])
    for stage in own:
        stage.draws.clear()
    loaded = []

    def loader():
        for _ in range(2):
            loaded.append(next_draws())
            yield x, x

    seed_all(1)
    expected = [next_draws(), next_draws()]
    seed_all(1)
    step(x, target=x)
    step(x, target=x)
    step.evaluate(loader())
    assert loaded == expected == [next_draws(), next_draws()]
    draws = [draw for found in gathered([stage.draws for stage in own]) for each in found for draw in each]
    assert len(set(draws)) == len(draws) == 3 * 8 * len(own) * dist.get_world_size()


def tensor_parallel_ranks_share_their_masks():
    grid = mesh("pp", "tp")
    stage = parallelize_module(Noisy(), grid["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    pipeline_of([stage], mesh=grid)(torch.ones(4, 64), target=torch.ones(4, 64))
    first, its_partner, second, the_other = gathered(stage.draws[-3:])
    assert first == its_partner != second == the_other


def masks_repeat_in_a_replay_and_after_resuming():
    stage = Noisy()
    step = pipeline_of([stage])
    x = torch.ones(4, 64)
    step(x, target=x)
    saved = copy.deepcopy(step.state_dict())

    def go_on(step, stage, explains):
        stage.draws.clear()
        assert step(x, target=x * math.nan).skipped
        drawn = set(stage.draws)
        if explains:
            stage.draws.clear()
            step.explain()
            assert set(stage.draws) == drawn
        step(x, target=x)
        return stage.state_dict()

    expected = go_on(step, stage, explains=False)
    seed_all(5 + dist.get_rank())
    twin = Noisy()
    resumed = pipeline_of([twin])
    resumed.load_state_dict(saved)
    assert_identical(go_on(resumed, twin, explains=True), expected)


def averaged_buffers_resume(how):
    from safetensors.torch import load_file

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        if how == "pipeline":
            (model,) = own_stages(model)
            step = PipelineStep(model, AdamW(model.parameters(), 0.1), nn.functional.mse_loss, ema=0.9)
            return model, step, lambda x, y: step(x, target=y)
        outer = wrapped(model, how)
        step = TrainStep(outer, AdamW(model.parameters(), 0.1), mse, ema=0.9)
        return model, step, lambda x, y: step(x + dist.get_rank(), y)

    def state_of(model):
        return {name: whole(value).clone() for name, value in model.state_dict().items()}

    model, step, train = build(0)
    history = []
    for batch in (data := batches(4)):
        train(*batch)
        history.append(state_of(model))
        if len(history) == 2:
            step.save(f"averaged-{how}")
    twin, resumed, train = build(1)
    resumed.load(f"averaged-{how}")
    for batch in data[2:]:
        train(*batch)
    with step.averaged(), resumed.averaged():
        torch.testing.assert_close(state_of(model), by_formula(history, 0.9))
        assert_identical(state_of(twin), state_of(model))
    first, second = gathered(by_formula(history[:2], 0.9))
    if dist.get_rank() == 0:
        assert main(["export", "--average", f"averaged-{how}", f"{how}.safetensors"]) == 0
        torch.testing.assert_close(load_file(f"{how}.safetensors"), second | first)
