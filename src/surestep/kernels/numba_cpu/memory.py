"""Loads and stores at raw addresses, as LLVM instructions that vectorise.

A *tag* is an empty array whose dtype names the stored type: float64, float32, uint16 for bfloat16, or int16 for
float16. Values are computed in float64 for the first and in float32 for the others.

Numba's disk cache notices changes to `loops.py` alone: touch that file after editing this one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


def _computed(tag: Any) -> Any:
    return types.float64 if tag.dtype == types.float64 else types.float32


def _widen(builder: Any, stored: Any, value: Any) -> Any:
    if stored == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), _F32)
    if stored == types.int16:
        return builder.fpext(builder.bitcast(value, ir.HalfType()), _F32)
    return value


def _narrow(builder: Any, stored: Any, value: Any) -> Any:
    if stored == types.uint16:  # Round to nearest, ties to even. The carry would turn some NaNs into numbers.
        bits = builder.bitcast(value, _I32)
        odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
        return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), _I32(0x7FC0), rounded), _I16)
    if stored == types.int16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)
    return value


def _pointer_to(element: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, offset = args[-2:]
        return builder.gep(builder.inttoptr(address, context.get_value_type(signature.return_type)), [offset])

    return types.CPointer(element), generate


@intrinsic
def stored_at(typing: Any, tag: Any, address: Any, offset: Any) -> Any:
    """Return a pointer to element `offset` of a tensor of the tag's stored type."""
    pointer, generate = _pointer_to(tag.dtype)
    return pointer(tag, types.int64, types.int64), generate


@intrinsic
def computed_at(typing: Any, tag: Any, address: Any, offset: Any) -> Any:
    """Return a pointer to element `offset` of a tensor of the tag's compute type."""
    pointer, generate = _pointer_to(_computed(tag))
    return pointer(tag, types.int64, types.int64), generate


@intrinsic
def float64_at(typing: Any, address: Any, offset: Any) -> Any:
    pointer, generate = _pointer_to(types.float64)
    return pointer(types.int64, types.int64), generate


@intrinsic
def int64_at(typing: Any, address: Any, offset: Any) -> Any:
    pointer, generate = _pointer_to(types.int64)
    return pointer(types.int64, types.int64), generate


@intrinsic
def widen(typing: Any, tag: Any, value: Any) -> Any:
    """Convert a stored value to the compute type."""
    return _computed(tag)(tag, tag.dtype), lambda context, builder, _, args: _widen(builder, tag.dtype, args[1])


@intrinsic
def narrow(typing: Any, tag: Any, value: Any) -> Any:
    """Round a computed value to the stored type."""
    return tag.dtype(tag, _computed(tag)), lambda context, builder, _, args: _narrow(builder, tag.dtype, args[1])


@intrinsic
def computed(typing: Any, tag: Any, value: Any) -> Any:
    """Round a float64 to the compute type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, args[1], types.float64, signature.return_type)

    return _computed(tag)(tag, types.float64), generate


@intrinsic
def stored_bits(typing: Any, tag: Any) -> Any:
    """Return the width of the stored type as a constant, so that branches on it leave the compiled loop."""
    return types.int64(tag), lambda context, *_: context.get_constant(types.int64, tag.dtype.bitwidth)
