"""A run that resumes under a callback is the run that its script describes."""

import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import transformers as hf

from surestep.integrations import lightning, transformers
from surestep.runtime.wrappers import without_accelerate
from tests.support import callbacks
from tests.support.callbacks import GOOD
from tests.support.steps import network
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
SAMPLES = Path(__file__).parents[1] / "samples"
DATA = GOOD[:2]


def train(framework, folder, resume=None, change=None, freeze=False, in_optimizer=True, rate=0.05, decay=0.01, **guard):
    """Train for three epochs, and save after each. `change(layer, optimizer, scheduler)` follows the second step."""
    made = []

    def make(params, lr):
        made[:] = params = list(params)
        for param in params[:2]:
            param.requires_grad_(not freeze)
        return torch.optim.AdamW(params if in_optimizer else params[2:], rate, weight_decay=decay)

    def after_step(number, optimizer, scheduler):
        if change is not None and number == 2:
            change(made[:2], optimizer, scheduler)

    if framework == "Trainer":

        class Changer(hf.TrainerCallback):
            def on_step_end(self, args, state, control, optimizer, lr_scheduler, **_):
                after_step(state.global_step, without_accelerate(optimizer, "optimizer"), lr_scheduler)

        callback = transformers.GuardCallback(**guard)
        options = {"save_strategy": "epoch", "num_train_epochs": 3}
        trainer, finish = callbacks.hugging_face(folder, DATA, make, [callback, Changer()], **options)
        trainer.train(resume and str(resume))
        return finish(), callback

    class Changer(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            after_step(trainer.global_step, trainer.optimizers[0], trainer.lr_scheduler_configs[0].scheduler)

    callback = lightning.GuardCallback(**guard)
    saver = pl.callbacks.ModelCheckpoint(folder, "checkpoint-{step}", save_top_k=-1, auto_insert_metric_name=False)
    options = {"max_epochs": 3, "enable_checkpointing": True, "resume": resume and f"{resume}.ckpt"}
    return callbacks.lightning(DATA, make, [callback, Changer(), saver], **options)[1], callback


def told_by(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome, _ = train(*arguments, **options)
    return outcome, [str(each.message) for each in caught if "The script" in str(each.message)]


def unfreeze(layer, *_):
    for param in layer:
        param.requires_grad_(True)


def freeze(layer, *_):
    for param in layer:
        param.requires_grad_(False)


def add_group(layer, optimizer, scheduler):
    unfreeze(layer)
    optimizer.add_param_group({"params": layer, "lr": 0.2})


def extend_group(layer, optimizer, scheduler):
    unfreeze(layer)
    optimizer.param_groups[0]["params"] += layer


CHANGES = {
    "unfrozen": {"change": unfreeze, "freeze": True},
    "frozen": {"change": freeze},
    "added": {"change": add_group, "freeze": True, "in_optimizer": False},
    "extended": {"change": extend_group, "freeze": True, "in_optimizer": False},
}


@pytest.fixture(params=["Trainer", "Lightning"])
def framework(request):
    return request.param


@pytest.mark.parametrize("name", CHANGES)
def test_what_the_run_has_changed_comes_from_the_checkpoint(framework, tmp_path, name):
    whole, _ = train(framework, tmp_path / "whole", **CHANGES[name])
    for folder, resume in (("once", "whole/checkpoint-2"), ("twice", "once/checkpoint-4")):
        found, told = told_by(framework, tmp_path / folder, tmp_path / resume, **CHANGES[name])
        assert_identical(found, whole)
        assert told == []


def test_what_the_script_has_changed_takes_effect(framework, tmp_path):
    first, _ = train(framework, tmp_path / "first", freeze=True, ema=0.9)
    found, (line,) = told_by(
        framework, tmp_path / "next", tmp_path / "first/checkpoint-4", rate=0.1, decay=0.3, ema=0.5
    )
    (group,) = found["optimizer"]["param_groups"]
    assert (group["lr"], group["weight_decay"]) == (pytest.approx(0.1 * 0.8**6), 0.3)
    assert not torch.equal(found["model"]["net.0.weight"], first["model"]["net.0.weight"])
    for change in ("after step 4", "lr from 0.05 to 0.1", "weight_decay from 0.01 to 0.3", "ema from 0.9 to 0.5"):
        assert change in line


def test_trainers_own_schedule_covers_an_added_group(tmp_path):
    class Adder(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, **_):
            if state.global_step == 1:
                model.net[0].requires_grad_(True)
                optimizer.add_param_group({"params": model.net[0].parameters(), "lr": 0.1, "initial_lr": 0.1})
                lr_scheduler.base_lrs.append(0.1)
                lr_scheduler.lr_lambdas.append(lr_scheduler.lr_lambdas[0])

    def run(resume):
        both = [transformers.GuardCallback(), Adder()]
        trainer, _ = callbacks.hugging_face(tmp_path, DATA, callbacks=both, save_strategy="epoch", num_train_epochs=2)
        trainer.model.net[0].requires_grad_(False)
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.train(resume)
        return trainer.model.state_dict()

    assert_identical(run(None), run(str(tmp_path / "checkpoint-2")))


def test_lightnings_own_finetuning_resumes(tmp_path):
    class Finetuning(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer)

    def make(params, lr):
        return torch.optim.AdamW([param for param in params if param.requires_grad], lr)

    def fit(epochs, order=1, resume=None):
        both = [lightning.GuardCallback(), Finetuning()][::order]
        return callbacks.lightning(DATA, make, both, max_epochs=epochs, resume=resume)

    fit(2)[0].save_checkpoint(tmp_path / "part.ckpt")
    _, whole = fit(3)
    for order in (1, -1):
        assert_identical(fit(3, order, tmp_path / "part.ckpt")[1], whole)


def average_of(outcome, callback):
    with callback.averaged():
        return outcome["model"]["net.4.weight"].clone()


def test_the_stored_version_1_goes_on_with_a_warmed_up_average(framework, tmp_path):
    # The samples are these runs after four steps. This one's average then was nearly the initial weights.
    sample = SAMPLES / f"{framework.lower()}_checkpoint_v1"
    found, callback = train(framework, tmp_path, sample, ema=0.999)
    whole, _ = train(framework, tmp_path)
    torch.testing.assert_close(found["model"]["net.4.weight"], whole["model"]["net.4.weight"])
    torch.testing.assert_close(average_of(found, callback), network()[4].weight, rtol=0, atol=2e-3)


def test_the_stored_version_2_goes_on(framework, tmp_path):
    sample = SAMPLES / f"{framework.lower()}_checkpoint_v2"
    found = average_of(*train(framework, tmp_path, sample, ema=0.9, **CHANGES["added"]))
    torch.testing.assert_close(found, average_of(*train(framework, tmp_path, ema=0.9, **CHANGES["added"])))
