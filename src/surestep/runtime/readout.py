"""Reads small tensors on the host without waiting for work that is queued after them."""

import torch
from torch import Tensor

_FREE_READS = frozenset({"cpu"})


def reads_are_free(device: torch.device) -> bool:
    return device.type in _FREE_READS


class Readout:
    """Starts copying a vector to the host now, for `values` to pick up later."""

    def __init__(self, vector: Tensor) -> None:
        self._vector, self._copied = vector, None
        if vector.is_cuda:
            # A plain read would wait for all that is on the stream by then, the next backward included.
            self._vector = torch.empty(vector.shape, dtype=vector.dtype, device="cpu", pin_memory=True)
            self._vector.copy_(vector, non_blocking=True)
            self._copied = torch.cuda.current_stream(vector.device).record_event()

    def values(self) -> list[float]:
        if self._vector.is_meta:  # There are no values, so nothing can have gone wrong.
            return [0.0] * len(self._vector)
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        return self._vector.tolist()
