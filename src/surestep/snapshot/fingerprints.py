"""Tells which tensors have changed, also through `.data`, without copying them and without a wait for the device."""

import collections
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from surestep.kernels import TensorList, layout
from surestep.runtime.readout import HostCopy

_SAMPLE = 512  # Elements of each tensor.


class Fingerprints:
    """Each tensor's sum of squares, which reads all of it, and a sample, which shows signs and places."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count = len(tensors)
        # For each copy, the indices of its tensors, and how many of its bytes belong to each.
        self.copies: list[tuple[HostCopy, list[int], list[int]]] = []
        kinds: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = collections.defaultdict(dict)
        for index, tensor in enumerate(tensors):
            values = layout.writable_values(tensor.detach())
            kinds[values.device, values.dtype][index] = values
        for (_, dtype), same in kinds.items():
            samples = list(map(_sample, same.values()))
            self.copies.append((HostCopy(torch.cat(samples)), list(same), [sample.nbytes for sample in samples]))
            if dtype.is_floating_point:
                sums = TensorList(list(same.values())).square_sums(per_tensor=True)
                self.copies.append((HostCopy(sums), list(same), [sums[0].nbytes] * len(same)))

    def differ_from(self, other: "Fingerprints") -> list[bool]:
        """Compare with the same tensors at another time. The host waits, unless the device has got that far."""
        found = [False] * self._count
        for (own, indices, sizes), (others, _, _) in zip(self.copies, other.copies, strict=True):
            first = _bytes_of(own)
            second = _bytes_of(others)
            for index, (start, end) in zip(indices, itertools.pairwise([0, *itertools.accumulate(sizes)]), strict=True):
                found[index] |= first[start:end] != second[start:end]
        return found


def _sample(values: Tensor) -> Tensor:
    sample = values.reshape(-1)[:: values.numel() // _SAMPLE | 1]
    return sample if values.is_contiguous() else sample.clone()  # Or it would keep a whole copy alive.


def _bytes_of(copy: HostCopy) -> bytes:
    values = copy.result().flatten()
    return values.view(torch.uint8).numpy().tobytes() if values.numel() else b""
