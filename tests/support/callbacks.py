"""Small runs under Trainer and Lightning. A batch of NaN, or of 1e25, is a bad one."""

import math

import torch
from torch import nn

from tests.support.steps import OPTIMIZERS, batches, mse, network

GOOD = batches(8, rows=4)


def with_bad(position, count=1, factor=math.nan):
    """Insert `count` batches, of which the last is bad."""
    x, y = GOOD[0]
    return [*GOOD[:position], *GOOD[: count - 1], (x * factor, y), *GOOD[position:]]


def optimizer_and_schedule(model, name):
    optimizer = (OPTIMIZERS[name] if isinstance(name, str) else name)(model.parameters(), lr=0.05)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def outcome(model, optimizer, scheduler):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "schedule": scheduler.last_epoch}


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, labels):
        return {"loss": mse(self.net, x, labels)}


def hugging_face(folder, data, name="AdamW", callbacks=(), fp16=False, kind=None, device="cpu", **options):
    """Return a Trainer that takes the batches in order, and a function that gives its outcome."""
    import transformers as hf

    class Float16(Regressor):
        forward = torch.autocast("cpu", torch.float16)(Regressor.forward)

    class Ordered(kind or hf.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(
                [{"x": x, "labels": y} for x, y in data], collate_fn=lambda rows: rows[0]
            )

    model = Float16() if fp16 and device == "cpu" else Regressor()
    optimizer, scheduler = optimizer_and_schedule(model, name)
    defaults = {"num_train_epochs": 1, "save_strategy": "no", "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    arguments = hf.TrainingArguments(
        folder, use_cpu=device == "cpu", fp16=fp16 and device != "cpu", **defaults | options
    )
    trainer = Ordered(model, arguments, train_dataset=data, optimizers=(optimizer, scheduler), callbacks=[*callbacks])
    if fp16 and device == "cpu":  # Accelerate makes a scaler only on an accelerator.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**8)
        trainer.accelerator.native_amp, trainer.accelerator.unscale_gradients = False, lambda *_: unscale(trainer)
    return trainer, lambda: outcome(model, optimizer, scheduler)


def unscale(trainer):
    trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)


def lightning(
    data,
    name="AdamW",
    callbacks=(),
    precision="32-true",
    interval="step",
    resume=None,
    pl=None,
    device="cpu",
    **options,
):
    """Fit, and return the Trainer and the outcome."""
    if pl is None:
        import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            return mse(self.net, *batch) if len(batch[0]) else None

        def configure_optimizers(self):
            optimizer, scheduler = optimizer_and_schedule(self, name)
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

    if precision == "16-mixed" and device == "cpu":  # Asked for by name, Lightning turns it into bfloat16 on a CPU.
        options["plugins"] = pl.plugins.MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 2.0**8))
    else:
        options["precision"] = precision
    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(
        accelerator=device, callbacks=[*callbacks], **{"devices": 1, "max_epochs": 1, **silent, **options}
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(data, batch_size=None), ckpt_path=resume)
    return trainer, outcome(module, trainer.optimizers[0], trainer.lr_scheduler_configs[0].scheduler)


def language_model_run(folder, tokens, all_labels, callbacks, kind=None, **options):
    """Train under Trainer, with a batch for each tensor of labels. Return the outcome and the guard's counters."""
    import transformers as hf

    from tests.support.causal_models import causal_model

    class Ordered(kind or hf.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader([{"input_ids": tokens, "labels": y} for y in all_labels], None)

    model = causal_model("gpt2", num_hidden_layers=1)
    optimizer, scheduler = optimizer_and_schedule(model, "SGD")
    defaults = {"num_train_epochs": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = hf.TrainingArguments(folder, use_cpu=True, **defaults | options)
    trainer = Ordered(
        model, arguments, train_dataset=all_labels, optimizers=(optimizer, scheduler), callbacks=callbacks
    )
    trainer.train()
    return outcome(model, optimizer, scheduler), trainer.state.stateful_callbacks.get("surestep", {}).get("counters")
