"""Tells which tensors have changed, also through `.data`, without copying them and without a wait for the device."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.kernels import TensorList, layout

_SAMPLE = 512  # Elements of each tensor.


class Fingerprints(NamedTuple):
    """Each tensor's sum of squares, which reads all of it, and a sample, which shows signs and places.

    `blocks` are matrices of bytes, and `owners` has the index of the tensor behind each of their rows.
    """

    blocks: list[Tensor]
    owners: list[int]


def fingerprints(tensors: Sequence[Tensor]) -> Fingerprints:
    values = [layout.writable_values(tensor.detach()) for tensor in tensors]
    kinds = collections.defaultdict(list)
    for index, each in enumerate(values):
        kinds[each.device, each.dtype, min(each.numel(), _SAMPLE)].append(index)
    blocks = [torch.stack([_sample(values[index]) for index in indices]) for indices in kinds.values()]
    owners = [index for indices in kinds.values() for index in indices]
    if large := [index for index, each in enumerate(values) if each.numel() > _SAMPLE and each.is_floating_point()]:
        blocks.append(TensorList([values[index] for index in large]).square_sums(per_tensor=True))
    return Fingerprints([block.contiguous().view(torch.uint8) for block in blocks], owners + large)


def _sample(values: Tensor) -> Tensor:
    stride = max(values.numel() // _SAMPLE - 1, 0) | 1  # Odd, or it might stay in one column.
    sample = values.reshape(-1)[: stride * _SAMPLE : stride]
    return sample if values.is_contiguous() else sample.clone()  # Or it would keep a whole copy alive.


def differences(first: Fingerprints, second: Fingerprints, device: torch.device) -> Tensor:
    """Return a flag for each of the `owners`. The tensors must have kept their layouts."""
    pairs = zip(first.blocks, second.blocks, strict=True)
    return torch.cat(
        [(before != after).any(1).to(device, non_blocking=device.type == "cuda") for before, after in pairs]
    )
