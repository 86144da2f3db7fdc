"""TF32 on a CPU, and a curve fit that it ruins."""

import contextlib
import math

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# The arguments that each product multiplies.
_FACTORS = dict.fromkeys((aten.mm, aten.bmm), (0, 1))
_FACTORS |= dict.fromkeys((aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_), (1, 2))


def round_to_tf32(tensor):
    """Keep 10 of float32's 23 mantissa bits."""
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class EmulatedTF32(TorchDispatchMode):
    """Rounds the inputs of matmuls whenever the flag that CUDA obeys reads "tf32"."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        factors = _FACTORS.get(func.overloadpacket)
        if factors and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args = [round_to_tf32(arg) if index in factors else arg for index, arg in enumerate(args)]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def tf32_allowed():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def curve(seed, device="cpu"):
    """A 1→20→1 tanh network, and 100 points of sin 2πx + 0.1·sin 20πx. Missing the ripple alone costs about 5e-3."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1)).to(device)
    x = torch.linspace(0, 1, 100, device=device)[:, None]
    return model, x, torch.sin(2 * math.pi * x) + 0.1 * torch.sin(20 * math.pi * x)


def fit_curve(make_optimizer, seed, steps=10, device="cpu"):
    """Fit with TF32 allowed, and return the true mean squared error. On a CPU, the closure's TF32 is emulated."""
    model, x, y = curve(seed, device)
    optimizer = make_optimizer(model.parameters())

    def closure():
        optimizer.zero_grad()
        with EmulatedTF32() if device == "cpu" else contextlib.nullcontext():
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
        return loss

    with tf32_allowed():
        for _ in range(steps):
            optimizer.step(closure)
    return nn.functional.mse_loss(model.double()(x.double()), y.double()).item()
