"""How kernels are compiled, and the few machine operations that numba does not expose.

The intrinsics are plain LLVM vector code, which LLVM lowers to whatever the host has.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_WORD = ir.IntType(64)
_INDEX = ir.IntType(32)


def kernel(function: Function) -> Function:
    """Compile on first use, release the GIL, and keep the machine code on disk if possible."""
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the install folder nor the user's cache folder is writable
        return cast(Function, numba.njit(**options)(function))


def inlined(function: Function) -> Function:
    return cast(Function, numba.njit(inline="always")(function))


# numba turns mixed signed and unsigned arithmetic into floats, so kernels widen all that they
# read. An unsigned index spares the test for a negative one.
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)


def _intrinsic(define: Callable[..., Any]) -> Callable[..., int]:
    return cast(Callable[..., int], intrinsic(define))


@_intrinsic
def popcount(typing: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@_intrinsic
def trailing_zeros(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


@_intrinsic
def bit_length(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(_WORD(64), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(types.int64), generate


@_intrinsic
def exchange(typing: Any, address: Any, value: Any) -> Any:
    """Put `value` at `address`, and return what was there."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = builder.inttoptr(args[0], args[1].type.as_pointer())
        found = builder.load(place, align=1)
        builder.store(args[1], place, align=1)
        return found

    return value(types.int64, value), generate


@_intrinsic
def _pointer(typing: Any, address: Any, like: Any) -> Any:
    kind = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(types.int64, like), generate


@inlined
def lanes_at(address: int, count: int, like: Any) -> Any:
    """An array of the same type as `like`, on memory that the caller keeps alive."""
    return numba.carray(_pointer(address, like), count)


def _word_at(context: Any, builder: Any, kind: Any, args: Any) -> Any:
    data = context.make_array(kind)(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _WORD.as_pointer())


@_intrinsic
def load_word(typing: Any, data: Any, index: Any) -> Any:
    """The eight bytes from `data[index]` on, which need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_word_at(context, builder, data, args), align=1)

    return types.int64(data, types.int64), generate


@_intrinsic
def store_word(typing: Any, data: Any, index: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _word_at(context, builder, data, args), align=1)
        return args[1]

    return types.int64(data, types.int64, types.int64), generate


@_intrinsic
def copy_bytes(typing: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """`target[to : to + count] = source[start : start + count]`, which numba does bytewise."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = (
            _word_at(context, builder, target, args),
            _word_at(context, builder, source, args[2:]),
        )
        cgutils.raw_memcpy(builder, *places, args[4], 1)
        return args[4]

    return types.int64(target, types.int64, source, types.int64, types.int64), generate


def _vector_at(context: Any, builder: Any, kind: Any, place: Sequence[Any], size: int) -> Any:
    """A pointer to `size` elements. `place` is an array and an index into it."""
    data = context.make_array(kind)(context, builder, place[0]).data
    vector = ir.VectorType(ir.IntType(kind.dtype.bitwidth), size)
    return builder.bitcast(builder.gep(data, [place[1]]), vector.as_pointer())


