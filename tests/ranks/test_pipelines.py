"""Pipelines of language models, and errors in pipelines. Each scenario runs on real ranks, and asserts there."""

import re

import pytest
import torch
import transformers as hf

from tests.clients.tiny_models import tokenizer
from tests.ranks.test_ranks import cases, torchrun
from tests.support.causal_models import causal_model
from tests.support.launch import ROOT, Launch

SCENARIOS = {
    2: [
        *cases(
            "language_models",
            "matches_one_process",
            ["gpt2", "1f1b", None, False],
            ["gemma2", "gpipe", None, True],
            ["mixtral", "interleaved", None, False],
            ["gpt2", "zero-bubble", None, False],
            ["llama", "zero-bubble", None, True],
        ),
        *cases("language_models", "metrics_and_every_form_of_batch"),
        *cases("language_models", "evaluate_has_no_dropout_and_leaves_no_trace"),
        *cases("language_models", "from_files_to_another_cut_and_the_whole_model"),
        *cases("language_models", "stages_by_hand_get_the_keywords_that_they_name"),
        *cases(
            "pipeline_faults",
            "every_kind_of_error_reaches_all",
            *(["1f1b", None, False], ["gpipe", None, True], ["interleaved", None, True], ["zero-bubble", None, False]),
        ),
        *cases("pipeline_faults", "a_language_models_bad_batches"),
        *cases("pipeline_faults", "batch_norm_is_put_back"),
        ("tests.support.manual", "run_examples", ("docs/pipelines.md", "ranks: 2")),
    ],
    4: [
        *cases("language_models", "matches_one_process", ["qwen3", "1f1b", "fsdp", False]),
        *cases("language_models", "a_replica_may_run_out_of_batches", ["ddp"]),
        *cases(
            "pipeline_faults",
            "every_kind_of_error_reaches_all",
            *(["1f1b", None, False], ["1f1b", "ddp", False], ["interleaved", "fsdp", False]),
        ),
        *cases("pipeline_faults", "a_sharded_stage_that_fails_midway"),
    ],
}


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    return {size: Launch(size, scenarios, tmp_path_factory.mktemp("ranks")) for size, scenarios in SCENARIOS.items()}


@pytest.mark.parametrize(
    ("size", "scenario"),
    [pytest.param(size, s, id=f"{size}-{s[1]}{list(s[2])}") for size in SCENARIOS for s in SCENARIOS[size]],
)
@pytest.mark.xdist_group("pipeline launches")
def test_scenario(launches, size, scenario):
    launches[size].check(scenario)


def test_the_example_learns_and_exports_what_from_pretrained_loads(tmp_path):
    for part in (causal_model("gpt2", resid_pdrop=0.1), tokenizer()):
        part.save_pretrained(tmp_path / "tiny")
    lines = ["2 3 4 5 6", "4 5 6"] * 10
    (tmp_path / "text").write_text("\n".join(lines))
    options = ["text", "--model=tiny", "--steps=10", "--lr=0.02", "--micro-batches=2"]
    printed = torchrun(ROOT / "examples" / "pipeline_lm.py", *options, cwd=tmp_path)
    before, after = map(float, re.search(r"Loss: (\S+) -> (\S+)", printed).groups())
    exported, found = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "pipelined/model", output_loading_info=True)
    batch = hf.AutoTokenizer.from_pretrained(tmp_path / "pipelined/model")(
        lines[-2:], padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        loss = exported(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
    assert (after < before / 2, loss.item(), any(found.values())) == (True, pytest.approx(after, abs=1e-4), False)
