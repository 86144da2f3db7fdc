"""Lets micro-batches of differing shapes cross a stage boundary.

torch fixes one shape per boundary. Such tensors cross it flat, padded to the largest micro-batch, and each stage
sees only its true shape: no row is invented, and batch statistics stay exact.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from surestep._torch.tensors import is_dtensor

# The shape and dtype of each tensor that crosses a boundary.
Specs = tuple[tuple[tuple[int, ...], torch.dtype], ...]
LOSS: Specs = (((), torch.float32),)  # What the last stage returns.
# Before 2.13, torch asks for the gradient of all that arrives. Integers then cross as bytes, one to a float16.
_SENDS_INTEGERS = torch.__version__ >= "2.13"


def specs_of(tensors: Sequence[Tensor]) -> Specs:
    return tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors)


def tensors_from(stage: int, output: Any) -> tuple[Tensor, ...]:
    """Check a stage's output, and return it as a tuple of tensors."""
    tensors = tuple(output) if isinstance(output, tuple | list) else (output,)
    if not tensors or not all(isinstance(tensor, Tensor) and not is_dtensor(tensor) for tensor in tensors):
        raise TypeError(f"Stage {stage} must return a plain tensor or a tuple of them, not {type(output).__name__}.")
    return tensors


def wire_for(micro_batches: Sequence[Specs], always_flat: bool) -> Specs:
    """Return specs that can carry any of these: their own if all are alike, else flat ones."""
    micro_batches = [tuple(_as_sent(*spec) for spec in specs) for specs in micro_batches]
    if not always_flat and len(set(micro_batches)) == 1 and all(math.prod(shape) for shape, _ in micro_batches[0]):
        return micro_batches[0]
    if len({tuple(dtype for _, dtype in specs) for specs in micro_batches}) > 1:
        raise ValueError("A stage must return as many tensors, of the same dtypes, for every micro-batch.")
    slots = zip(*micro_batches, strict=True)
    return tuple(((max(1, *(math.prod(shape) for shape, _ in slot)),), slot[0][1]) for slot in slots)


def _carries_gradient(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _as_sent(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
    if _SENDS_INTEGERS or _carries_gradient(dtype):
        return shape, dtype
    return (math.prod(shape) * dtype.itemsize,), torch.float16


def blanks(specs: Specs, device: torch.device | str) -> tuple[Tensor, ...]:
    """Return zeros with these specs, which require gradients where their dtype allows it."""
    return tuple(
        torch.zeros(s, dtype=dtype, device=device, requires_grad=_carries_gradient(dtype)) for s, dtype in specs
    )


def constants(specs: Specs, device: torch.device, integer: int) -> tuple[Tensor, ...]:
    """Return stand-ins for a stage's inputs. Floating-point ones are 1, which is valid as a scale and under a log."""
    return tuple(blank + 1 if blank.requires_grad else blank.fill_(integer) for blank in blanks(specs, device))


def anchor_in(arrived: Sequence[Tensor]) -> Tensor:
    """Return an empty tensor that depends on a stage's input.

    A split backward silently leaves out weights whose path to the outputs meets no path from the inputs.
    """
    for tensor in arrived:
        if tensor.requires_grad:
            return tensor[:0].real
    raise ValueError('With schedule="zero-bubble", every stage must send a floating-point tensor. Use "interleaved".')


def pack(tensors: Sequence[Tensor], wire: Specs, anchor: Tensor | None) -> tuple[Tensor, ...]:
    """Convert a stage's outputs to the shapes and dtypes in which they are sent."""
    packed = []
    for tensor, (shape, dtype) in zip(tensors, wire, strict=True):
        if tensor.dtype != dtype:
            tensor = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).to(dtype)
        if tensor.shape == shape and anchor is None:
            flat = tensor.contiguous()
        else:  # A split backward detaches its outputs in place, which a view would refuse.
            pieces = [tensor.reshape(-1), tensor.new_zeros(shape[0] - tensor.numel())]
            flat = torch.cat(pieces if anchor is None else [*pieces, anchor.to(dtype)])
        # A frozen stage must still take part in backward.
        packed.append(flat if flat.requires_grad or not _carries_gradient(dtype) else flat.detach().requires_grad_())
    return tuple(packed)


def unpack(packed: Sequence[Tensor], specs: Specs) -> tuple[Tensor, ...]:
    """Undo `pack`."""
    return tuple(_unpacked(tensor, shape, dtype) for tensor, (shape, dtype) in zip(packed, specs, strict=True))


def _unpacked(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if tensor.dtype != dtype:
        tensor = tensor[: math.prod(shape) * dtype.itemsize].to(torch.uint8).view(dtype)
    if tensor.dim() == 1:
        tensor = tensor.narrow(0, 0, math.prod(shape)).view(shape)
    return tensor.clone()  # It lets a stage begin with an in-place operation.
