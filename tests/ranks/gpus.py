"""What only ranks with GPUs of their own show. These run on the simulated ones."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from surestep import Guard, Run, TrainStep
from tests.ranks import common
from tests.ranks.common import adan, language_model, mesh, on_model, text, token_loss, wrapped
from tests.ranks.optimizers import build
from tests.ranks.replicas import own_rows
from tests.ranks.runs import adamw, shards
from tests.support.cuda import host_waits
from tests.support.tensors import assert_identical


def as_most_scripts_do():
    """Leave the CPU as the default device, so that all that belongs on a GPU must be put there."""
    return torch.device("cpu")


def the_host_waits_once_a_step(how):
    """The first steps also learn the metrics' names and a pipeline's shapes."""
    x, y = own_rows(text(8)) if how != "pipeline" else text(8)
    if how.startswith("guard"):
        model = wrapped(language_model(), how.split()[1])
        step = Guard(model, adamw([model]), max_grad_norm=1.0, loss_scale=4, ema=0.5)
    else:
        step, _, _ = build(how, adamw, max_grad_norm=1.0, loss_scale=4, ema=0.5, micro_batches=2)
    if how in ("ddp", "fsdp"):
        step(*text(8, seed=dist.get_rank()))  # The audit needs two rows on every rank.
    found = []
    for _ in range(28):  # The replicas are compared in every 24th.
        with as_most_scripts_do(), host_waits() as waits:
            if how.startswith("guard"):
                step.backward(token_loss(model(x), y)[0])
                step.step()
            else:
                step(x, target=y) if how == "pipeline" else step(x, y)
        found.append(waits)
    assert found[2:] == [["event"]] * 26, [each for each in enumerate(found) if each[0] > 1 and each[1] != ["event"]]


def assert_trains_like_one_process(model, folder):
    reference = language_model()
    single = TrainStep(reference, adan([reference]), on_model(token_loss), max_grad_norm=0.3)
    batches = [text(6, seed=seed) for seed in range(3)]
    own = [own_rows(batch) for batch in batches]
    with as_most_scripts_do():
        step = TrainStep(model, adan([model]), on_model(token_loss), max_grad_norm=0.3, micro_batches=2)
        reports = [step(*rows) for rows in Run(step, own, folder, epochs=1, progress=False)]
        found = step.evaluate(own)
    for report, batch in zip(reports, batches, strict=True):
        common.assert_same_report(report, single(*batch))
    torch.testing.assert_close(found, single.evaluate(batches), rtol=1e-5, atol=0)


def any_way_to_name_the_backend_works(backend):
    """The launch's own group was made without a name."""
    group = dist.new_group(backend=backend) if backend else None
    assert backend or dist.get_backend() == "undefined"
    assert_trains_like_one_process(DistributedDataParallel(language_model(), process_group=group), f"named-{backend}")


def ddp_needs_no_current_device():
    model = DistributedDataParallel(language_model())
    step = TrainStep(model, adan([model]), on_model(token_loss))
    batch = own_rows(text(6))
    with as_most_scripts_do(), torch.cuda.device(3):
        for _ in Run(step, range(2), "no-current-device", epochs=1, progress=False):
            step(*batch)
        assert (step.audit(*batch), step.steps) == ([], 2)
        step.evaluate([batch])


def offloaded_shards_match_one_process():
    model = fully_shard(language_model().cpu(), mesh=mesh(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert_trains_like_one_process(model, "offloaded")


def a_run_saves_and_resumes(how):
    """A thread writes the checkpoints, and a new thread starts on GPU 0."""

    def run(folder, steps):
        step, _, train = build(how, adamw, ema=0.5)
        for number in Run(step, range(4), folder, steps=steps, save_every=2, progress=False):
            train(number)
        return shards(step)

    run(f"parts-{how}", 3)
    assert_identical(run(f"parts-{how}", 5), run(f"whole-{how}", 5))
