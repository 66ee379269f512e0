"""The one matrix product under every matmul and both halves of attention: up to 6 rows by 64 columns, in registers.

The right-hand matrix is packed in words. A word holds one float32, or the narrower values of two successive
rows, and a vector of words covers 16 columns. A result is summed down its column in order, whatever the tile's height.
The left-hand rows are float32, bfloat16 or int16 (see `fixed_point`), which picks the instruction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from workers.ops.cpu.compiler import HAS_AVX512, native
from workers.ops.cpu.vectors import BF16, IR_FLOATS, IR_WORDS, LANES, broadcast, call_llvm
from workers.ops.cpu.views import BFLOAT16, F32, I8, I16, I32, I64, View, intrinsic, locate, read, write

TILE_ROWS = 6
TILE_VECTORS = 4
TILE_COLUMNS = TILE_VECTORS * LANES
VECTOR_BYTES = 4 * LANES
"""Of any words but int8 ones."""
STRIP_VECTORS = 4 if HAS_AVX512 else 1
"""A tile is made in strips, whose sums fit in the registers together."""
STRIP_COLUMNS = STRIP_VECTORS * LANES

_FMA = "llvm.fmuladd.v16f32"
_BYTES = ir.VectorType(I8, 2 * LANES)
_INT16_PAIRS = ir.VectorType(I16, 2 * LANES)
_HALF_WORDS = ir.VectorType(I32, LANES // 2)


class Walk(NamedTuple):
    """A path through memory. Step k of segment s reads vector j at `starts[s, j] + offset + k * stride`, in bytes."""

    starts: View
    offset: int
    stride: int


class _Operands(NamedTuple):
    out: Any
    addend: Any
    left: Any
    rows: Any
    like: Any
    right: Any
    ahead: Any
    segments: Any
    steps: Any


def _make_tile(num_vectors: int) -> Callable[..., Any]:
    def tile(
        _typing: Any,
        out: Any,
        addend: Any,
        left: Any,
        rows: Any,
        like: Any,
        right: Any,
        ahead: Any,
        segments: Any,
        steps: Any,
    ) -> Any:
        """`out[:rows] = addend[:rows] + left[:rows] @ right`, while the memory along `ahead`, if any, is fetched.

        `right` holds the elements of the view `like`, and is walked in `segments` of `steps` words each.
        """
        kinds = _Operands(out, addend, left, types.int64, like, right, ahead, types.int64, types.int64)

        def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
            emitter = _Emitter(builder, kinds, _Operands(*args))
            done = builder.append_basic_block()
            switch = builder.switch(emitter.values.rows, done)
            for height in range(1, TILE_ROWS + 1):
                switch.add_case(I64(height), case := builder.append_basic_block())
                builder.position_at_end(case)
                width = min(num_vectors, STRIP_VECTORS)
                for first in range(0, num_vectors, width):
                    emitter.strip(range(height), range(first, first + width))
                builder.branch(done)
            builder.position_at_end(done)

        return types.void(*kinds), emit

    return intrinsic(tile)


tile, half_tile = _make_tile(TILE_VECTORS), _make_tile(TILE_VECTORS // 2)


@intrinsic
def rows_in_word(_typing: Any, view: Any) -> Any:
    return types.int64(view), lambda *_: I64(_rows_in_word(view.element))


@native
def in_order(starts: View, start: int, pace: int, steps: int) -> int:
    """Fill a segment's starts so that a tile goes straight on from `start`, `pace` bytes for each vector. That is how
    memory is fastest. Return the walk's stride.
    """
    for vector in range(TILE_VECTORS):
        starts[vector] = start + (vector // STRIP_VECTORS * STRIP_VECTORS * steps + vector % STRIP_VECTORS) * pace
    return STRIP_VECTORS * pace


@native
def count_tiles(num_rows: int) -> int:
    return (num_rows + TILE_ROWS - 1) // TILE_ROWS


@native
def even_tile(num_rows: int, index: int) -> tuple[int, int]:
    """The first row and the height of a tile. They are alike in height, since a low one waits for its loads."""
    height, num_taller = divmod(num_rows, count_tiles(num_rows))
    return index * height + min(index, num_taller), height + (index < num_taller)


@dataclass
class _Emitter:
    builder: Any
    types: _Operands
    values: _Operands

    def strip(self, rows: range, vectors: range) -> None:
        builder, values = self.builder, self.values
        is_whole = self.types.left.element == types.int16
        zero = (IR_WORDS if is_whole else IR_FLOATS)(None)
        sums = {(i, j): cgutils.alloca_once_value(builder, zero) for i in rows for j in vectors}
        rows_at = {i: _opaque(builder, self._at("left", i, I64(0))) for i in rows}
        word_bytes = _rows_in_word(self.types.like.element) * self.types.left.itemsize
        with cgutils.for_range(builder, values.segments) as segment:
            right = self._walker(values.right, segment.index, vectors)
            ahead = self._walker(values.ahead, segment.index, vectors) if self.types.ahead != types.none else None
            with cgutils.for_range(builder, values.steps) as step:
                for address in ahead(step.index).values() if ahead else ():
                    line = builder.inttoptr(address, I8.as_pointer())
                    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))
                word = builder.add(builder.mul(segment.index, values.steps), step.index)
                offset = builder.mul(word, I64(word_bytes))
                self._step(sums, right(step.index), {i: builder.add(start, offset) for i, start in rows_at.items()})
        row_end = builder.mul(builder.mul(values.segments, values.steps), I64(2))
        for (i, j), place in sums.items():
            total, addend = builder.load(place), read(builder, self._at("addend", i, I64(j * LANES)), IR_FLOATS)
            if is_whole:
                unit = broadcast(builder, read(builder, self._at("left", i, row_end), F32))
                total = call_llvm(builder, _FMA, IR_FLOATS, builder.sitofp(total, IR_FLOATS), unit, addend)
            else:
                total = builder.fadd(total, addend)
            write(builder, self._at("out", i, I64(j * LANES)), total)

    def _at(self, operand: str, row: int, column: Any) -> Any:
        return locate(self.builder, getattr(self.types, operand), getattr(self.values, operand), [I64(row), column])[0]

    def _walker(self, walk: Any, segment: Any, vectors: range) -> Any:
        """Return a function from a step to each vector's address."""
        builder, table_type = self.builder, self.types.right[0]
        table, offset, stride = cgutils.unpack_tuple(builder, walk)
        starts = {j: read(builder, locate(builder, table_type, table, [segment, I64(j)])[0], I64) for j in vectors}
        return lambda step: {j: builder.add(starts[j], builder.add(offset, builder.mul(step, stride))) for j in vectors}

    def _step(self, sums: dict[tuple[int, int], Any], vectors: dict[int, Any], factors: dict[int, Any]) -> None:
        """Emit `sums[i, j] += factors[i] . vectors[j]`, where both are addresses. Only this differs by CPU."""
        builder, element = self.builder, self.types.like.element
        if (left := self.types.left.element) != types.float32:
            pairs = {j: _read_pairs(builder, address, element, left) for j, address in vectors.items()}
            add_products = _add_bfloat16_products if left == BFLOAT16 else _add_int16_products
            for i, address in factors.items():
                factor = broadcast(builder, read(builder, address, I32))
                for j, pair in pairs.items():
                    builder.store(add_products(builder, builder.load(sums[i, j]), factor, pair), sums[i, j])
            return
        for part in range(_rows_in_word(element)):
            floats = {j: _read_floats(builder, address, element, part) for j, address in vectors.items()}
            for i, address in factors.items():
                factor = broadcast(builder, read(builder, builder.add(address, I64(4 * part)), F32))
                for j, row in floats.items():
                    builder.store(
                        call_llvm(builder, _FMA, IR_FLOATS, factor, row, builder.load(sums[i, j])), sums[i, j]
                    )


