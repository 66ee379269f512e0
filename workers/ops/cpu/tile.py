"""The one matrix product under every matmul and both halves of attention: up to 6 rows by 64 columns, in registers.

The right-hand matrix is packed in 32-bit words. A word holds one float32, or the bfloat16 values of two successive
rows, and a vector of words covers 16 columns. A result is summed down its column in order, whatever the tile's height.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workers.ops.cpu.compiler import HAS_AVX512
from workers.ops.cpu.vectors import BF16, IR_FLOATS, IR_WORDS, LANES, broadcast, call_llvm
from workers.ops.cpu.views import BFLOAT16, F32, I8, I32, I64, View, locate, read, write

TILE_ROWS = 6
TILE_VECTORS = 4
TILE_COLUMNS = TILE_VECTORS * LANES
VECTOR_BYTES = 4 * LANES

_SUMS_IN_REGISTERS = 24 if HAS_AVX512 else 6
_PAIRS = ir.VectorType(BF16, 2 * LANES)


class Walk(NamedTuple):
    """A path through memory. Step k of segment s reads vector j at `starts[s, j] + offset + k * stride`, in bytes."""

    starts: View
    offset: int
    stride: int


@intrinsic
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
    """`out[:rows, :64] = addend[:rows, :64] + left[:rows] @ right`, while the memory along `ahead` is prefetched.

    `right` holds the elements of the view `like`, and is walked in `segments` of `steps` words each.
    """
    signature = types.void(out, addend, left, types.int64, like, right, ahead, types.int64, types.int64)

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        emitter = _Emitter(builder, signature.args, *args)
        done = builder.append_basic_block()
        switch = builder.switch(emitter.rows, done)
        for height in range(1, TILE_ROWS + 1):
            switch.add_case(I64(height), case := builder.append_basic_block())
            builder.position_at_end(case)
            width = next(width for width in (4, 2, 1) if height * width <= _SUMS_IN_REGISTERS)
            for first in range(0, TILE_VECTORS, width):
                emitter.strip(range(height), range(first, first + width))
            builder.branch(done)
        builder.position_at_end(done)

    return signature, emit


@dataclass
class _Emitter:
    builder: Any
    kinds: Any
    out: Any
    addend: Any
    left: Any
    rows: Any
    like: Any
    right: Any
    ahead: Any
    segments: Any
    steps: Any

    def strip(self, rows: range, vectors: range) -> None:
        """Emit the part of the tile whose sums fit in the registers together."""
        builder = self.builder
        out_type, addend_type, left_type, _, like_type, *_ = self.kinds
        sums = {(i, j): cgutils.alloca_once_value(builder, IR_FLOATS(None)) for i in rows for j in vectors}
        with cgutils.for_range(builder, self.segments) as segment:
            right_at, ahead_at = (self._walker(walk, segment.index, vectors) for walk in (self.right, self.ahead))
            with cgutils.for_range(builder, self.steps) as step:
                words = {j: read(builder, right_at(j, step.index), IR_WORDS) for j in vectors}
                for j in vectors:
                    line = builder.inttoptr(ahead_at(j, step.index), I8.as_pointer())
                    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))
                word = builder.add(builder.mul(segment.index, self.steps), step.index)
                column = builder.mul(word, I64(4 // like_type.itemsize))
                self._step(sums, words, {i: locate(builder, left_type, self.left, [I64(i), column])[0] for i in rows})
        for (i, j), total in sums.items():
            place = [I64(i), I64(j * LANES)]
            addend = read(builder, locate(builder, addend_type, self.addend, place)[0], IR_FLOATS)
            write(builder, locate(builder, out_type, self.out, place)[0], builder.fadd(builder.load(total), addend))

    def _walker(self, walk: Any, segment: Any, vectors: range) -> Any:
        builder = self.builder
        table, offset, stride = cgutils.unpack_tuple(builder, walk)
        starts = {
            j: read(builder, locate(builder, self.kinds[5][0], table, [segment, I64(j)])[0], I64) for j in vectors
        }
        return lambda j, step: builder.add(starts[j], builder.add(offset, builder.mul(step, stride)))

    def _step(self, sums: dict[tuple[int, int], Any], words: dict[int, Any], factors: dict[int, Any]) -> None:
        """Emit `sums[i, j] += factors[i] . words[j]`, where `factors` are addresses. Only this differs by CPU."""
        builder = self.builder
        if self.kinds[2].element == BFLOAT16:
            for i, address in factors.items():
                pair = builder.bitcast(broadcast(builder, read(builder, address, I32)), _PAIRS)
                for j, word in words.items():
                    operands = builder.load(sums[i, j]), pair, builder.bitcast(word, _PAIRS)
                    builder.store(
                        call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", IR_FLOATS, *operands), sums[i, j]
                    )
            return
        halves = [words]
        if self.kinds[4].element == BFLOAT16:
            halves = [
                {j: builder.shl(word, IR_WORDS(16)) for j, word in words.items()},
                {j: builder.and_(word, IR_WORDS(-0x10000)) for j, word in words.items()},
            ]
        for index, half in enumerate(halves):
            for i, address in factors.items():
                factor = broadcast(builder, read(builder, builder.add(address, I64(4 * index)), F32))
                for j, bits in half.items():
                    operands = factor, builder.bitcast(bits, IR_FLOATS), builder.load(sums[i, j])
                    builder.store(call_llvm(builder, "llvm.fmuladd.v16f32", IR_FLOATS, *operands), sums[i, j])
