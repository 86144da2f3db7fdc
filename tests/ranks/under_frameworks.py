"""Run by torchrun: Lightning, Trainer and Accelerate, which share a launch since importing them is slow."""

import os

import torch

from surestep.integrations import lightning, transformers
from tests.ranks import with_accelerate
from tests.support import callbacks, own_loops
from tests.support.callbacks import GOOD, with_bad
from tests.support.tensors import assert_identical

RANK = int(os.environ["RANK"])


def own(data):
    return [(x + RANK, y) for x, y in data]


def under_lightning(data):
    options = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2, "use_distributed_sampler": False}
    trainer, outcome = callbacks.lightning(data, callbacks=[lightning.GuardCallback()], **options)
    assert trainer.world_size == 2
    return outcome


def under_trainer(data):
    options = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
    trainer, finish = callbacks.hugging_face("out", data, callbacks=[transformers.GuardCallback()], **options)
    trainer.train()
    assert type(trainer.model_wrapped).__name__ == "DistributedDataParallel"
    return finish()


def a_batch_that_is_bad_on_one_rank_leaves_no_trace(train):
    assert_identical(train(own(GOOD)), train(own(with_bad(4, 2, 1e25 if RANK else 1))))


def a_step_is_skipped_only_if_no_rank_has_a_label():
    tokens = torch.arange(2, 12).view(2, 5)
    nothing = torch.full_like(tokens, -100)
    mixed = nothing if RANK else tokens
    (without, _), (found, counters) = (
        callbacks.language_model_run("out", tokens, labels, [transformers.GuardCallback()], ddp_backend="gloo")
        for labels in ([tokens, mixed], [tokens, nothing, mixed])
    )
    assert_identical(found, without)
    assert (counters["skips"], found["schedule"]) == (1, 2)


def a_guard_in_manual_optimization_and_under_fabric():
    for run, options in ((own_loops.lightning, {"use_distributed_sampler": False}), (own_loops.fabric, {})):
        expected, *others = (
            run(own(GOOD), how, "16-mixed", 0.1, strategy="ddp", devices=2, **options)
            for how in ("own", "guard", "theirs")
        )
        torch.testing.assert_close(others, [expected] * 2, atol=1e-3, rtol=0)


with_accelerate.run_all()  # First, since set_accelerator must start the process group itself.
a_batch_that_is_bad_on_one_rank_leaves_no_trace(under_trainer)
a_step_is_skipped_only_if_no_rank_has_a_label()
a_batch_that_is_bad_on_one_rank_leaves_no_trace(under_lightning)
a_guard_in_manual_optimization_and_under_fabric()
print("matches")
