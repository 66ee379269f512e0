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
def gather(out, source, indexes, count, scale, size, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Rows past the count become zero."""
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    is_real = rows < tl.load(count)
    chosen = tl.load(indexes + rows, is_real, 0).to(tl.int64)
    values = tl.load(source + chosen * WIDTH + columns, inside & is_real, 0.0)
    tl.store(out + rows * WIDTH + columns, values.to(tl.float32) * scale, inside)


@triton.jit(do_not_specialize=["size"])
def replace_rows(out, source, indexes, count, size, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    chosen = tl.load(indexes + rows, rows < tl.load(count), -1).to(tl.int64)
    inside &= chosen >= 0
    tl.store(out + rows * WIDTH + columns, tl.load(source + chosen * WIDTH + columns, inside, 0.0), inside)


@triton.jit(do_not_specialize=["size"])
def add_and_norm(
    out, x, addend, weight, bias, eps, size, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """`x` takes in `addend`, if there is one, and `out` is the norm of the sum: with a bias, the layer norm."""
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    places = rows * WIDTH + columns
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + places, inside, 0.0).to(tl.float32)
        tl.store(x + places, values, inside)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    factors = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values = values * factors * tl.load(weight + columns, columns < WIDTH, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH, 0.0)
    tl.store(out + places, values, inside)


@triton.jit
def _nonlinear(x, KIND: tl.constexpr):
    if KIND == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        share = _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2 * u).
    else:
        share = _sigmoid(x)
    return x * share


@triton.jit
def _sigmoid(x):
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit(do_not_specialize=["size"])
def activate(
    out,
    x,
    KIND: tl.constexpr,
    IS_GATED: tl.constexpr,
    size,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A gated row of `x` is twice as wide."""
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    places = x + rows * (2 * WIDTH if IS_GATED else WIDTH) + columns
    values = _nonlinear(tl.load(places, inside, 0.0).to(tl.float32), KIND)
    if IS_GATED:
        values *= tl.load(places + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, values, inside)


@triton.jit(do_not_specialize=["size"])
def gate(out, x, gates, size, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    places = rows * WIDTH + columns
    shares = _sigmoid(tl.load(gates + places, inside, 0.0).to(tl.float32))
    tl.store(out + places, tl.load(x + places, inside, 0.0).to(tl.float32) * shares, inside)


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
