"""The global random streams that a forward pass may draw from."""

import ctypes
import functools
import random
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surestep.runtime.readout import type_of
from surestep.runtime.trees import map_tensors

_MT19937_BYTES = 625 * 4  # 624 words and a position.
_latest_numpy: tuple[bytes, dict[str, Any]] = (b"", {})


_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHON_MEMORY = (ctypes.c_char * (random.Random.__bases__[0].__basicsize__ - object.__basicsize__)).from_address(
    id(_PYTHON) + object.__basicsize__
)


@functools.lru_cache(maxsize=1)
def _python_state_at(memory: bytes, spare_normal: float | None) -> Any:
    return random.getstate()


def _python_state() -> Any:
    """The getter makes 625 objects, so it runs only when the generator's bytes have changed."""
    return _python_state_at(_PYTHON_MEMORY.raw, _PYTHON.gauss_next)


@functools.lru_cache(maxsize=1)
def _memory_of(generator: Any) -> Any:
    return (ctypes.c_char * _MT19937_BYTES).from_address(generator.ctypes.state_address)


def _numpy_state(module: Any, exact: bool) -> dict[str, Any]:
    """NumPy's getter takes a tenth of a small step, so it runs only when the generator's bytes have changed."""
    global _latest_numpy
    generator = module.get_bit_generator()
    if type(generator) is not module.MT19937 or exact:
        return module.get_state(legacy=False)
    current, (latest, state) = _memory_of(generator).raw, _latest_numpy
    if current != latest or state["has_gauss"]:  # A spare normal value is used up without moving the generator.
        _latest_numpy = current, (state := module.get_state(legacy=False))
    return state


class RandomState(NamedTuple):
    cpu: Tensor
    accelerator: Tensor | None
    python: Any
    numpy: dict[str, Any] | None

    @classmethod
    def capture(cls, device: torch.device, *, exact: bool = False) -> "RandomState":
        """Without `exact`, a spare normal value that `numpy.random.set_state` alone put there is missed."""
        numpy = sys.modules.get("numpy.random")  # Until it is imported, nothing has drawn from it.
        return cls(
            torch.default_generator.get_state(),
            None if type_of(device) in ("cpu", "meta") else torch.get_device_module(device).get_rng_state(device),
            random.getstate() if exact else _python_state(),
            None if numpy is None else _numpy_state(numpy, exact),
        )

    def restore(self, device: torch.device) -> None:
        global _latest_numpy
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and device.type not in ("cpu", "meta"):
            torch.get_device_module(device).set_rng_state(self.accelerator, device)
        random.setstate(self.python)
        if self.numpy is not None:
            np.random.set_state(self.numpy)
            _latest_numpy = b"", {}

    def state_dict(self, device: torch.device) -> dict[str, Any]:
        numpy = map_tensors(lambda array: array.tolist(), self.numpy, (np.ndarray, np.generic))
        streams = {"cpu": self.cpu, "accelerator": self.accelerator, "python": self.python, "numpy": numpy}
        return {**streams, "device_type": device.type}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], device: torch.device) -> "RandomState":
        accelerator = state["accelerator"] if state["device_type"] == device.type else None
        return cls(
            state["cpu"].cpu(), None if accelerator is None else accelerator.cpu(), state["python"], state["numpy"]
        )
