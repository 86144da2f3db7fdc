import json
import math
import re

import pytest
import torch
import transformers as hf

from examples import finetune_lm
from surestep.cli import main
from tests.clients.tiny_models import gpt2, tokenizer


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for part in (hf.GPT2LMHeadModel(gpt2(dropout=0.1)), tokenizer()):
        part.save_pretrained("tiny")
    (tmp_path / "text").write_text("2 3 4 5 6 " * 40)

    def run(arguments="", text="text"):
        finetune_lm.main(f"{text} --model tiny --context 8 --steps 16 --lr 0.05 --save-every 5 {arguments}".split())
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("optimizer", ["adan", "adamw"])
def test_it_learns_and_an_interrupted_run_ends_the_same(run, monkeypatch, tmp_path, optimizer):
    options = f"--optimizer {optimizer} --micro-batches 2"
    before, after = map(float, re.findall(r"(\S+) nats", run(f"{options} --out whole")))
    assert after < 0.7 * before

    def interrupt(step, call=finetune_lm.TrainStep.__call__, **batch):
        if step.steps == 8:
            raise KeyboardInterrupt
        return call(step, **batch)

    with monkeypatch.context() as patch:
        patch.setattr(finetune_lm.TrainStep, "__call__", interrupt)
        with pytest.raises(SystemExit, match="Interrupted"):
            run(options)
    assert "Resuming after step 8." in run(options)
    models = (hf.GPT2LMHeadModel.from_pretrained(f"{folder}/model").state_dict() for folder in ("whole", "finetuned"))
    torch.testing.assert_close(*models, rtol=0, atol=0)
    rows = [json.loads(line) for line in (tmp_path / "finetuned/log.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows if "record" not in row] == [*range(1, 17)]
    assert [row["step"] for row in rows if "record" in row] == [10]
    assert main(["export", "finetuned/best", "finetuned/model/model.safetensors"]) == 0
    best = re.search(r"before: (\S+)", run("--model finetuned/model --steps 1 --out again"))[1]
    assert float(best) == pytest.approx(rows[10]["record"]["val_loss"], abs=1e-4)
    with pytest.raises(SystemExit, match="had another rows"):
        run(f"{options} --rows 3")


@pytest.mark.parametrize("start", [1 / 16, 1, 16])
def test_the_search_goes_on_until_the_best_rate_is_inside(start):
    losses = finetune_lm.search(lambda rate: abs(math.log(rate)), start)
    assert {0.5, 1, 2} <= losses.keys()


def test_the_search_reports_both_optimizers_and_saves_nothing(run, tmp_path):
    printed = run("--search --steps 3 --lr 0.2")
    for name in ("adan", "adamw"):
        best = min(re.findall(rf"^{name} at lr \S+: (\S+)", printed, re.MULTILINE), key=float)
        assert f"Best for {name}: {best}" in printed
    assert not (tmp_path / "finetuned").exists()


def test_bad_input_names_its_remedy(run, tmp_path):
    (tmp_path / "short").write_text("2 3 4")
    for part in (gpt2(), tokenizer()):
        part.save_pretrained("weightless")
    (tmp_path / "weightless/model").touch()
    for arguments, text, message in [
        ("", "missing", "Cannot read missing"),
        ("", "short", "has 3 tokens"),
        ("--context 17", "text", "at most 16 tokens"),
        ("--model .", "text", "Cannot load --model"),
        ("--model weightless", "text", "as a causal language model"),
        ("--out weightless", "text", "Cannot write"),
        ("--optimizer adamw --lr 1e30", "text", "lower --lr"),
        ("--out text", "text", "Cannot write"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(arguments, text)
