"""Vectors of 16 lanes, for kernels: floats, unsigned words or truth values, with Python's operators.

A number beside a vector stands for 16 copies of itself. LLVM splits a vector over several registers where they are
narrower, so the order of every sum is the same on all CPUs.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from workers.ops.cpu.compiler import HAS_BFLOAT16_DOT, native
from workers.ops.cpu.views import (
    BFLOAT16,
    F32,
    I16,
    I32,
    View,
    intrinsic,
    locate,
    narrow,
    primitive,
    read,
    widen,
    write,
)

Vector: TypeAlias = Any

LANES = 16
LOG2_E = 1.4426950408889634

_ROUNDER = 1.5 * 2**23
"""Adding it to a float32 rounds that to a whole number, and leaves the number in the low bits."""


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for LLVM's bfloat."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


BF16 = _BFloat()


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        lane = manager.lookup(vector_type.element).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(lane, LANES))


FLOATS, WORDS, TRUTHS = VectorType(types.float32), VectorType(types.uint32), VectorType(types.boolean)
IR_FLOATS, IR_WORDS, IR_HALVES = (ir.VectorType(lane, LANES) for lane in (F32, I32, I16))


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def broadcast(builder: Any, number: Any) -> Any:
    blank = ir.VectorType(number.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(blank, number, I32(0)), blank, IR_WORDS(None))


def _spread(context: Any, builder: Any, wanted: VectorType, kinds: Any, values: Any) -> list[Any]:
    return [
        value
        if isinstance(kind, VectorType)
        else broadcast(builder, context.cast(builder, value, kind, wanted.element))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define_operator(key: Any, emit_lanes: Any, result: VectorType | None = None) -> None:
    def define(*kinds: Any) -> Any:
        vector = next(kind for kind in kinds if isinstance(kind, VectorType))
        return result or vector, lambda context, builder, *values: emit_lanes(
            builder, vector == FLOATS, *_spread(context, builder, vector, kinds, values)
        )

    for patterns in [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]:
        primitive(key, *patterns)(define)


def _arithmetic(on_floats: str, on_words: str) -> Any:
    return lambda builder, is_float, *values: getattr(builder, on_floats if is_float else on_words)(*values)


def _comparison(sign: str) -> Any:
    return lambda builder, is_float, *values: (builder.fcmp_ordered if is_float else builder.icmp_signed)(sign, *values)


for _key, _names in {
    operator.add: ("fadd", "add"),
    operator.iadd: ("fadd", "add"),
    operator.sub: ("fsub", "sub"),
    operator.mul: ("fmul", "mul"),
    operator.truediv: ("fdiv", ""),
    operator.and_: ("", "and_"),
    operator.xor: ("", "xor"),
    operator.lshift: ("", "shl"),
    operator.rshift: ("", "lshr"),
}.items():
    _define_operator(_key, _arithmetic(*_names))
for _key, _sign in {operator.lt: "<", operator.gt: ">", operator.ge: ">=", operator.eq: "=="}.items():
    _define_operator(_key, _comparison(_sign), TRUTHS)


@intrinsic
def splat(_typing: Any, number: Any) -> Any:
    return FLOATS(types.float32), lambda _context, builder, _signature, args: broadcast(builder, args[0])


@intrinsic
def lane_numbers(_typing: Any) -> Any:
    """0 to 15, as words. Words compare as signed."""
    return WORDS(), lambda *_: IR_WORDS(list(range(LANES)))


@intrinsic
def lane(_typing: Any, vector: Any, index: Any) -> Any:
    return vector.element(vector, types.int64), lambda _context, builder, _signature, args: builder.extract_element(
        *args
    )


@intrinsic
def load(_typing: Any, view: Any, index: Any) -> Any:
    """`view[index : index + 16]`, as floats."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        (address,) = locate(builder, view, args[0], [args[1]])
        if view.element == BFLOAT16:
            return widen(builder, read(builder, address, IR_HALVES))
        return read(builder, address, IR_FLOATS)

    return FLOATS(view, types.int64), emit


def _as_stored(builder: Any, view_type: Any, floats: Any) -> Any:
    if view_type.element == types.int16:
        return builder.trunc(builder.bitcast(builder.fadd(floats, IR_FLOATS(_ROUNDER)), IR_WORDS), IR_HALVES)
    if view_type.element != BFLOAT16:
        return floats
    if HAS_BFLOAT16_DOT:
        halves = call_llvm(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BF16, LANES), floats)
        return builder.bitcast(halves, IR_HALVES)
    return narrow(builder, floats)


