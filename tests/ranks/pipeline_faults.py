"""Something goes wrong on one rank of a pipeline."""

import contextlib
import copy
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from surestep import PipelineStep
from tests.ranks import common, language_models
from tests.ranks.common import adan, mesh, text, token_loss
from tests.ranks.pipelines import pair
from tests.support.causal_models import padded_batch


@contextlib.contextmanager
def refused(step, stages, rank, kind, message):
    """All ranks raise, by `check` at the latest, and nothing changes. `rank` is None if all fail alike."""
    step.check()
    steps, before = step.steps, [copy.deepcopy(stage.state_dict()) for stage in stages]
    with pytest.raises(kind, match=message if rank is None else f"(?s)On rank {rank}: .*{message}"):
        yield
        step.check()
    assert step.steps == steps
    for stage, state in zip(stages, before, strict=True):
        assert all(torch.equal(*map(common.whole, (state[name], now))) for name, now in stage.state_dict().items())


class Fault:
    """Raises on one rank, in the second call after it was set."""

    def __init__(self):
        self.calls_left = 0

    def set(self, rank):
        self.calls_left = 2 * (dist.get_rank() == rank)

    def __call__(self, *_):
        self.calls_left -= 1
        if self.calls_left == 0:
            raise KeyError("no luck")


def every_kind_of_error_reaches_all(schedule, how):
    def loss(logits, labels):
        in_loss()
        return token_loss(logits, labels)

    def watch(module, args, output):
        in_forward()
        if output.requires_grad:
            output.register_hook(in_backward)

    in_loss, in_forward, in_backward = Fault(), Fault(), Fault()
    step, stages, single, reference = pair(schedule, loss, how, tied=True)
    getattr(stages[0], "module", stages[0]).register_forward_hook(watch)
    rank, last, batch = dist.get_rank(), dist.get_world_size() - 1, text(16)
    x, y = (part.chunk(2)[mesh("pp", "dp")["dp"].get_local_rank()] for part in batch) if how else batch
    mistakes = [
        (last, KeyError, "no luck", lambda: (in_loss.set(last), step(x, target=y))),
        (last, IndexError, "out of bounds", lambda: step(x, target=y + 200 * (rank == last))),
        (0, ValueError, "first dimension", lambda: step(x, target=y[: 3 if rank == 0 else None])),
        (last, ValueError, "first dimension", lambda: step(x, target=y[: 3 if rank == last else None])),
        (last, ValueError, "rows", lambda: step(x[:4], target=y[:4]) if rank == last else step(x, target=y)),
        (0, ValueError, "no input", lambda: step(*[x] * (rank > 0), target=y)),
        (1, ValueError, "list of micro-batches", lambda: step.accumulate([(x, y)] * (rank != 1))),
    ]
    if how != "fsdp":
        mistakes += [
            (0, IndexError, "out of range", lambda: step(x + 7 * (rank == 0), target=y)),
            (0, IndexError, "out of range", lambda: step(x[:, :1] + 7 * (rank == 0), target=y[:, :1])),
            (1, KeyError, "no luck", lambda: (in_forward.set(1), step(x, target=y))),
            (1, KeyError, "no luck", lambda: (in_backward.set(1), step(x, target=y))),
            (0, KeyError, "no luck", lambda: (in_backward.set(0), step(x, target=y))),
        ]
    common.assert_same_report(step(x, target=y), single(*batch))
    for culprit, kind, message, mistake in mistakes:
        with refused(step, stages, culprit, kind, message):
            mistake()
        common.assert_same_report(step(x, target=y), single(*batch))
    with refused(step, stages, last, KeyError, "no luck"):
        in_loss.set(last), step.evaluate([(x, y)] * 2)
    with refused(step, stages, last, ValueError, "fewer batches"):
        step.evaluate([(x, y)] * (1 if rank == last else 2))
    assert step.evaluate([(x, y)]) == pytest.approx(single.evaluate([batch]))
    common.assert_same_report(step(x, target=y), single(*batch))
    common.assert_same_weights(stages, reference)


def a_language_models_bad_batches():
    step, stages, single, reference = language_models.pair("gpt2")
    rank, batch = dist.get_rank(), padded_batch()
    for culprit, kind, message, own in [
        (1, TypeError, "needs `labels`", {name: batch[name] for name in batch if name != "labels"}),
        (1, ValueError, "differs from rank 0's", padded_batch(seed=rank)),
        (1, ValueError, "differs from rank 0's", padded_batch(length=5 + rank)),
        (1, ValueError, "differs", {name: batch[name] for name in batch if name != "attention_mask" or rank == 0}),
        (None, IndexError, "out of range", {**batch, "input_ids": batch["input_ids"] + 32}),
    ]:
        with refused(step, stages, culprit, kind, message):
            step(**own)
        common.assert_same_report(step(**batch), single(**batch))
    common.assert_same_weights(stages, reference)


def batch_norm_is_put_back():
    stage, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(8, 2)
    step = PipelineStep(stage, adan([stage]), nn.functional.mse_loss, micro_batches=2)
    with refused(step, [stage], 1, RuntimeError, "must match"):
        step(x, target=torch.ones(8, 3))


def a_sharded_stage_that_fails_midway():
    """On all replicas at once, the run goes on. On one, it ends, and so this scenario must be its launch's last."""
    step, stages, single, _ = language_models.pair("llama", how="fsdp")
    batch = padded_batch()
    own = language_models.share(batch, "fsdp")
    common.assert_same_report(step(**own), single(**batch))
    with refused(step, stages, None, IndexError, "out of range"):
        step(**own | {"input_ids": own["input_ids"] + 32})
    common.assert_same_report(step(**own), single(**batch))
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"(?s)Rank 1 failed with IndexError.*connections were closed"):
        step(**own | {"input_ids": own["input_ids"] + 32 * (dist.get_rank() % 2)})
    assert time.monotonic() - start < 30  # The group's own timeout is 60 s.
    print("SCENARIO PASSED", flush=True)  # The launch's barrier would fail.
    os._exit(0)
