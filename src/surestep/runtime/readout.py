"""Reads small tensors on the host without waiting for work that is queued after them."""

import functools
import operator
from collections.abc import Mapping

import torch
from torch import Tensor

_FREE_READS = frozenset({"cpu"})

# torch builds this string anew each time, which costs a small step 1%.
type_of = functools.cache(operator.attrgetter("type"))


def reads_are_free(device: torch.device) -> bool:
    return type_of(device) in _FREE_READS


class Readout:
    """Starts copying named scalars to the host now, by way of the device and dtype of `like`."""

    def __init__(self, scalars: Mapping[str, Tensor | float], like: Tensor) -> None:
        self._known = {name: value for name, value in scalars.items() if not isinstance(value, Tensor)}
        tensors = {name: value.to(like) for name, value in scalars.items() if isinstance(value, Tensor)}
        self._names = list(tensors)
        self._vector = torch.stack([*tensors.values()])
        self._copied = None
        if (vector := self._vector).is_cuda:
            # A plain read would wait for all that is on the stream by then, the next backward included.
            self._vector = torch.empty(vector.shape, dtype=vector.dtype, device="cpu", pin_memory=True)
            self._vector.copy_(vector, non_blocking=True)
            self._copied = torch.cuda.current_stream(vector.device).record_event()

    def values(self) -> dict[str, float]:
        if self._vector.is_meta:  # There are no values, so nothing can have gone wrong.
            return self._known | dict.fromkeys(self._names, 0.0)
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        return self._known | dict(zip(self._names, self._vector.tolist(), strict=True))
