"""Weights finer than their dtype, and moments in 8 bits. The other backends follow these definitions.

*Low bits* are what must be added to a bfloat16 weight's bit pattern to give a float32: all 16, or the upper 8.

Coded moments come in blocks of `CODE_BLOCK` elements, each with a *grid* `(exponent, base, shift)`:

- The signed moment is its int8 code times the power of two with that biased exponent.
- The positive moment has the bit pattern `(code + base) << shift`, or is zero for code 0. Bit patterns are nearly
  logarithms, so this spans the block's values, however far apart they are, at one relative precision.

Grids are made of powers of two, so coding decoded values again changes none of them. Rounding is at random and
unbiased, or else a moment that moves by less than a code per step would stand still. The random bits are a hash of
the step count and the element's position: 16 for the positive moment, 8 for the signed one and 8 for the weight.
"""

import torch
from torch import Tensor

from surestep.kernels.interface import CODE_BLOCK

HASH = (0x1E3779B1, 0x632BE5AB, 0x45D9F3B5)
# In place of the random bits, these round to the nearest.
NEAREST = 0x8000_80_80
LEAST_BITS = 1 << 23
MOST_BITS = 254 << 23
LARGEST_RATIO = 2.0**100
# Decoded values are no finer than bfloat16.
FINEST_SHIFT = 16
COARSEST_SHIFT = 23


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def random_bits(positions: Tensor, count: Tensor) -> Tensor:
    mixed = (positions * HASH[0] + (count & 0xFFFFFFFF) * HASH[1]) & 0xFFFFFFFF
    mixed = (mixed ^ (mixed >> 16)) * HASH[2] & 0xFFFFFFFF
    return mixed ^ (mixed >> 15)


def refined(stored: Tensor, refinement: Tensor) -> Tensor:
    """Return the exact weight. One that was changed from outside wins over its master copy."""
    weight = stored.float()
    if refinement.is_floating_point():
        return torch.where(refinement.to(stored.dtype) == stored, refinement, weight)
    exact = _floats(_bits(weight) + (refinement.int() << (16 - 8 * refinement.itemsize)))
    return torch.where(exact.isnan(), weight, exact)  # Old bits may take a new zero below zero.


def split(weight: Tensor, stored: torch.dtype, refinement: torch.dtype, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the stored weight and its refinement. With low bits, ties round away from zero."""
    if refinement.is_floating_point:
        return weight.to(stored), weight
    bits = torch.where(weight.isnan(), 0x7FC00000, _bits(weight))
    if noise is not None and refinement == torch.int8:
        bits = (bits + (noise & 0xFF).int()) & -0x100
    upper = (bits + 0x8000) & -0x10000
    return (upper >> 16).short().view(stored), ((bits - upper) >> (16 - 8 * refinement.itemsize)).to(refinement)


def _in_blocks(flat: Tensor) -> Tensor:
    return torch.nn.functional.pad(flat, (0, -len(flat) % CODE_BLOCK)).view(-1, CODE_BLOCK)


def decode(signed: Tensor, positive: Tensor, grids: Tensor) -> tuple[Tensor, Tensor]:
    """Take flat codes that begin at a block's edge."""
    exponent, base, shift = grids.int().split(1, dim=1)
    codes = _in_blocks(positive.int())
    values = _in_blocks(signed.float()) * _floats(exponent << 23), _floats((codes + base) << shift) * (codes != 0)
    return values[0].flatten()[: len(signed)], values[1].flatten()[: len(signed)]


def encode(signed: Tensor, positive: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the two codes and the grids. A NaN is stored as 0, which spares its neighbours."""
    size = len(signed)
    noise = _in_blocks(noise)
    signed = _in_blocks(torch.where(signed.abs() < LARGEST_RATIO, signed, 0.0))
    exponent = (((_bits(signed.abs()).amax(1, keepdim=True) + 0x1FFFF) >> 23) - 6).clamp(min=1)
    signed = (signed * _floats((254 - exponent) << 23) + (((noise >> 8) & 0xFF).float() + 0.5) / 256).floor()

    positive = _in_blocks(positive)
    is_positive = positive > 0
    bits = _bits(positive).clamp(LEAST_BITS, MOST_BITS)
    low = torch.where(is_positive, bits, MOST_BITS).amin(1, keepdim=True)
    high = torch.where(is_positive, bits, 0).amax(1, keepdim=True)
    shifts = torch.arange(FINEST_SHIFT, COARSEST_SHIFT, dtype=torch.int32, device=bits.device)
    shift = FINEST_SHIFT + (((high - 1) >> shifts) - (low >> shifts) > 253).sum(1, keepdim=True, dtype=torch.int32)
    base = (low >> shift) - 1
    positive = torch.where(is_positive, ((bits + ((noise >> 16).int() << (shift - 16))) >> shift) - base, 0)
    grids = torch.cat([exponent, base, shift], dim=1).short()
    return signed.flatten()[:size].to(torch.int8), positive.flatten()[:size].to(torch.uint8), grids
