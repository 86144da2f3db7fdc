"""Pipelines with keyword batches, against one process."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from surestep import Loss, PipelineStep, TrainingWarning, TrainStep, load_weights, split_model
from surestep.plugins import drift
from tests.ranks import common
from tests.ranks.common import adan, mesh, wrapped
from tests.ranks.disagreements import flip_a_bit
from tests.support.causal_models import causal_model, on_meta, padded_batch


def own_stages(model, schedule="1f1b", line=None):
    line = line or mesh()
    count = line.size() if schedule in ("gpipe", "1f1b") else 4
    return split_model(model, count)[line.get_local_rank() :: line.size()]


def sharded(stage, line):
    for block in stage.model.layers:
        torch.distributed.fsdp.fully_shard(block, mesh=line)
    return torch.distributed.fsdp.fully_shard(stage, mesh=line)


def pair(kind, schedule="1f1b", how=None, loss_fn=None, checks="warn"):
    """Return a pipeline and a single-process step of the same model, each with its modules."""
    grid, reference = mesh("pp", "dp") if how else None, causal_model(kind)
    stages = own_stages(causal_model(kind), schedule, grid and grid["pp"])
    stages = [sharded(s, grid["dp"]) if how == "fsdp" else wrapped(s, how, grid and grid["dp"]) for s in stages]
    step = PipelineStep(stages, adan(stages), loss_fn, schedule=schedule, mesh=grid, micro_batches=4, checks=checks)
    on_model = loss_fn and (lambda model, **batch: loss_fn(model(**batch), batch["labels"]))
    return step, stages, TrainStep(reference, adan([reference]), on_model, checks={"no_ddp": None}), reference


def share(batch, how):
    """The first replica gets fewer rows than the other."""
    rows = (slice(3), slice(3, None))[mesh("pp", "dp")["dp"].get_local_rank()] if how else slice(None)
    return {name: value[rows] for name, value in batch.items()}


def matches_one_process(kind, schedule, how):
    step, stages, single, reference = pair(kind, schedule, how, checks="raise")
    batches = [padded_batch(rows, length, rows) for rows, length in [(8, 7), (5, 4), (8, 7)]]
    for batch in batches:
        common.assert_same_report(step(**share(batch, how)), single(**batch))
    assert step.evaluate(share(batch, how) for batch in batches) == pytest.approx(single.evaluate(batches), 1e-5)
    common.assert_same_report(step(**share(batches[0], how)), single(**batches[0]))
    common.assert_same_weights(stages, reference)


def with_accuracy(output, labels):
    counted = labels[:, 1:] != -100
    hits = (output.logits[:, :-1].argmax(-1) == labels[:, 1:]).sum()
    return {"loss": output.loss, "accuracy": Loss(sum=hits, count=counted.sum()), "tokens": Loss(sum=counted.sum())}


def metrics_and_every_form_of_batch():
    step, stages, single, reference = pair("gpt2", loss_fn=with_accuracy)
    batch, other = padded_batch(), padded_batch(3, 5)
    without_labels = {name: batch[name] for name in batch if name != "labels" or dist.get_rank()}
    for report, expected in [
        (step(batch), single(**batch)),
        (step(**without_labels), single(**batch)),
        (step.accumulate([batch, other]), single.accumulate([batch, other])),
    ]:
        common.assert_same_report(report, expected)
        torch.testing.assert_close(report.metrics, expected.metrics)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = step.evaluate([batch, other])
    assert (found, sorted(found)) == (pytest.approx(single.evaluate([batch, other])), ["accuracy", "loss", "tokens"])
    common.assert_same_weights(stages, reference)
    step, _, single, _ = pair("gpt2")
    tokens, labels = batch["input_ids"], batch["labels"]
    common.assert_same_report(step(tokens, target=labels), single(input_ids=tokens, labels=labels))


def evaluate_has_no_dropout_and_leaves_no_trace():
    reference, batch = causal_model("gpt2", resid_pdrop=0.5).eval(), padded_batch()
    (stage,) = own_stages(causal_model("gpt2", resid_pdrop=0.5))
    step = PipelineStep(stage, torch.optim.SGD(stage.parameters(), lr=0), micro_batches=2)
    expected, random = reference(**batch).loss.item(), torch.get_rng_state()
    assert step.evaluate([batch]) == {"loss": pytest.approx(expected)}
    assert torch.equal(torch.get_rng_state(), random)
    assert (step.steps, all(module.training for module in stage.modules())) == (0, True)
    assert step(**batch).loss.item() != pytest.approx(expected)
    with pytest.raises(ValueError, match="no batch"):
        step.evaluate([])


def a_replica_may_run_out_of_batches(how):
    step, _, single, _ = pair("llama", how=how)
    batches = [padded_batch(4, 3 + seed, seed) for seed in range(3)]
    own = batches[mesh("pp", "dp")["dp"].get_local_rank() :: 2]
    assert step.evaluate(own) == pytest.approx(single.evaluate(batches), 1e-5)


def from_files_to_another_cut_and_the_whole_model():
    reference, batch = causal_model("qwen3"), padded_batch()
    reference.save_pretrained("qwen3", max_shard_size="8KB")
    dist.barrier()
    stages = own_stages(on_meta("qwen3"))
    load_weights(stages, "qwen3")
    step, single = PipelineStep(stages, adan(stages), micro_batches=2), TrainStep(reference, adan([reference]))
    common.assert_same_report(step(**batch), single(**batch))
    step.save("cut-in-two")
    stages, whole = own_stages(causal_model("qwen3", seed=1), "interleaved"), causal_model("qwen3", seed=1)
    step, resumed = PipelineStep(stages, adan(stages), schedule="interleaved"), TrainStep(whole, adan([whole]))
    step.load("cut-in-two"), resumed.load("cut-in-two")
    expected = single(**batch)
    common.assert_same_report(step(**batch), expected)
    common.assert_same_report(resumed(**batch), expected)
    common.assert_same_weights([*stages, whole], reference)


class First(nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids) * attention_mask[..., None]


class Last(nn.Linear):
    def forward(self, hidden, *, labels, attention_mask=None):
        logits = super().forward(hidden.cumsum(1) * attention_mask[..., None])
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def stages_by_hand_get_the_keywords_that_they_name():
    def both():
        torch.manual_seed(0)
        return nn.ModuleList([First(32, 4), Last(4, 32)])

    def loss(model, input_ids, attention_mask, labels):
        return model[1](model[0](input_ids, attention_mask), labels=labels, attention_mask=attention_mask)

    stage, reference, batch = both()[dist.get_rank()], both(), padded_batch()
    step, single = PipelineStep(stage, adan([stage]), micro_batches=4), TrainStep(reference, adan(reference), loss)
    common.assert_same_report(step(**batch), single(**batch))
    assert step.evaluate([batch]) == pytest.approx(single.evaluate([batch]))
    with pytest.raises(TypeError, match="No stage takes mask"):
        step(**batch, mask=batch["attention_mask"])
    common.assert_same_weights([stage], reference[dist.get_rank()])


def tied_copies_that_differ_are_told_and_a_load_heals_them():
    (step, (stage,), _, _), batch = pair("gpt2", checks="raise"), padded_batch()
    table = stage.lm_head.weight if dist.get_rank() else stage.transformer.wte.weight
    with mock.patch.object(drift, "_PERIOD", 1):
        for _ in range(9):
            step(**batch)
        if dist.get_rank():
            flip_a_bit(table)
        with pytest.raises(TrainingWarning, match=r"transformer\.wte\.weight has other bits on rank 1"):
            for _ in range(8):
                step(**batch)
    step = PipelineStep(stage, adan([stage]))
    table.detach().add_(dist.get_rank())
    with pytest.warns(TrainingWarning, match="replica_drift"):
        step.save("untied")
    step.load("untied")
    assert len(set(common.gathered(repr(table.tolist())))) == 1


def mistakes_in_sharing_out_the_stages_are_told():
    rank, batch = dist.get_rank(), padded_batch()

    def build(stages, trained=None):
        return PipelineStep(stages, adan(trained or stages), schedule="interleaved")

    for model in causal_model("gpt2"), nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))):
        for count, own, order in (
            (4, slice(2 * rank, 2 * rank + 2), "0, 2, 1, 3"),
            (3, slice(2 * rank, None, 3), "0, 2"),
        ):
            with pytest.raises(ValueError, match=rf"would run \[{order}\].*\[r::2\]"):
                build(split_model(model, count)[own])
        with pytest.warns(UserWarning, match="other ranks' stages"):
            build(own_stages(model), [model])
    with pytest.warns(UserWarning, match="cut into 4 stages"):
        build([split_model(model, 4)[rank]])
    with pytest.raises(ValueError, match="cut into 4 stages"):
        build([split_model(causal_model("gpt2"), 4)[rank]])
    with pytest.raises(TypeError, match="return_tensors"):
        build(own_stages(causal_model("gpt2")))(input_ids=batch["input_ids"].tolist())
    with pytest.raises(ValueError, match="load_weights"):
        build(own_stages(on_meta("gpt2")))
