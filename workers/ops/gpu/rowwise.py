# mypy: ignore-errors
"""Kernels over contiguous [rows, WIDTH] tensors, in which a program takes ROWS rows and COLUMNS columns."""

import triton
import triton.language as tl

from workers.fp8 import FP8_MAX

_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def _patch(size, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return rows, columns, (rows < size) & (columns < WIDTH)


@triton.jit(do_not_specialize=["size"])
def gather(out, source, indexes, count, size, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Rows past the count become zero."""
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    is_real = rows < tl.load(count)
    chosen = tl.load(indexes + rows, is_real, 0).to(tl.int64)
    values = tl.load(source + chosen * WIDTH + columns, inside & is_real, 0.0)
    tl.store(out + rows * WIDTH + columns, values, inside)


@triton.jit(do_not_specialize=["size"])
def add_and_norm(out, x, addend, weight, eps, size, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`x` takes in `addend`, if there is one, and `out` is the norm of the sum."""
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    places = rows * WIDTH + columns
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + places, inside, 0.0).to(tl.float32)
        tl.store(x + places, values, inside)
    factors = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    tl.store(out + places, values * factors * tl.load(weight + columns, columns < WIDTH, 0.0), inside)


@triton.jit(do_not_specialize=["size"])
def silu_and_multiply(out, gate_and_up, size, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    gates = gate_and_up + rows * (2 * WIDTH) + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, gate / (1 + tl.exp(-gate)) * up, inside)


@triton.jit(do_not_specialize=["size"])
def quantize(out, scales, x, size, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """To the bytes of e4m3, with a scale for each row.

    The rounding is spelled out, so that it is the same on every GPU and under the interpreter.
    """
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20)[:, None] / _FP8_MAX
    magnitudes = tl.abs(values) / scale
    bits = magnitudes.to(tl.int32, bitcast=True)
    # Round away 20 bits, ties to even, and move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # Floats near 2**14 are 2**-9 apart, as e4m3's subnormals are.
    subnormal = (magnitudes + 16384.0).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(magnitudes < 0.015625, subnormal, tl.where(magnitudes == magnitudes, normal, 0x7F))
    tl.store(out + rows * WIDTH + columns, (codes | tl.where(values < 0, 0x80, 0)).to(tl.uint8), inside)
    tl.store(scales + rows, scale, rows < size)