def _load_64(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    return builder.load(_vector_at(context, builder, kind, (array, start), 64), align=1)


def _splat(builder: Any, value: Any, vector: Any) -> Any:
    blank = ir.Constant(vector, ir.Undefined)
    first = builder.insert_element(blank, builder.trunc(value, vector.element), _INDEX(0))
    everywhere = ir.Constant(ir.VectorType(_INDEX, vector.count), None)
    return builder.shuffle_vector(first, blank, everywhere)


@_intrinsic
def common_bits_8(typing: Any, words: Any, one: Any, other: Any, count: Any) -> Any:
    """The bits set in both `words.flat[one + i]` and `words.flat[other + i]`, for i under `count`.

    Eight words are read from each place, whatever `count` is.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = (_vector_at(context, builder, words, (args[0], at), 8) for at in args[1:3])
        both = builder.and_(*(builder.load(place, align=1) for place in places))
        numbers = ir.Constant(both.type, list(range(8)))
        wanted = builder.icmp_signed("<", numbers, _splat(builder, args[3], both.type))
        both = builder.select(wanted, both, ir.Constant(both.type, None))
        for name, result in (("ctpop", both.type), ("vector.reduce.add", _WORD)):
            kind = ir.FunctionType(result, [both.type])
            function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v8i64")
            both = builder.call(function, [both])
        return both

    return types.int64(words, types.int64, types.int64, types.int64), generate


@_intrinsic
def count_at_most_16(typing: Any, numbers: Any, start: Any, limit: Any) -> Any:
    """How many of `numbers[start : start + 16]` are at most `limit`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row = builder.load(_vector_at(context, builder, signature.args[0], args[:2], 16), align=1)
        above = builder.icmp_signed(">", row, _splat(builder, args[2], row.type))
        count = builder.ctpop(builder.zext(builder.bitcast(above, ir.IntType(16)), _WORD))
        return builder.sub(_WORD(16), count)

    return types.int64(numbers, types.int64, types.int64), generate


@_intrinsic
def move_towards_16(typing: Any, numbers: Any, start: Any, goals: Any, at: Any, shift: Any) -> Any:
    """`number += goal - number >> shift`, for 16 `numbers` from `start` and `goals` from `at`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = _vector_at(context, builder, signature.args[0], args[:2], 16)
        row = builder.load(place, align=1)
        goal = builder.load(_vector_at(context, builder, signature.args[2], args[2:4], 16), align=1)
        step = builder.ashr(builder.sub(goal, row), _splat(builder, args[4], row.type))
        builder.store(builder.add(row, step), place, align=1)
        return args[1]

    return types.int64(numbers, types.int64, goals, types.int64, types.int64), generate


@_intrinsic
def differing_64(typing: Any, old: Any, new: Any, start: Any) -> Any:
    """A word whose bit i says that `old[start + i] != new[start + i]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left = _load_64(context, builder, signature.args[0], args[0], args[2])
        right = _load_64(context, builder, signature.args[1], args[1], args[2])
        return builder.bitcast(builder.icmp_unsigned("!=", left, right), _WORD)

    return types.int64(old, new, types.int64), generate


def _class_planes_64(typing: Any, lanes: Any, start: Any, shift: Any, mask: Any, low: Any) -> Any:
    """Four words: bit i of word k is bit k of the class of `lanes[start + i]`."""
    result = types.UniTuple(types.int64, 4)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = _load_64(context, builder, signature.args[0], args[0], args[1])
        narrow = ir.VectorType(ir.IntType(8), 64)
        exponent = builder.lshr(wide, _splat(builder, args[2], wide.type))
        if wide.type.element.width > 8:
            exponent = builder.trunc(exponent, narrow)
        exponent = builder.and_(exponent, _splat(builder, args[3], narrow))
        floor, top = _splat(builder, args[4], narrow), ir.Constant(narrow, [15] * 64)
        raised = builder.select(builder.icmp_unsigned(">", exponent, floor), exponent, floor)
        above = builder.sub(raised, floor)
        classes = builder.select(builder.icmp_unsigned("<", above, top), above, top)
        planes = []
        for bit in range(4):
            moved = builder.shl(classes, ir.Constant(narrow, [7 - bit] * 64))
            is_set = builder.icmp_signed("<", moved, ir.Constant(narrow, None))
            planes.append(builder.bitcast(is_set, _WORD))
        return context.make_tuple(builder, result, planes)

    return result(lanes, types.int64, types.int64, types.int64, types.int64), generate


class_planes_64 = cast(Callable[..., tuple[int, int, int, int]], intrinsic(_class_planes_64))


@_intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start bringing `array[index]` into the cache. The index may be out of range."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        place = builder.bitcast(builder.gep(data, [args[1]]), ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [place.type, _INDEX, _INDEX, _INDEX])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [place, _INDEX(0), _INDEX(2), _INDEX(1)])  # read, second level, data
        return args[1]

    return types.int64(array, types.int64), generate
