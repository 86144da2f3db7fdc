"""The pipeline's example, under torchrun."""

import re

import pytest
import torch
import transformers as hf

from tests.clients.tiny_models import tokenizer
from tests.ranks.test_ranks import torchrun
from tests.support.causal_models import causal_model
from tests.support.launch import ROOT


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
