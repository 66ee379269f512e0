# mypy: ignore-errors
"""Gated delta attention. See `Recurrence`.

A run is one row's tokens in this step. A program walks a run token by token, with its own part of the state in
registers, so a block can be both the one that it starts from and one that it writes.
"""

import triton
import triton.language as tl

from engine_core.config import BLOCK_SIZE
from workers.ops.gpu.rowwise import _nonlinear, _patch

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)


@triton.jit
def _run(starts, ends, rows, positions, block_tables, table_width):
    """Also the block that the run starts from, which means nothing at position 0."""
    first = tl.load(starts + tl.program_id(0))
    length, start = tl.load(starts + tl.program_id(0) + 1) - first, tl.load(positions + first)
    table = block_tables + tl.load(rows + first).to(tl.int64) * table_width
    block = tl.load(table + tl.maximum(start - 1, 0) // _BLOCK_SIZE).to(tl.int64)
    return first.to(tl.int64), length, start, tl.load(ends + first), table, block


@triton.jit
def _block_to_write(table, position, end):
    """Negative for none."""
    is_kept = (position == end) | ((position < end) & (position % _BLOCK_SIZE == _BLOCK_SIZE - 1))
    return tl.load(table + position // _BLOCK_SIZE, is_kept, -1).to(tl.int64)


@triton.jit
def convolve(
    out,  # [token, CHANNELS]
    projected,  # [token, WIDTH]
    history,
    taps,
    starts,
    num_runs,
    ends,
    rows,
    positions,
    block_tables,
    table_width,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid is [run, tile of channels]. The latest inputs are in a ring, where each new one replaces the oldest."""
    if tl.program_id(0) < tl.load(num_runs):
        first, length, start, end, table, block = _run(starts, ends, rows, positions, block_tables, table_width)
        places, channels = tl.arange(0, RING)[:, None], (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        inside = (places < TAPS) & (channels < CHANNELS)
        before = history + (block * (TAPS - 1) + places - 1) * CHANNELS + channels
        ring = tl.load(before, inside & (tl.minimum(places, start) > 0), 0.0)
        tl.debug_barrier()  # No thread writes the block before all have read it.
        for index in range(length):
            token, tap = first + index, (places + TAPS - 1 - index % TAPS) % TAPS
            newest = tl.load(projected + token * WIDTH + channels, channels < CHANNELS, 0.0).to(tl.float32)
            ring = tl.where(inside & (tap == TAPS - 1), newest, ring)
            total = tl.sum(ring * tl.load(taps + tap * CHANNELS + channels, inside, 0.0), 0)[None, :]
            tl.store(out + token * CHANNELS + channels, _nonlinear(total, "silu"), channels < CHANNELS)
            kept = _block_to_write(table, start + index, end)
            if kept >= 0:
                tl.store(history + (kept * (TAPS - 1) + tap - 1) * CHANNELS + channels, ring, inside & (tap > 0))


@triton.jit
def _unit(places, inside):
    vector = tl.load(places, inside, 0.0)
    return (vector * tl.rsqrt(tl.sum(vector * vector, 0) + 1e-6))[:, None]


@triton.jit
def apply_delta_rule(
    out,  # [token, head, VALUE_DIM]
    convolved,
    projected,
    states,
    decay_rates,
    decay_biases,
    scale,
    starts,
    num_runs,
    ends,
    rows,
    positions,
    block_tables,
    table_width,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid is [run, head, tile of the state's columns]. No column depends on another."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * VALUE_DIM + 2 * HEADS
    if tl.program_id(0) < tl.load(num_runs):
        first, length, start, end, table, block = _run(starts, ends, rows, positions, block_tables, table_width)
        head, dims, columns = tl.program_id(1), tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        in_key, in_value = dims < KEY_DIM, columns < VALUE_DIM
        own = states + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
        inside = in_key[:, None] & in_value[None, :]
        is_read = inside & (tl.full([ROWS, COLUMNS], start, tl.int32) > 0)
        state = tl.load(own + block * (HEADS * KEY_DIM * VALUE_DIM), is_read, 0.0)
        tl.debug_barrier()  # No thread writes the block before all have read it.
        rate, bias = tl.load(decay_rates + head), tl.load(decay_biases + head)
        key_dims, value_dims = head // (HEADS // KEY_HEADS) * KEY_DIM + dims, head * VALUE_DIM + columns
        for index in range(length):
            token = first + index
            channels, scalars = convolved + token * CHANNELS, projected + (token + 1) * WIDTH - 2 * HEADS + head
            query, key = _unit(channels + key_dims, in_key), _unit(channels + KEYS + key_dims, in_key)
            value = tl.load(channels + 2 * KEYS + value_dims, in_value, 0.0)
            strength, step = tl.load(scalars).to(tl.float32), tl.load(scalars + HEADS).to(tl.float32) + bias
            state *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
            state += key * ((value - tl.sum(key * state, 0)) / (1 + tl.exp(-strength)))[None, :]
            tl.store(out + token * (HEADS * VALUE_DIM) + value_dims, tl.sum(query * state, 0) * scale, in_value)
            kept = _block_to_write(table, start + index, end)
            if kept >= 0:
                tl.store(own + kept * (HEADS * KEY_DIM * VALUE_DIM), state, inside)


@triton.jit(do_not_specialize=["size"])
def norm_and_gate(
    out,
    x,
    gates,
    weight,
    eps,
    count,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    size,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A row is one head of one token."""
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    is_read = inside & (rows < tl.load(count) * HEADS)
    values = tl.load(x + rows * WIDTH + columns, is_read, 0.0)
    gate = tl.load(gates + rows // HEADS * GATE_STRIDE + rows % HEADS * WIDTH + columns, is_read, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + columns, columns < WIDTH, 0.0)
    tl.store(out + rows * WIDTH + columns, values * _nonlinear(gate, "silu"), inside)
