"""Exact weights and 8-bit moments, as `reference/coding.py` defines them. A coded tile has a block in each row."""

import triton
import triton.language as tl

from surestep.kernels.reference import coding
from surestep.kernels.triton_gpu.memory import read, rounded, write

HASH_POSITION, HASH_COUNT, HASH_MIX = map(tl.constexpr, coding.HASH)
LEAST_BITS = tl.constexpr(coding.LEAST_BITS)
MOST_BITS = tl.constexpr(coding.MOST_BITS)
FINEST_SHIFT = tl.constexpr(coding.FINEST_SHIFT)
COARSEST_SHIFT = tl.constexpr(coding.COARSEST_SHIFT)
LARGEST_RATIO = tl.constexpr(coding.LARGEST_RATIO)


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _floats(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def random_bits(positions: tl.tensor, count: tl.tensor) -> tl.tensor:
    mixed = positions.to(tl.uint32) * HASH_POSITION + count.to(tl.int64).to(tl.uint32) * HASH_COUNT
    mixed = (mixed ^ (mixed >> 16)) * HASH_MIX
    return mixed ^ (mixed >> 15)


@triton.jit
def refined(
    weight: tl.tensor,
    address: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    STORED: tl.constexpr,
    REFINEMENT: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """`REFINEMENT` is its number of bits."""
    if REFINEMENT == 32:
        master = read(address, at, inside, tl.float32, WHOLE)
        weight = tl.where(rounded(master, STORED) == weight, master, weight)
    elif REFINEMENT > 0:
        low_bits = read(address, at, inside, tl.int8 if REFINEMENT == 8 else tl.uint16, WHOLE)
        exact = _floats(_bits(weight) + (low_bits.to(tl.int32) << (32 - REFINEMENT) >> 16))
        weight = tl.where(exact == exact, exact, weight)
    return weight


@triton.jit
def write_refinement(
    weight: tl.tensor,
    noise: tl.tensor,
    address: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    REFINEMENT: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Return what is left to store as the weight."""
    if REFINEMENT == 32:
        write(address, at, inside, weight, tl.float32, WHOLE)
    elif REFINEMENT > 0:
        bits = tl.where(weight == weight, _bits(weight), 0x7FC00000)
        if REFINEMENT == 8:
            bits += (noise & 0xFF).to(tl.int32)
        write(address, at, inside, bits >> (16 - REFINEMENT), tl.int8 if REFINEMENT == 8 else tl.uint16, WHOLE)
        weight = _floats((bits + 0x8000) & -0x10000)
    return weight


@triton.jit
def decode(signed: tl.tensor, positive: tl.tensor, grids: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`grids` points to each row's grid, and `rows` says which exist."""
    exponent = tl.load(grids, mask=rows, other=0).to(tl.int32)
    base = tl.load(grids + 1, mask=rows, other=0)
    root = _floats((positive.to(tl.int32) + base) << tl.load(grids + 2, mask=rows, other=0).to(tl.int32))
    return signed.to(tl.float32) * _floats(exponent << 23), tl.where(positive != 0, root, 0.0)


@triton.jit
def encode(
    signed: tl.tensor, positive: tl.tensor, noise: tl.tensor, grids: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Write the grids, and return the codes."""
    signed = tl.where(tl.abs(signed) < LARGEST_RATIO, signed, 0.0)
    exponent = tl.maximum(((tl.max(_bits(signed) & 0x7FFFFFFF, 1, keep_dims=True) + 0x1FFFF) >> 23) - 6, 1)
    fraction = (((noise >> 8) & 0xFF).to(tl.float32) + 0.5) * (1 / 256)
    signed_codes = tl.floor(signed * _floats((254 - exponent) << 23) + fraction).to(tl.int32)

    bits = tl.minimum(tl.maximum(_bits(positive), LEAST_BITS), MOST_BITS)
    low = tl.min(tl.where(positive > 0, bits, MOST_BITS), 1, keep_dims=True)
    high = tl.max(tl.where(positive > 0, bits, 0), 1, keep_dims=True)
    shift = low * 0 + FINEST_SHIFT
    for tried in tl.static_range(FINEST_SHIFT, COARSEST_SHIFT):
        shift += (((high - 1) >> tried) - (low >> tried) > 253).to(tl.int32)
    base = (low >> shift) - 1
    tl.store(grids, exponent.to(tl.int16), mask=rows)
    tl.store(grids + 1, base.to(tl.int16), mask=rows)
    tl.store(grids + 2, shift.to(tl.int16), mask=rows)
    raised = bits + ((noise >> 16).to(tl.int32) << (shift - 16))
    return signed_codes, tl.where(positive > 0, (raised >> shift) - base, 0)
