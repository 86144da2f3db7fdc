"""GuardCallback under the real Trainer and the real Lightning."""

import itertools
import json
import math
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import transformers as hf

from benchmarks.peers import timm_adan
from surestep import LBFGS, DivergenceError
from surestep.integrations import lightning, transformers
from tests.guard.test_all_or_nothing import Halting
from tests.support import callbacks
from tests.support.callbacks import GOOD, with_bad
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
SAMPLE = Path(__file__).parents[1] / "samples" / "callback_state_v1.json"


@pytest.fixture(params=["Trainer", "Lightning"])
def run(request, tmp_path):
    def under_trainer(data, name="AdamW", precision=32, accumulate=1, limit=1.0, guard=None, guarded=True):
        trainer, outcome = callbacks.hugging_face(
            tmp_path,
            data,
            name,
            [transformers.GuardCallback(**guard or {})] * guarded,
            fp16=precision == "fp16",
            bf16=precision == "bf16",
            gradient_accumulation_steps=accumulate,
            max_grad_norm=limit,
        )
        trainer.train()
        assert repr(trainer.args.max_grad_norm) == repr(limit)
        return outcome()

    def under_lightning(data, name="AdamW", precision=32, accumulate=1, limit=1.0, guard=None, guarded=True):
        trainer, outcome = callbacks.lightning(
            data,
            name,
            [lightning.GuardCallback(**guard or {})] * guarded,
            {32: "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[precision],
            accumulate_grad_batches=accumulate,
            gradient_clip_val=limit,
        )
        assert trainer.gradient_clip_val == limit
        return outcome

    return under_trainer if request.param == "Trainer" else under_lightning


# timm's Adan counts a step even if no parameter has a gradient.
@pytest.mark.parametrize("name", ["AdamW", "AdamW fused", "Adan", timm_adan()])
@pytest.mark.parametrize(("precision", "accumulate"), [(32, 1), (32, 2), ("bf16", 1), ("fp16", 2)])
def test_a_run_with_a_bad_batch_ends_like_the_run_without(run, name, precision, accumulate):
    clean = run(GOOD, name, precision, accumulate)
    assert clean["schedule"] == 8 // accumulate
    for data in (with_bad(0, accumulate), with_bad(4, accumulate, 1e25), with_bad(8, accumulate)):
        # Under half the loss scale, small float16 gradients round otherwise.
        close = {"rtol": 0, "atol": 0} if precision != "fp16" or data[-1] is not GOOD[-1] else {"rtol": 0, "atol": 1e-3}
        found = run(data, name, precision, accumulate)
        for each in (found, clean):
            each["optimizer"].pop("param_groups", None)
        if precision == "fp16":  # The bias before a batch norm has a gradient of pure rounding.
            for key in ("net.0.bias", "net.1.running_mean"):
                found["model"][key] = clean["model"][key]
        torch.testing.assert_close(found, clean, **close)


@pytest.mark.parametrize("precision", [32, "fp16"])
@pytest.mark.parametrize("limit", [0.0, 0.05])
def test_it_clips_to_the_frameworks_limit(run, limit, precision):
    guarded, plain = (run(GOOD, "SGD", precision, limit=limit, guarded=on)["model"] for on in (True, False))
    torch.testing.assert_close(guarded, plain, rtol=0, atol=1e-3 if precision == "fp16" else 1e-6)
    other = run(GOOD, "SGD", precision, limit=limit, guard={"max_grad_norm": 0.5})["model"]
    assert not torch.allclose(other["net.4.weight"], plain["net.4.weight"], atol=1e-2)


@pytest.mark.parametrize(("precision", "skips"), [(32, 3), ("fp16", 11)])
def test_it_stops_loudly_and_logs(run, precision, skips, tmp_path):
    data, log = GOOD[:2] + with_bad(0)[:1] * 20, tmp_path / "run.jsonl"
    with pytest.raises(DivergenceError, match=f"{skips} steps in a row") as caught:
        run(data, precision=precision, guard={"max_skips": 2, "log": log})
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    assert (caught.value.step, [row["skipped"] for row in rows]) == (3, [False] * 2 + [True] * skips)
    assert (rows[0]["loss_scale"], rows[-1]["loss_scale"]) == (256 if precision == "fp16" else 1, 1)


def test_lost_weights_stop_the_run_at_once(run):
    with pytest.raises(DivergenceError, match="step 1 made"):
        run(GOOD, lambda params, lr: torch.optim.SGD(params, lr=math.inf))


def test_what_cannot_be_guarded_is_refused(run):
    with pytest.raises(ValueError, match="TrainStep"):
        run(GOOD, LBFGS)
    for options in ({"loss_scale": 2}, {"scheduler": None}, {"max_skip": 1}):
        with pytest.raises(TypeError, match=next(iter(options))):
            run(GOOD, guard=options)


@pytest.mark.parametrize("framework", [transformers, lightning])
@pytest.mark.parametrize("name", ["max_grad_norm", "ema", "log", "max_skip"])
def test_an_option_that_is_set_later_raises(framework, name):
    with pytest.raises(AttributeError, match=name):
        setattr(framework.GuardCallback(), name, 0.5)


def test_trainer_and_its_subclass_report_and_resume(tmp_path):
    class Logger(hf.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append(logs.get("surestep/skips"))

    def train(folder, resume=None):
        guard = transformers.GuardCallback(spike_threshold="auto")
        options = {"save_strategy": "steps", "save_steps": 4}
        trainer, outcome = callbacks.hugging_face(tmp_path / folder, with_bad(1), "Adan", [Logger(), guard], **options)
        trainer.train(resume)
        return outcome(), trainer.state

    seen = []
    whole, state = train("whole")
    assert seen[:9] == [row["surestep/skips"] for row in state.log_history[:9]] == [0, *[1] * 8]
    resumed, resumed_state = train("resumed", str(tmp_path / "whole" / "checkpoint-4"))
    assert_identical(resumed, whole)
    assert resumed_state.stateful_callbacks["surestep"] == state.stateful_callbacks["surestep"]
    stored, now = json.loads(SAMPLE.read_text()), state.stateful_callbacks["surestep"]
    assert (stored.pop("spikes"), stored) == (pytest.approx(now.pop("spikes"), rel=1e-3), now)


def test_trainer_keeps_its_limit_through_an_exception(tmp_path):
    trainer, _ = callbacks.hugging_face(tmp_path, GOOD, callbacks=[transformers.GuardCallback()], max_grad_norm=0.25)
    with trainer.model.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.train()
    assert trainer.args.max_grad_norm == 0.25


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_lightning_reports_and_resumes(tmp_path, package):
    def fit(epochs, **options):
        guard = lightning.GuardCallback(spike_threshold="auto")
        trainer, outcome = callbacks.lightning(
            with_bad(8), "Adan", [guard], max_epochs=epochs, pl=package, interval="epoch", **options
        )
        return trainer, (outcome, guard.state_dict())

    logger = package.loggers.CSVLogger(tmp_path)
    _, whole = fit(2, logger=logger, log_every_n_steps=1)
    header, *rows = (line.split(",") for line in Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [float(row[header.index("surestep/skips")]) for row in rows] == [0] * 8 + [1] * 9 + [2]
    assert whole[0]["schedule"] == 2  # An epoch that ends on a skip still counts.
    fit(1)[0].save_checkpoint(tmp_path / "part.ckpt")
    assert_identical(fit(2, resume=tmp_path / "part.ckpt")[1], whole)


def test_lightning_saves_no_unjudged_buffers(tmp_path):
    class Saver(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index == 0:
                trainer.save_checkpoint(tmp_path / "part.ckpt")

    callbacks.lightning(with_bad(0), callbacks=[lightning.GuardCallback(), Saver()], accumulate_grad_batches=3)
    assert torch.load(tmp_path / "part.ckpt")["state_dict"]["net.1.running_var"].tolist() == [1] * 5


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_training_step_that_returns_nothing_is_an_empty_skip(precision):
    data = [*GOOD[:3], (torch.ones(0, 3), torch.ones(0, 1)), *GOOD[3:]]
    assert_identical(
        *(callbacks.lightning(each, "Adan", [lightning.GuardCallback()], precision)[1] for each in (data, GOOD))
    )


def test_lightnings_unguardable_settings_are_refused():
    with pytest.raises(ValueError, match="by value"):
        callbacks.lightning(
            GOOD, callbacks=[lightning.GuardCallback()], gradient_clip_val=1, gradient_clip_algorithm="value"
        )

    class Manual(pl.Callback):
        def setup(self, trainer, module, stage):
            module.automatic_optimization = False

    with pytest.raises(ValueError, match="manual optimization"):
        callbacks.lightning(GOOD, callbacks=[Manual(), lightning.GuardCallback()])


def test_lightning_may_replace_the_optimizer_or_clip_by_itself():
    class Meddler(pl.Callback):
        def setup(self, trainer, module, stage):
            def configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm):
                torch.nn.utils.clip_grad_norm_(module.net[4].parameters(), gradient_clip_val * 2)

            module.configure_gradient_clipping = configure_gradient_clipping

        def on_train_epoch_start(self, trainer, module):
            trainer.strategy.setup_optimizers(trainer)

    plain, guarded = (
        callbacks.lightning(data, "SGD", [Meddler(), *guard], max_epochs=2, gradient_clip_val=0.01)[1]
        for data, guard in ((GOOD, []), (with_bad(3), [lightning.GuardCallback()]))
    )
    assert_identical(guarded, plain)


def test_lightnings_rate_finder_may_run_in_the_middle(tmp_path):
    class Finder(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                module.lr = 0.05
                self.lr_find(trainer, module)

    finder = Finder(num_training_steps=4, update_attr=False, attr_name="lr")
    trainer, outcome = callbacks.lightning(
        with_bad(3),
        callbacks=[lightning.GuardCallback(), finder],
        max_epochs=3,
        default_root_dir=tmp_path,
        gradient_clip_val=0.5,
    )
    assert (trainer.gradient_clip_val, all(tensor.isfinite().all() for tensor in outcome["model"].values())) == (
        0.5,
        True,
    )


def test_trainer_saves_no_torn_weights(tmp_path):
    trainer, _ = callbacks.hugging_face(
        tmp_path, GOOD, lambda params, lr: Halting(params, lambda: 1 / 0), [transformers.GuardCallback()]
    )
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    for action in (trainer.save_model, trainer.train):
        with pytest.raises(RuntimeError, match="torn"):
            action()
    trainer.model.load_state_dict(callbacks.Regressor().state_dict())
    trainer.save_model()


@pytest.mark.parametrize("framework", ["Trainer", "Lightning"])
def test_the_average_passes_over_skips_and_resumes(tmp_path, framework):
    def train(data, epochs=2, resume=None):
        if framework == "Trainer":
            guard, options = transformers.GuardCallback(ema=0.9), {"save_strategy": "epoch", "num_train_epochs": epochs}
            trainer, _ = callbacks.hugging_face(tmp_path, data, "our AdamW", [guard], **options)
            trainer.train(resume)
            model, saved = trainer.model, str(tmp_path / f"checkpoint-{len(data)}")
        else:
            guard = lightning.GuardCallback(ema=0.9)
            trainer, _ = callbacks.lightning(data, "our AdamW", [guard], max_epochs=epochs, resume=resume)
            model, saved = trainer.lightning_module, tmp_path / "run.ckpt"
            trainer.save_checkpoint(saved)
        weight = model.net[0].weight
        with guard.averaged():
            average = weight.detach().clone()
        assert not torch.equal(average, weight)
        return average, saved

    whole, _ = train(GOOD)
    assert_identical(train(with_bad(3))[0], whole)
    assert_identical(train(GOOD, resume=train(GOOD, epochs=1)[1])[0], whole)


@pytest.mark.parametrize("framework", ["Trainer", "Lightning"])
def test_rollback_mends_a_nan_in_the_weights(tmp_path, framework):
    def spoiling(params, lr):
        optimizer = torch.optim.Adam(weights := list(params), lr)
        counter = itertools.count()
        optimizer.register_step_post_hook(lambda *_: next(counter) == 12 and weights[0].data.fill_(math.nan) is None)
        return optimizer

    with pytest.warns(UserWarning, match="rollback: At step 13.*step 10 are back"):
        if framework == "Trainer":
            guard = transformers.GuardCallback(rollback=lambda: trainer.model(*GOOD[0])["loss"])
            trainer, outcome = callbacks.hugging_face(tmp_path, GOOD * 2, spoiling, [guard])
            trainer.train()
            ended = outcome()
        else:
            seen, guard = [], lightning.GuardCallback(rollback=lambda: seen[0].training_step(GOOD[0]))
            finder = pl.callbacks.LambdaCallback(on_fit_start=lambda _, module: seen.append(module))
            _, ended = callbacks.lightning(GOOD * 2, spoiling, [guard, finder])
    assert all(value.isfinite().all() for value in ended["model"].values())
    assert ended["optimizer"]["state"][0]["step"] == 13
