"""Exact weights and 8-bit moments, as `reference/coding.py` defines them.

Numba widens integers to 64 bits in every operation. Narrowing each result lets a vector hold twice as many.
"""

from typing import Any

import numpy as np
from numpy import float32, int32, uint32

from surestep.kernels.numba_cpu.compiling import inlined
from surestep.kernels.numba_cpu.memory import bits_of, float_of, narrow, shifted_left, shifted_right, widen
from surestep.kernels.reference.coding import COARSEST_SHIFT, FINEST_SHIFT, HASH, LARGEST_RATIO, LEAST_BITS, MOST_BITS


@inlined
def seed_at(position: int, count: int) -> Any:
    return int32(position * HASH[0] + count * HASH[1])


@inlined
def random_bits(seed: Any) -> tuple[Any, Any]:
    """Also return the next position's seed."""
    mixed = int32(int32(seed ^ shifted_right(seed, int32(16))) * HASH[2])
    return int32(mixed ^ shifted_right(mixed, int32(15))), int32(seed + HASH[0])


@inlined
def with_master(tag: Any, weight: float, master: float) -> float:
    return master if widen(tag, narrow(tag, master)) == weight else weight


@inlined
def with_low_bits(weight: float, low_bits: int, dropped: int) -> float:
    exact = float_of(int32(bits_of(weight) + int32(int32(low_bits) << dropped)))
    return exact if exact == exact else weight


@inlined
def split(weight: float, dropped: int, noise: Any) -> tuple[Any, Any]:
    """Return a bfloat16's bits and the low bits, less the `dropped` lowest."""
    bits = bits_of(weight) if weight == weight else int32(0x7FC00000)
    mask = (1 << dropped) - 1
    bits = int32(bits + int32(noise & mask))
    return uint32(bits + 0x8000) >> 16, bits >> dropped


@inlined
def decoded(signed: int, positive: int, exponent: int, base: int, shift: int) -> tuple[Any, Any]:
    root = float_of(shifted_left(int32(positive + base), int32(shift)))
    return float32(signed) * float_of(int32(exponent << 23)), root if positive != 0 else float32(0)


@inlined
def storable(signed: float, positive: float) -> tuple[Any, Any]:
    """Return the bits of the two moments, limited to what a grid can hold."""
    bits = min(max(bits_of(positive), int32(LEAST_BITS)), int32(MOST_BITS))
    return bits_of(signed if abs(signed) < float32(LARGEST_RATIO) else float32(0)), bits if positive > 0 else int32(0)


@inlined
def encode(signed: Any, positive: Any, noise: Any, size: int, signed_codes: Any, codes: Any, grid: Any) -> None:
    """Write a block's codes and grid, from `storable` bits."""
    start: tuple[Any, Any, Any] = int32(0), uint32(MOST_BITS - 1), int32(0)
    top, below_low, high = start
    for i in range(size):
        top = max(top, int32(signed[i] & 0x7FFFFFFF))
        high = max(high, positive[i])
        below_low = min(below_low, uint32(positive[i] - 1))  # A zero wraps around, and is left out.
    exponent = max(((top + 0x1FFFF) >> 23) - 6, 1)
    low = np.int64(below_low) + 1
    shift = FINEST_SHIFT
    while shift < COARSEST_SHIFT and ((high - 1) >> shift) - (low >> shift) > 253:
        shift += 1
    inverse = float_of(int32((254 - exponent) << 23))
    base = (low >> shift) - 1
    grid[0] = exponent
    grid[1] = base
    grid[2] = shift
    for i in range(size):
        fraction = (float32(int32((uint32(noise[i]) >> 8) & 0xFF)) + float32(0.5)) * float32(1 / 256)
        signed_codes[i] = int32(np.floor(float_of(signed[i]) * inverse + fraction))
    for i in range(size):
        raised = int32(positive[i] + shifted_left(int32(uint32(noise[i]) >> 16), int32(shift - 16)))
        codes[i] = int32(shifted_right(raised, int32(shift)) - base) if positive[i] != 0 else int32(0)
