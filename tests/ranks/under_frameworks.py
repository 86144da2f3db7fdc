"""Run by torchrun: a batch that is bad on one rank alone leaves no trace on any."""

import os
import sys

import torch

from surestep.integrations import lightning, transformers
from tests.support import callbacks, own_loops
from tests.support.callbacks import GOOD, with_bad
from tests.support.tensors import assert_identical

rank = int(os.environ["RANK"])
outcomes = []
for data in (GOOD, with_bad(4, 2, 1e25 if rank else 1)):
    own = [(x + rank, y) for x, y in data]
    if sys.argv[1] == "lightning":
        options = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2, "use_distributed_sampler": False}
        trainer, outcome = callbacks.lightning(own, callbacks=[lightning.GuardCallback()], **options)
        assert trainer.world_size == 2
    else:
        options = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
        trainer, finish = callbacks.hugging_face("out", own, callbacks=[transformers.GuardCallback()], **options)
        trainer.train()
        assert type(trainer.model_wrapped).__name__ == "DistributedDataParallel"
        outcome = finish()
    outcomes.append(outcome)
assert_identical(*outcomes)
if sys.argv[1] == "transformers":  # A step is skipped only if no rank has a label.
    tokens = torch.arange(2, 12).view(2, 5)
    nothing = torch.full_like(tokens, -100)
    mixed = nothing if rank else tokens
    (without, _), (found, counters) = (
        callbacks.language_model_run("out", tokens, labels, [transformers.GuardCallback()], ddp_backend="gloo")
        for labels in ([tokens, mixed], [tokens, nothing, mixed])
    )
    assert_identical(found, without)
    assert (counters["skips"], found["schedule"]) == (1, 2)
else:  # A Guard in manual optimization and under Fabric.
    own = [(x + rank, y) for x, y in GOOD]
    for run, options in ((own_loops.lightning, {"use_distributed_sampler": False}), (own_loops.fabric, {})):
        expected, *others = (
            run(own, how, "16-mixed", 0.1, strategy="ddp", devices=2, **options) for how in ("own", "guard", "theirs")
        )
        torch.testing.assert_close(others, [expected] * 2, atol=1e-3, rtol=0)
print("matches")
