"""Device functions that read and write at raw addresses.

`STORED` is the type in memory, with int16 for bfloat16: Triton's interpreter converts bfloat16 wrongly, and integer
arithmetic is the same code there as on a GPU. Other integer types are read and written as they are.
"""

import triton
import triton.language as tl


@triton.jit
def locate(
    spans: tl.tensor, owners: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a chunk's tensor, its 64-bit offset in that tensor, and its length."""
    tensor = tl.load(owners.to(tl.pointer_type(tl.int32)) + chunk).to(tl.int64)
    span = spans.to(tl.pointer_type(tl.int64)) + 2 * tensor
    offset = (chunk - tl.load(span)) * CHUNK
    return tensor, offset, tl.minimum(tl.load(span + 1) - offset, CHUNK).to(tl.int32)


@triton.jit
def read(
    address: tl.tensor, offsets: tl.tensor, inside: tl.tensor, STORED: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """Load a block in the compute type. Only a `WHOLE` block, unmasked and 16-byte aligned, vectorises."""
    if WHOLE:
        values = tl.load(tl.multiple_of(address.to(tl.pointer_type(STORED)), 16) + offsets)
    else:
        values = tl.load(address.to(tl.pointer_type(STORED)) + offsets, mask=inside, other=0)
    if tl.int16 == STORED:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif tl.float16 == STORED:
        values = values.to(tl.float32)
    return values


@triton.jit
def write(
    address: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    values: tl.tensor,
    STORED: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    if tl.int16 == STORED or tl.float16 == STORED:
        values = rounded(values, STORED)
        if tl.int16 == STORED:
            values = values.to(tl.int32, bitcast=True) >> 16
    if WHOLE:
        tl.store(tl.multiple_of(address.to(tl.pointer_type(STORED)), 16) + offsets, values.to(STORED))
    else:
        tl.store(address.to(tl.pointer_type(STORED)) + offsets, values.to(STORED), mask=inside)


@triton.jit
def rounded(values: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Round float32 values to the nearest of a 16-bit type, ties to even."""
    if tl.int16 == STORED:
        # The carry would turn some NaNs into numbers, the GPU's own 0x7FFFFFFF among them.
        bits = tl.where(values == values, values.to(tl.int32, bitcast=True), 0x7FC00000)
        values = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    else:
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def scalar(otherwise: tl.tensor, address: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Return the float of `width` bytes at an address as float64, or `otherwise` if the width is 0."""
    value = tl.full((), otherwise, tl.float64)
    if width == 8:
        value = tl.load(address.to(tl.int64).to(tl.pointer_type(tl.float64)))
    elif width == 4:
        value = tl.load(address.to(tl.int64).to(tl.pointer_type(tl.float32))).to(tl.float64)
    return value
