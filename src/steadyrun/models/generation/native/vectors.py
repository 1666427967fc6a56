"""Pointers, vectors and prefetching for Numba, which has none of its own.

LLVM maps a vector onto the registers that the CPU has. The loops over weights use these, because
it does not vectorise a loop that prefetches.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from steadyrun.models.generation.native.structs import LANES

# Numba's own annotation counts the typing context among the arguments of a call.
intrinsic: Callable[[Any], Any] = extending.intrinsic

_I32, _BYTES = ir.IntType(32), ir.IntType(8).as_pointer()
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_VECTOR = type("Vector", (types.Type,), {})("vector")
register_model(type(_VECTOR))(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _emitting(signature: Any, emit: Callable[..., Any]) -> Any:
    """What an intrinsic returns. `emit` gets LLVM's builder and the arguments."""
    return signature, lambda _context, builder, _signature, values: emit(builder, *values)


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, values, fastmath=("reassoc",) if "reduce" in name else ())


def _cast_to(target: Any) -> Any:
    def cast(_typing: Any, _address: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(target))

        return target(types.int64), emit

    return intrinsic(cast)


def struct_at(struct: type) -> Any:
    """A function from an address to the ctypes struct that lies there."""
    return _cast_to(numba.from_dtype(np.dtype(struct)))


# From an address to a pointer. Numba has no 16-bit floats, so two integer types stand for them.
floats = _cast_to(types.CPointer(types.float32))
bfloats = _cast_to(types.CPointer(types.uint16))
halves = _cast_to(types.CPointer(types.int16))
levels = _cast_to(types.CPointer(types.int8))


@intrinsic
def _advance(_typing: Any, pointer: Any, _count: Any) -> Any:
    return _emitting(pointer(pointer, types.int64), lambda b, start, count: b.gep(start, [count]))


@overload(operator.add)
def _add_to_pointer(pointer, count):  # type: ignore[no-untyped-def]  # must match the lambda's
    if isinstance(pointer, types.CPointer) and isinstance(count, types.Integer):
        return lambda pointer, count: _advance(pointer, count)
    return None


@intrinsic
def load(_typing: Any, pointer: Any) -> Any:
    """The numbers that begin at `pointer`, widened to fp32."""

    def emit(builder: Any, start: Any) -> Any:
        bits = pointer.dtype.bitwidth
        stored = ir.VectorType(ir.IntType(bits), LANES)
        values = builder.load(builder.bitcast(start, stored.as_pointer()), align=bits // 8)
        if pointer.dtype == types.int8:
            return builder.sitofp(values, _FLOATS)
        if pointer.dtype == types.int16:
            narrow = builder.bitcast(values, ir.VectorType(ir.HalfType(), LANES))
            return builder.fpext(narrow, _FLOATS)
        if pointer.dtype == types.uint16:  # the upper half of an fp32
            words = ir.VectorType(_I32, LANES)
            values = builder.shl(builder.zext(values, words), words([16] * LANES))
        return builder.bitcast(values, _FLOATS)

    return _emitting(_VECTOR(pointer), emit)


@intrinsic
def store(_typing: Any, pointer: Any, vector: Any) -> Any:
    def emit(builder: Any, start: Any, values: Any) -> None:
        builder.store(values, builder.bitcast(start, _FLOATS.as_pointer()), align=4)

    return _emitting(types.void(pointer, vector), emit)


@intrinsic
def filled(_typing: Any, _number: Any) -> Any:
    def emit(builder: Any, number: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), number, _I32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))

    return _emitting(_VECTOR(types.float32), emit)


@intrinsic
def multiply_add(_typing: Any, left: Any, right: Any, rest: Any) -> Any:
    def emit(builder: Any, *vectors: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *vectors)

    return _emitting(_VECTOR(left, right, rest), emit)


@intrinsic
def total(_typing: Any, vector: Any) -> Any:
    def emit(builder: Any, values: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return _call(builder, name, ir.FloatType(), ir.FloatType()(-0.0), values)

    return _emitting(types.float32(vector), emit)


@intrinsic
def power_of_two(_typing: Any, _exponent: Any) -> Any:
    """For a whole number from -127 to 128, given as a float. The two ends give 0 and infinity."""

    def emit(builder: Any, exponent: Any) -> Any:
        # This sum holds the biased exponent in its lowest bits.
        biased = builder.bitcast(builder.fadd(exponent, ir.FloatType()(2.0**23 + 127)), _I32)
        return builder.bitcast(builder.shl(biased, _I32(23)), ir.FloatType())

    return _emitting(types.float32(types.float32), emit)


@intrinsic
def prefetch(_typing: Any, pointer: Any, _distance: Any) -> Any:
    """Ask for the memory that lies a number of bytes ahead. Any address is harmless."""

    def emit(builder: Any, start: Any, distance: Any) -> None:
        ahead = builder.gep(builder.bitcast(start, _BYTES), [distance])
        # The first cache has few places for what is on its way, and is slower than no prefetch.
        for_reading, into_second_cache, as_data = _I32(0), _I32(2), _I32(1)
        how = (for_reading, into_second_cache, as_data)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, *how)

    return _emitting(types.void(pointer, types.int64), emit)


def _caller(result: Any, returned: Any) -> Any:
    def call(_typing: Any, _address: Any) -> Any:
        kind = ir.FunctionType(returned, []).as_pointer()

        def emit(builder: Any, address: Any) -> Any:
            value = builder.call(builder.inttoptr(address, kind), [])
            return None if result == types.void else value

        return _emitting(result(types.int64), emit)

    return intrinsic(call)


# Each calls the C function at an address, with no arguments.
call = _caller(types.void, ir.VoidType())
call_for_int = _caller(types.int32, _I32)
