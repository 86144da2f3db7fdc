"""One small run in each library's own loop, and with a Guard in it.

`how` is "own" for the library alone, "guard" for `guard.backward`, "theirs" for the library's backward before
`guard.step()`, and "their clipping" for its clipping too. Each step accumulates two batches.
"""

import contextlib

import torch
from torch import nn

from surestep import Guard
from tests.support.steps import network

SCALER = {"init_scale": 2.0**8, "growth_interval": 2}


def loss_of(model, x, y):
    return (model(x).float() - y).square().mean()


def sgd(model):
    """Unlike Adam's, its update shows the size of the gradient."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def guard_for(how, model, optimizer, clip):
    return None if how == "own" else Guard(model, optimizer, max_grad_norm=None if how == "their clipping" else clip)


def outcome(model, scaler):
    return [tensor.cpu() for tensor in model.state_dict().values()], scaler and scaler.get_scale()


def fabric_for(precision, device="cpu", **options):
    from lightning.fabric import Fabric, plugins

    if precision == "16-mixed":  # Asked for by name, it turns into bfloat16 on a CPU.
        options["plugins"] = plugins.MixedPrecision(precision, device, torch.amp.GradScaler(device, **SCALER))
    else:
        options["precision"] = precision
    return Fabric(accelerator=device, **{"devices": 1, **options})


def fabric(data, how, precision, clip, device="cpu", **options):
    fabric = fabric_for(precision, device, **options)
    if options.get("devices"):
        fabric.launch()
    model, optimizer = fabric.setup(model := network(), sgd(model))
    guard = guard_for(how, model, optimizer, clip)
    for index, batch in enumerate(data):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            (guard if how == "guard" else fabric).backward(loss_of(model, *fabric.to_device(batch)) / 2)
        if index % 2 == 0:
            continue
        if clip and how in ("own", "their clipping"):
            fabric.clip_gradients(model, optimizer, max_norm=clip, error_if_nonfinite=False)
        (guard or optimizer).step()
        optimizer.zero_grad()
    return outcome(model, getattr(fabric.strategy.precision, "scaler", None))


@contextlib.contextmanager
def accelerator_for(precision, device="cpu", steps=2):
    """Accelerate keeps its settings in global state."""
    import accelerate

    def forget():
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()

    forget()
    mixed = {"16-mixed": "fp16", "bf16-mixed": "bf16"}.get(precision, "no")
    handlers = [accelerate.GradScalerKwargs(**SCALER)]
    try:
        yield accelerate.Accelerator(
            cpu=device == "cpu", mixed_precision=mixed, gradient_accumulation_steps=steps, kwargs_handlers=handlers
        )
    finally:
        forget()


def under_accelerator(accelerator, data, how, clip, dtype=torch.float32):
    model, optimizer = accelerator.prepare(model := network(dtype=dtype), sgd(model))
    guard = guard_for(how, model, optimizer, clip)
    for x, y in data:
        with accelerator.accumulate(model):
            loss = loss_of(model, x.to(accelerator.device, dtype), y.to(accelerator.device))
            (guard if how == "guard" else accelerator).backward(loss)
            if accelerator.sync_gradients:
                if clip and how in ("own", "their clipping"):
                    accelerator.clip_grad_norm_(model.parameters(), clip)
                (guard or optimizer).step()
                optimizer.zero_grad()
    return outcome(model, accelerator.scaler)


def accelerate(data, how, precision, clip, device="cpu"):
    dtype = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(precision, torch.float32)
    with accelerator_for(precision, device) as accelerator:
        return under_accelerator(accelerator, data, how, clip, dtype)


def trainer_for(precision, device="cpu", **options):
    import lightning.pytorch as pl

    if precision == "16-mixed":
        options["plugins"] = pl.plugins.MixedPrecision(precision, device, torch.amp.GradScaler(device, **SCALER))
    else:
        options["precision"] = precision
    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(accelerator=device, **{"devices": 1, "max_epochs": 1, **silent, **options})


def manual_module(how, clip):
    import lightning.pytorch as pl

    class Manual(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return sgd(self)

        def on_train_start(self):
            self.guard = guard_for(how, self.trainer.model, self.optimizers(), clip)

        def training_step(self, batch, index):
            (self.guard.backward if how == "guard" else self.manual_backward)(loss_of(self.net, *batch) / 2)
            if index % 2:
                (self.guard or self.optimizers()).step()
                self.optimizers().zero_grad()

    class Clipping(Manual):
        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), clip)

    return Clipping() if clip and how in ("own", "their clipping") else Manual()


def lightning(data, how, precision, clip, device="cpu", **options):
    trainer = trainer_for(precision, device, **options)
    trainer.fit(module := manual_module(how, clip), torch.utils.data.DataLoader(data, batch_size=None))
    assert trainer.global_step == len(data) // 2
    return outcome(module, getattr(trainer.precision_plugin, "scaler", None))