@intrinsic
def store(_typing: Any, view: Any, index: Any, floats: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        write(builder, locate(builder, view, args[0], [args[1]])[0], _as_stored(builder, view, args[2]))

    return types.void(view, types.int64, FLOATS), emit


@intrinsic
def _store_masked(_typing: Any, view: Any, index: Any, floats: Any, stop: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        value, count = _as_stored(builder, view, args[2]), builder.trunc(builder.sub(args[3], args[1]), I32)
        place = builder.inttoptr(locate(builder, view, args[0], [args[1]])[0], value.type.as_pointer())
        lanes = builder.icmp_signed("<", IR_WORDS(list(range(LANES))), broadcast(builder, count))
        name = f"llvm.masked.store.v16{value.type.element.intrinsic_name}.p0"
        call_llvm(builder, name, ir.VoidType(), value, place, I32(1), lanes)

    return types.void(view, types.int64, FLOATS, types.int64), emit


@native
def store_below(view: View, index: int, floats: Vector, stop: int) -> None:
    """Like `store`, but it leaves `view[stop:]` alone. With AVX2, AMD's masked store is many times slower."""
    if index + LANES <= stop:
        store(view, index, floats)
    else:
        _store_masked(view, index, floats, stop)


@intrinsic
def where(_typing: Any, truths: Any, chosen: Any, other: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_spread(context, builder, FLOATS, signature.args[1:], args[1:]))

    return FLOATS(TRUTHS, chosen, other), emit


@intrinsic
def fma(_typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _spread(context, builder, FLOATS, signature.args, args)
        return call_llvm(builder, "llvm.fmuladd.v16f32", IR_FLOATS, *operands)

    return FLOATS(a, b, c), emit


@intrinsic
def any_lane(_typing: Any, truths: Any) -> Any:
    return types.boolean(TRUTHS), lambda _context, builder, _signature, args: builder.icmp_unsigned(
        "!=", builder.bitcast(args[0], I16), I16(0)
    )


@intrinsic
def to_floats(_typing: Any, words: Any) -> Any:
    """The values of words below 2**31."""
    return FLOATS(WORDS), lambda _context, builder, _signature, args: builder.sitofp(args[0], IR_FLOATS)


@intrinsic
def reinterpret(_typing: Any, vector: Any) -> Any:
    """The same bits: words from floats, or floats from words."""
    result, kind = (WORDS, IR_WORDS) if vector == FLOATS else (FLOATS, IR_FLOATS)
    return result(vector), lambda _context, builder, _signature, args: builder.bitcast(args[0], kind)


def _fold(combine: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        (vector,) = args
        for distance in (8, 4, 2, 1):
            partners = IR_WORDS([index ^ distance for index in range(LANES)])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
        return builder.extract_element(vector, I32(0))

    return types.float32(FLOATS), emit


@intrinsic
def sum_lanes(_typing: Any, floats: Any) -> Any:
    return _fold(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def max_lane(_typing: Any, floats: Any) -> Any:
    return _fold(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@native
def maximum(challenger: Vector, holder: Vector) -> Vector:
    """`holder` stays where either is NaN."""
    return where(challenger > holder, challenger, holder)


@native
def exp2(x: Vector, is_rough: bool = False) -> Vector:
    """2**x for x up to 127. It is exactly 1 at 0, exactly 0 from -127 down, and NaN for NaN.

    The relative error is within 3e-7, or 2e-4 if rough, which is enough for a result that is kept in 16 bits.
    """
    x = maximum(splat(-127.0), x)
    shifted = x + (_ROUNDER + 127.0)
    fraction = x - (shifted - (_ROUNDER + 127.0))
    if is_rough:
        power = fma(fma(fraction, 0.0550089314, 0.242210967), fraction, 0.693282928)
    else:
        power = fma(fma(fraction, 0.00132647273, 0.00967151277), fraction, 0.0555073374)
        power = fma(fma(power, fraction, 0.240222421), fraction, 0.693146978)
    return fma(power, fraction, 1.0) * reinterpret(reinterpret(shifted) << 23)


@native
def dot(a: View, b: View, size: int) -> Any:
    total, whole = splat(0.0), size // LANES * LANES
    for index in range(0, whole, LANES):
        total += load(a, index) * load(b, index)
    if whole < size:
        total += where(lane_numbers() < size - whole, load(a, whole) * load(b, whole), 0.0)
    return sum_lanes(total)