def _opaque(builder: Any, address: Any) -> Any:
    """Keeps LLVM from working out each row's address from the last one's, at every step."""
    return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [address], side_effect=False)


def _rows_in_word(element: Any) -> int:
    return 1 if element == types.float32 else 2


def _add_bfloat16_products(builder: Any, sums: Any, *words: Any) -> Any:
    pairs = (builder.bitcast(each, ir.VectorType(BF16, 2 * LANES)) for each in words)
    return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", IR_FLOATS, sums, *pairs)


def _add_int16_products(builder: Any, sums: Any, *words: Any) -> Any:
    pairs = [builder.bitcast(each, _INT16_PAIRS) for each in words]
    if HAS_AVX512:
        return builder.add(sums, call_llvm(builder, "llvm.x86.avx512.pmaddw.d.512", IR_WORDS, *pairs))
    halves = [
        call_llvm(builder, "llvm.x86.avx2.pmadd.wd", _HALF_WORDS, *(_pick(builder, each, lanes) for each in pairs))
        for lanes in (range(LANES), range(LANES, 2 * LANES))
    ]
    return builder.add(sums, builder.shuffle_vector(*halves, IR_WORDS(list(range(LANES)))))


def _read_pairs(builder: Any, address: Any, element: Any, wanted: Any) -> Any:
    if element == wanted:
        return read(builder, address, IR_WORDS)
    if wanted == types.int16:
        return builder.sext(read(builder, address, _BYTES), _INT16_PAIRS)
    # The high half of its float32 holds any int8 exactly.
    floats = builder.sitofp(read(builder, address, _BYTES), ir.VectorType(F32, 2 * LANES))
    return _pick(builder, builder.bitcast(floats, ir.VectorType(I16, 4 * LANES)), range(1, 4 * LANES, 2))


def _read_floats(builder: Any, address: Any, element: Any, part: int) -> Any:
    """One of the rows that a vector of words holds."""
    if element == types.int8:
        return builder.sitofp(_pick(builder, read(builder, address, _BYTES), range(part, 2 * LANES, 2)), IR_FLOATS)
    bits = read(builder, address, IR_WORDS)
    if element == BFLOAT16:
        bits = builder.and_(bits, IR_WORDS(-0x10000)) if part else builder.shl(bits, IR_WORDS(16))
    return builder.bitcast(bits, IR_FLOATS)


def _pick(builder: Any, vector: Any, lanes: range) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))
