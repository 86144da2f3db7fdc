"""Adan under the Hugging Face Trainer."""

import pytest
import torch
import transformers as hf

from surestep import Adan
from tests.clients.tiny_models import gpt2


def train(folder, by_class, resume=None, **options):
    torch.manual_seed(1 if resume else 0)
    model = hf.GPT2LMHeadModel(gpt2(dropout=0.1))
    rows = [{"input_ids": row, "labels": row} for row in (torch.arange(12)[:, None] + torch.arange(8)) % 6]
    arguments = hf.TrainingArguments(
        folder,
        max_steps=12,
        save_steps=4,
        logging_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        weight_decay=0.02,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    if by_class:
        optimizer = {"optimizer_cls_and_kwargs": (Adan, {"lr": 5e-2})}
    else:
        optimizer = {"optimizers": (Adan(model.parameters(), lr=5e-2), None)}
    trainer = hf.Trainer(model, arguments, train_dataset=rows, **optimizer)
    trainer.train(resume_from_checkpoint=resume)
    assert isinstance(trainer.optimizer.optimizer, Adan)
    assert [group["initial_lr"] for group in trainer.optimizer.param_groups] == [5e-2] * (1 + by_class)
    assert trainer.optimizer.param_groups[0]["weight_decay"] == (0.02 if by_class else 0)
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return losses, model.state_dict(), trainer.optimizer.state_dict()["state"]


@pytest.mark.parametrize(("by_class", "bf16"), [(False, False), (True, True)])
def test_it_learns_and_resumes_bit_for_bit(tmp_path, by_class, bf16):
    whole = train(tmp_path / "whole", by_class, bf16=bf16)
    resumed = train(tmp_path / "resumed", by_class, str(tmp_path / "whole" / "checkpoint-4"), bf16=bf16)
    assert whole[0][-1] < 0.7 * whole[0][0]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
