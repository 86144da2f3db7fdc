"""Adan and the quasi-Newton optimizers under Lightning."""

import functools

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from surestep import LBFGS, Adan, SSBroyden, clip_grad_norm_

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

_generator = torch.Generator().manual_seed(0)
X = torch.randn(16, 3, generator=_generator)
Y = X @ torch.tensor([[1.0], [-2.0], [0.5]]) + 0.1 * torch.randn(16, 1, generator=_generator)
QUARTERS = list(zip(X.split(4), Y.split(4), strict=True))
ADAN = functools.partial(Adan, lr=0.1)
CLIPPING_ADAN = functools.partial(ADAN, max_grad_norm=0.5)


class Regression(lightning.LightningModule):
    def __init__(self, make, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.line, self.make = nn.Linear(3, 1), make

    def training_step(self, batch):
        x, y = batch
        return (self.line(x.to(self.dtype)).float() - y).square().mean()

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)]


class SafelyClipped(Regression):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        clip_grad_norm_(self.parameters(), gradient_clip_val)


def fit(module, epochs, data=QUARTERS, resume=None, precision="32-true", **options):
    if precision == "16-mixed":  # Asked for by name, Lightning turns it into bfloat16 on a CPU.
        options["plugins"] = MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 2.0**15, growth_interval=5))
    else:
        options["precision"] = precision
    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **silent, **options)
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=None), ckpt_path=resume, weights_only=True)
    return trainer


def weights(trainer):
    return nn.utils.parameters_to_vector(trainer.lightning_module.parameters()).detach()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (ADAN, {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}),
        (ADAN, {"precision": "bf16-true", "gradient_clip_val": 0.5}),
        (CLIPPING_ADAN, {"precision": "bf16-mixed"}),
        (CLIPPING_ADAN, {"precision": "16-mixed"}),
        (functools.partial(LBFGS, max_iter=1), {"data": [(X, Y)]}),
        (functools.partial(SSBroyden, max_iter=1), {"data": [(X, Y)]}),
    ],
)
def test_it_learns_and_resumes_bit_for_bit(tmp_path, make, options):
    whole = fit(Regression(make), 10, **options)
    fit(Regression(make), 2, **options).save_checkpoint(tmp_path / "part.ckpt")
    resumed = fit(Regression(make, seed=1), 10, resume=tmp_path / "part.ckpt", **options)
    assert whole.lightning_module.training_step((X, Y)) < 0.2 * Regression(make).training_step((X, Y))
    assert torch.equal(weights(resumed), weights(whole))


def test_every_way_to_clip_gives_the_same_run():
    by_lightning = weights(fit(Regression(ADAN), 3, gradient_clip_val=0.5))
    torch.testing.assert_close(weights(fit(Regression(CLIPPING_ADAN), 3)), by_lightning)
    assert not torch.allclose(weights(fit(Regression(ADAN), 3)), by_lightning, atol=1e-2)
    by_hook = fit(SafelyClipped(ADAN), 3, precision="bf16-mixed", gradient_clip_val=0.5)
    torch.testing.assert_close(weights(by_hook), weights(fit(Regression(CLIPPING_ADAN), 3, precision="bf16-mixed")))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning_refuses_to_clip_in_mixed_precision_as_for_any_fused_optimizer(precision):
    for make in (ADAN, functools.partial(torch.optim.AdamW, fused=True)):
        with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
            fit(Regression(make), 1, precision=precision, gradient_clip_val=0.5)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_adans_own_clipping_skips_a_poisoned_batch(precision):
    small = [(x / 8, y / 8) for x, y in QUARTERS]  # No overflow but the one that is put in.
    poisoned = [small[0], (small[1][0] * torch.inf, small[1][1]), *small[1:]]
    runs = (weights(fit(Regression(CLIPPING_ADAN), 1, data, precision=precision)) for data in (small, poisoned))
    assert torch.equal(*runs)


@pytest.mark.parametrize("kind", [LBFGS, SSBroyden])
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-3), ("bf16-mixed", 3e-2)])
def test_quasi_newton_finds_the_least_squares_fit(kind, precision, tolerance):
    exact = torch.linalg.lstsq(nn.functional.pad(X, (0, 1), value=1.0).double(), Y.double()).solution.flatten()
    found = weights(fit(Regression(kind), 2, [(X, Y)], precision=precision))
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", [LBFGS, SSBroyden])
def test_quasi_newton_under_a_grad_scaler_fails_loudly(kind):
    with pytest.raises(Exception, match="not compatible" if kind is LBFGS else "closure"):
        fit(Regression(kind), 1, [(X / 8, Y / 8)], precision="16-mixed")
