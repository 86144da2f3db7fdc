"""A kernel backend that runs Numba's loops on the simulated GPU, whose addresses are the host's.

It takes the same paths through the package as Triton's, whose interpreter needs half a second for a step.
"""

import contextlib
import os
from unittest import mock

from torch import Tensor

from surestep.kernels import backends, numba_cpu, reference

refusal = numba_cpu.refusal
load = numba_cpu.load


def _on_host(value):
    """A kernel would read it on the device, so this must not count as a wait."""
    return value.to("cpu", non_blocking=True) if isinstance(value, Tensor) else value


def assess(sums, max_norm, grad_scale, found_inf):
    if isinstance(max_norm, Tensor):
        return reference.assess(sums, max_norm, grad_scale, found_inf)
    verdict = numba_cpu.assess(sums, max_norm, _on_host(grad_scale), _on_host(found_inf))
    return verdict.to(sums.device, non_blocking=True)


class Kernels(numba_cpu.NumbaKernels):
    def __init__(self, device, dtype, sizes):
        super().__init__(dtype, sizes)
        self._device = device

    def square_sums(self, tensors, per_tensor):
        return super().square_sums(tensors, per_tensor).to(self._device, non_blocking=True)

    def scale_(self, tensors, verdict):
        assert verdict.device == self._device
        super().scale_(tensors, verdict)

    def update_(self, params, grads, state, options, verdict):
        assert verdict is None or verdict.device == self._device
        super().update_(params, grads, state, options._replace(lr=_on_host(options.lr)), verdict)


prepare = Kernels


@contextlib.contextmanager
def in_use():
    with (
        mock.patch.dict(backends._FUSED_MODULES, simulated=__name__),
        mock.patch.dict(backends._DEVICE_TYPES, simulated=("cpu", "cuda")),
        mock.patch.dict(os.environ, SURESTEP_BACKEND="simulated"),
    ):
        yield
