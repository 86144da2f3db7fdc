"""The kernels for square sums, the verdict and scaling. No sum uses atomics, so each has one fixed order.

The interpreter types small integers as int32, so each kernel widens its addresses first. The loops are `while` loops
because Triton 3.6's interpreter cannot take a loaded value as the end of a `range` under recent NumPy.
"""

import torch
import triton
import triton.language as tl

from surestep.kernels import interface
from surestep.kernels.triton_gpu.launch import Kernel
from surestep.kernels.triton_gpu.memory import locate, read, scalar, write

# Triton may round a constant to float32. Powers of two come through unchanged.
UNIT = tl.constexpr(interface.BIN_UNIT[torch.float64])
ROOT_UNIT = tl.constexpr(interface.BIN_UNIT[torch.float64] ** 0.5)
SINGLE_FACTOR_LIMIT = tl.constexpr(interface.SINGLE_FACTOR_LIMIT)
NORM = tl.constexpr(interface.NORM)
SKIP = tl.constexpr(interface.SKIP)
FIRST_FACTOR = tl.constexpr(interface.FIRST_FACTOR)
SECOND_FACTOR = tl.constexpr(interface.SECOND_FACTOR)


@triton.jit
def _add_squares(
    low: tl.tensor, mid: tl.tensor, high: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    if values.dtype == tl.float64:
        is_low = tl.abs(values) < 1 / ROOT_UNIT
        is_high = tl.abs(values) > ROOT_UNIT
        values = tl.where(is_low, values * UNIT, tl.where(is_high, values * (1 / UNIT), values))
        square = values * values
        low += tl.where(is_low, square, 0.0)
        mid += tl.where(is_low | is_high, 0.0, square)
        high += tl.where(is_high, square, 0.0)
    else:  # These squares can neither overflow nor underflow.
        wide = values.to(tl.float64)
        mid = tl.fma(wide, wide, mid)
    return low, mid, high


@Kernel
def square_sums(
    spans: tl.int64,
    owners: tl.int64,
    chunks: tl.int64,
    addresses: tl.int64,
    out: tl.int64,
    STORED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write a row per program. Program p of n takes chunks p, p + n, p + 2n and so on."""
    lanes = tl.arange(0, BLOCK)
    low = tl.full((BLOCK,), 0, tl.float64)
    mid = low
    high = low
    chunk = tl.program_id(0).to(tl.int64)
    while chunk < chunks:
        tensor, offset, length = locate(spans.to(tl.int64), owners.to(tl.int64), chunk, CHUNK)
        address = tl.load(addresses.to(tl.int64).to(tl.pointer_type(tl.int64)) + tensor)
        done = length * 0
        whole = tl.where(address % 16 == 0, length - length % BLOCK, 0)
        while done < whole:
            values = read(address, offset + done + lanes, None, STORED, True)
            low, mid, high = _add_squares(low, mid, high, values)
            done += BLOCK
        while done < length:
            values = read(address, offset + done + lanes, done + lanes < length, STORED, False)
            low, mid, high = _add_squares(low, mid, high, values)
            done += BLOCK
        chunk += tl.num_programs(0)
    row = out.to(tl.int64).to(tl.pointer_type(tl.float64)) + 3 * tl.program_id(0).to(tl.int64)
    tl.store(row, tl.sum(low) if tl.float64 == STORED else 0.0)
    tl.store(row + 1, tl.sum(mid))
    tl.store(row + 2, tl.sum(high) if tl.float64 == STORED else 0.0)


@triton.jit
def _add_rows(
    sums: tl.tensor, start: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    low = tl.full((BLOCK,), 0, tl.float64)
    mid = low
    high = low
    while start < stop:
        rows = start + tl.arange(0, BLOCK)
        at = sums.to(tl.pointer_type(tl.float64)) + 3 * rows
        inside = rows < stop
        low += tl.load(at, mask=inside, other=0.0)
        mid += tl.load(at + 1, mask=inside, other=0.0)
        high += tl.load(at + 2, mask=inside, other=0.0)
        start += BLOCK
    return tl.sum(low), tl.sum(mid), tl.sum(high)


@Kernel
def add_chunks(spans: tl.int64, partial: tl.int64, out: tl.int64, BLOCK: tl.constexpr) -> None:
    """Turn a row per chunk into a row per tensor, with a program for each tensor."""
    tensor = tl.program_id(0).to(tl.int64)
    span = spans.to(tl.int64).to(tl.pointer_type(tl.int64)) + 2 * tensor
    low, mid, high = _add_rows(partial.to(tl.int64), tl.load(span), tl.load(span + 2), BLOCK)
    row = out.to(tl.int64).to(tl.pointer_type(tl.float64)) + 3 * tensor
    tl.store(row, low)
    tl.store(row + 1, mid)
    tl.store(row + 2, high)


@Kernel
def assess(
    sums: tl.int64,
    rows: tl.int64,
    out: tl.int64,
    limit_value: tl.float64,
    limit_address: tl.int64,
    limit_width: tl.int64,
    scale_value: tl.float64,
    scale_address: tl.int64,
    scale_width: tl.int64,
    flag_value: tl.float64,
    flag_address: tl.int64,
    flag_width: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Write the verdict, in one program. In float64, `/` and `tl.sqrt` round correctly."""
    low, mid, high = _add_rows(sums.to(tl.int64), tl.full((), 0, tl.int64), rows, BLOCK)
    limit = scalar(limit_value, limit_address, limit_width)
    grad_scale = scalar(scale_value, scale_address, scale_width)
    one = tl.full((), 1, tl.float64)
    total = low + mid + high
    finite = total < float("inf")
    square = tl.where(high > 0, high + mid / UNIT / UNIT, tl.where(mid > 0, mid + low / UNIT / UNIT, low))
    root = tl.where(finite, tl.sqrt(square), total)
    unit = tl.where(high > 0, one * UNIT, tl.where(mid > 0, one, one / UNIT))
    norm = root / grad_scale * unit
    coefficient = limit / root / unit
    clip = (norm > limit) & (limit >= 0)
    single = (coefficient >= 1 / SINGLE_FACTOR_LIMIT) & (coefficient <= SINGLE_FACTOR_LIMIT)
    half = tl.sqrt(limit) / tl.sqrt(root) / tl.sqrt(unit)
    verdict = out.to(tl.int64).to(tl.pointer_type(tl.float64))
    tl.store(verdict + NORM, norm)
    tl.store(verdict + FIRST_FACTOR, tl.where(clip, tl.where(single, coefficient, half), one / grad_scale))
    tl.store(verdict + SECOND_FACTOR, tl.where(clip, tl.where(single, one, half), one))
    tl.store(verdict + SKIP, tl.where(finite & (scalar(flag_value, flag_address, flag_width) == 0), 0.0, one))


@triton.jit
def read_verdict(address: tl.tensor, COMPUTED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the two factors and whether to go ahead. The address 0 stands for no verdict."""
    verdict = address.to(tl.int64).to(tl.pointer_type(tl.float64))
    given = address != 0
    first = tl.load(verdict + FIRST_FACTOR, mask=given, other=1.0).to(COMPUTED)
    second = tl.load(verdict + SECOND_FACTOR, mask=given, other=1.0).to(COMPUTED)
    return first, second, tl.load(verdict + SKIP, mask=given, other=0.0) == 0


@Kernel
def scale(
    spans: tl.int64,
    owners: tl.int64,
    addresses: tl.int64,
    verdict: tl.int64,
    STORED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Multiply one chunk per program."""
    first, second, go = read_verdict(verdict, tl.float64 if tl.float64 == STORED else tl.float32)
    if go & ((first != 1) | (second != 1)):
        tensor, offset, length = locate(spans.to(tl.int64), owners.to(tl.int64), tl.program_id(0), CHUNK)
        address = tl.load(addresses.to(tl.int64).to(tl.pointer_type(tl.int64)) + tensor)
        lanes = tl.arange(0, BLOCK)
        done = length * 0
        whole = tl.where(address % 16 == 0, length - length % BLOCK, 0)
        while done < whole:
            at = offset + done + lanes
            write(address, at, None, read(address, at, None, STORED, True) * first * second, STORED, True)
            done += BLOCK
        while done < length:
            at = offset + done + lanes
            inside = done + lanes < length
            write(address, at, inside, read(address, at, inside, STORED, False) * first * second, STORED, False)
            done += BLOCK
