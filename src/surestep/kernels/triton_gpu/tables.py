"""Tables of addresses and chunks on the device: uploaded without blocking, and only when their content is new.

A table never changes once it is uploaded, because a queued kernel or a captured graph may still read it. It is used on
the stream that uploaded it alone, which orders the upload, the kernels and the reuse of its memory.
"""

import collections
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from surestep.kernels.backends import capturing
from surestep.kernels.interface import Operands, address_array

# Gradients that are freed after each step come back at a few sets of addresses, which should all be remembered.
_CACHE_BYTES = 2**24
_SMALLEST_CHARGE = 2**12


def _current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def _staged(content: bytes, device: torch.device) -> Tensor:
    """Return new pinned memory. torch's allocator does not hand it out again while a copy from it is in flight."""
    staged = torch.empty(len(content), dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    staged.copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
    return staged


def _upload(staged: Tensor, device: torch.device) -> Tensor:
    return staged.to(device, non_blocking=True, copy=True)


class _Cache:
    """The recently used tables of all plans, since one plan serves every list with the same layouts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: collections.OrderedDict[tuple[torch.device, bytes], dict[int, Tensor]] = collections.OrderedDict()
        self._bytes = 0
        # Nothing tells when a graph is destroyed, so what one points to stays for good.
        self._in_graphs: dict[tuple[torch.device, bytes], Tensor] = {}
        self._staged_for_graphs: dict[tuple[torch.device, bytes], Tensor] = {}

    def table(self, device: torch.device, content: bytes) -> Tensor:
        key = device, content
        with self._lock:
            if capturing(device):
                return self._for_graph(key)
            stream = _current_stream(device)
            table = self._recent.get(key, {}).get(stream)
            if table is None:
                table = _upload(_staged(content, device), device)
                self._recent.setdefault(key, {})[stream] = table
                self._bytes += max(len(content), _SMALLEST_CHARGE)
            self._recent.move_to_end(key)
            while self._bytes > _CACHE_BYTES and len(self._recent) > 1:
                (_, dropped), copies = self._recent.popitem(last=False)
                self._bytes -= max(len(dropped), _SMALLEST_CHARGE) * len(copies)
            return table

    def _for_graph(self, key: tuple[torch.device, bytes]) -> Tensor:
        device, content = key
        if key not in self._in_graphs and key in self._recent:  # A capture comes after its warm-up, on any stream.
            self._in_graphs[key] = next(iter(self._recent[key].values()))
        if key in self._in_graphs:
            return self._in_graphs[key]
        # Gradients first allocated in the capture. The copy joins the graph and fills the graph's own memory on each
        # replay, so nothing outside the graph can use this table.
        if key not in self._staged_for_graphs:
            self._staged_for_graphs[key] = _staged(content, device)
        return _upload(self._staged_for_graphs[key], device)


_cache = _Cache()


class AddressTable:
    """One kernel argument's addresses. Keep the result alive until the launch is queued."""

    def __init__(self, device: torch.device, sizes: np.ndarray) -> None:
        self._device = device
        self._filled = sizes > 0
        self._latest: tuple[list[int], bytes] = ([], b"")

    def __call__(self, operands: Operands) -> Tensor:
        addresses = operands.addresses
        latest, content = self._latest
        if addresses is not latest and addresses != latest:
            content = address_array(addresses, self._filled).tobytes()
            self._latest = (addresses, content)
        return _cache.table(self._device, content)


class ChunkTable:
    """*Spans*, an int64 (first chunk, size) per tensor and one to close, then *owners*, an int32 tensor per chunk."""

    def __init__(self, device: torch.device, sizes: Sequence[int], chunk: int) -> None:
        spans = np.zeros((len(sizes) + 1, 2), np.int64)
        spans[:-1, 1] = sizes
        counts = -(-spans[:-1, 1] // chunk)
        spans[1:, 0] = counts.cumsum()
        owners = np.repeat(np.arange(len(sizes), dtype=np.int32), counts)
        self.count = len(owners)
        self._device = device
        self._content = spans.tobytes() + owners.tobytes()
        self._owners_at = spans.nbytes

    def __call__(self) -> tuple[Tensor, int, int]:
        """Return the table, to keep alive until the launch is queued, and the addresses of its spans and owners."""
        table = _cache.table(self._device, self._content)
        return table, table.data_ptr(), table.data_ptr() + self._owners_at
