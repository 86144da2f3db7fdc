"""A layer that runs out of memory on demand."""

import copy

import torch
from torch import nn

ERRORS = {
    "gpu": torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    "cpu": RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 2147483648 bytes."),
    "python": MemoryError(),
}


class Limited(nn.Module):
    """It fails if it gets more than `limit` vectors at once."""

    def __init__(self, limit, phase="forward", error=ERRORS["gpu"]):
        super().__init__()
        self.limit, self.phase, self.error = limit, phase, error
        self.counter = type("Counter", (), {"failures": 0})  # Out of the snapshot's reach.

    @property
    def failures(self):
        return self.counter.failures

    def _fail(self, *_):
        self.counter.failures += 1
        raise copy.copy(self.error)

    def forward(self, x):
        x = x.clone()
        if x[..., 0].numel() > self.limit:
            if self.phase == "forward":
                self._fail()
            if x.requires_grad:
                x.register_hook(self._fail)
        return x
