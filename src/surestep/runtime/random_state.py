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
_latest_python: tuple[bytes, Any] = (b"", None)


def _memory_at(address: int, size: int) -> memoryview:
    """`bytes.startswith` compares with such a view without copying it."""
    return memoryview((ctypes.c_char * size).from_address(address))


_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHON_MEMORY = _memory_at(
    id(_PYTHON) + object.__basicsize__, random.Random.__bases__[0].__basicsize__ - object.__basicsize__
)


def _python_state() -> Any:
    """The getter makes 625 objects, so it runs only when the generator's bytes have changed."""
    global _latest_python
    latest, state = _latest_python
    if not latest.startswith(_PYTHON_MEMORY) or state[-1] != _PYTHON.gauss_next:
        _latest_python = bytes(_PYTHON_MEMORY), (state := random.getstate())
    return state


@functools.lru_cache(maxsize=1)
def _memory_of(generator: Any) -> memoryview:
    return _memory_at(generator.ctypes.state_address, _MT19937_BYTES)


def _numpy_state(module: Any, exact: bool) -> dict[str, Any]:
    """NumPy's getter takes a tenth of a small step, so it runs only when the generator's bytes have changed."""
    global _latest_numpy
    generator = module.get_bit_generator()
    if type(generator) is not module.MT19937 or exact:
        return module.get_state(legacy=False)
    memory = _memory_of(generator)
    latest, state = _latest_numpy
    # A spare normal value is used up without moving the generator.
    if not latest.startswith(memory) or state["has_gauss"]:
        _latest_numpy = bytes(memory), (state := module.get_state(legacy=False))
    return state


def _accelerator_type(device: torch.device) -> str:
    """A model whose first weight is on the CPU may have the others on a GPU."""
    return "cuda" if type_of(device) == "cpu" and torch.cuda.is_initialized() else type_of(device)


@functools.cache
def _device_count(device_type: str) -> int:
    return 0 if device_type in ("cpu", "meta") else torch.get_device_module(device_type).device_count()


class RandomState(NamedTuple):
    """It has the streams of all accelerators, since nothing says on which of them a forward draws.

    Their generators live on the host, so reading or setting one neither waits for its device nor sets it up.
    """

    cpu: Tensor
    device_type: str
    accelerators: dict[int, Tensor]  # By their distance from the run's own device, which may change when it resumes.
    python: Any
    numpy: dict[str, Any] | None

    @classmethod
    def capture(cls, device: torch.device, *, exact: bool = False) -> "RandomState":
        """Without `exact`, a spare normal value that `numpy.random.set_state` alone put there is missed."""
        numpy = sys.modules.get("numpy.random")  # Until it is imported, nothing has drawn from it.
        kind = _accelerator_type(device)
        accelerators = {
            index - (device.index or 0): torch.get_device_module(kind).get_rng_state(torch.device(kind, index))
            for index in range(_device_count(kind))
        }
        return cls(
            torch.default_generator.get_state(),
            kind,
            accelerators,
            random.getstate() if exact else _python_state(),
            None if numpy is None else _numpy_state(numpy, exact),
        )

    def restore(self, device: torch.device) -> None:
        global _latest_numpy
        torch.set_rng_state(self.cpu)
        if self.accelerators and (count := _device_count(self.device_type)):
            streams = {(device.index or 0) + distance: state for distance, state in self.accelerators.items()}
            wrapped = {index % count: state for index, state in streams.items()}
            for index, state in wrapped.items():
                target = torch.device(self.device_type, index)
                torch.get_device_module(target).set_rng_state(streams.get(index, state), target)
        random.setstate(self.python)
        if self.numpy is not None:
            np.random.set_state(self.numpy)
            _latest_numpy = b"", {}

    def state_dict(self, device: torch.device) -> dict[str, Any]:
        stored = {
            "cpu": self.cpu,
            "accelerator": self.accelerators.get(0),
            "python": self.python,
            "numpy": map_tensors(lambda array: array.tolist(), self.numpy, (np.ndarray, np.generic)),
            "device_type": self.device_type if self.accelerators else device.type,
        }
        others = {distance: state for distance, state in self.accelerators.items() if distance}
        return stored | {"other_accelerators": others} if others else stored


def load_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Set the streams to what `RandomState.state_dict` returned."""
    kind = state["device_type"]
    streams = {}
    if state["accelerator"] is not None and (kind == device.type or (kind, device.type) == ("cuda", "cpu")):
        streams = {0: state["accelerator"], **state.get("other_accelerators", {})}
    accelerators = {distance: stream.cpu() for distance, stream in streams.items()}
    RandomState(state["cpu"].cpu(), kind, accelerators, state["python"], state["numpy"]).restore(device)
