"""The global random streams that a forward pass may draw from."""

import random
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor


class RandomState(NamedTuple):
    cpu: Tensor
    accelerator: Tensor | None
    python: Any
    numpy: dict[str, Any] | None

    @classmethod
    def capture(cls, device: torch.device) -> "RandomState":
        numpy = sys.modules.get("numpy.random")  # Until it is imported, nothing has drawn from it.
        return cls(
            torch.get_rng_state(),
            None if device.type in ("cpu", "meta") else torch.get_device_module(device).get_rng_state(device),
            random.getstate(),
            None if numpy is None else numpy.get_state(legacy=False),
        )

    def restore(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and device.type not in ("cpu", "meta"):
            torch.get_device_module(device).set_rng_state(self.accelerator, device)
        random.setstate(self.python)
        if self.numpy is not None:
            import numpy.random

            numpy.random.set_state(self.numpy)

    def state_dict(self, device: torch.device) -> dict[str, Any]:
        return {**self._asdict(), "numpy": _as_lists(self.numpy), "device_type": device.type}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], device: torch.device) -> "RandomState":
        accelerator = state["accelerator"] if state["device_type"] == device.type else None
        return cls(
            state["cpu"].cpu(), None if accelerator is None else accelerator.cpu(), state["python"], state["numpy"]
        )


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
