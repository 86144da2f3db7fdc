"""Loads and stores at raw addresses, as LLVM instructions that vectorise.

A *tag* is an empty array whose dtype names the stored type: float64, float32, uint16 for bfloat16, or int16 for
float16. Values are computed in float64 for the first and in float32 for the others.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from surestep.kernels.interface import CODE_BLOCK

TAGS = {
    torch.float64: np.empty(0, np.float64),
    torch.float32: np.empty(0, np.float32),
    torch.bfloat16: np.empty(0, np.uint16),
    torch.float16: np.empty(0, np.int16),
    torch.int16: np.empty(0, np.int16),
    torch.int8: np.empty(0, np.int8),
    torch.uint8: np.empty(0, np.uint8),
}
_I16 = ir.IntType(16)
_I32 = ir.IntType(32)
_F32 = ir.FloatType()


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
def pointers_at(typing: Any, tag: Any, addresses: Any, offset: Any, pattern: Any) -> Any:
    """Return such pointers for the first addresses of an array, as many as the tuple `pattern` has items."""
    pointer = types.CPointer(tag.dtype)
    result = types.Tuple([types.CPointer(tag.dtype)] * len(pattern))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        table = context.make_array(addresses)(context, builder, args[1]).data
        found = (builder.load(builder.gep(table, [_I32(index)])) for index in range(len(pattern)))
        pointers = [builder.gep(builder.inttoptr(at, context.get_value_type(pointer)), [args[2]]) for at in found]
        return context.make_tuple(builder, result, pointers)

    return result(tag, addresses, types.int64, pattern), generate


@intrinsic
def load_each(typing: Any, pointers: Any, index: Any) -> Any:
    result = types.Tuple([pointer.dtype for pointer in pointers])

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = (builder.gep(pointer, [args[1]]) for pointer in cgutils.unpack_tuple(builder, args[0]))
        return context.make_tuple(builder, result, [builder.load(place) for place in places])

    return result(pointers, types.int64), generate


@intrinsic
def store_each(typing: Any, pointers: Any, index: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for pointer, value in zip(*(cgutils.unpack_tuple(builder, each) for each in args[::2]), strict=True):
            builder.store(value, builder.gep(pointer, [args[1]]))
        return context.get_dummy_value()

    return types.none(pointers, types.int64, values), generate


@intrinsic
def block_scratch(typing: Any) -> Any:
    """Return a block of int32 on the stack, which the compiler knows to overlap nothing."""
    return types.CPointer(types.int32)(), lambda _, builder, *__: cgutils.alloca_once(builder, _I32, CODE_BLOCK)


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


@intrinsic
def like(typing: Any, pattern: Any, value: Any) -> Any:
    """Round a float64 to the type of another value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, args[1], types.float64, pattern)

    return pattern(pattern, types.float64), generate


@intrinsic
def bits_of(typing: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda context, builder, _, args: builder.bitcast(args[0], _I32)


@intrinsic
def float_of(typing: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda context, builder, _, args: builder.bitcast(args[0], _F32)


@intrinsic
def shifted_left(typing: Any, value: Any, shift: Any) -> Any:
    """The compiler cannot narrow a 64-bit shift by a variable."""
    return types.int32(types.int32, types.int32), lambda context, builder, _, args: builder.shl(*args)


@intrinsic
def shifted_right(typing: Any, value: Any, shift: Any) -> Any:
    return types.int32(types.int32, types.int32), lambda context, builder, _, args: builder.lshr(*args)
