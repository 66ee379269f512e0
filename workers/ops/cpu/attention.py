"""Paged attention, the same for prompts, single tokens, drafts and shared prefixes.

A task takes one KV head and a bundle of adjacent tokens; its rows are those tokens' query heads. It walks the context
in spans that start at fixed positions, with a running softmax, so a row's result does not depend on its bundle. Tokens
that have a span's blocks in common go through the same tiles, and the blocks are read once.
"""

from typing import NamedTuple

import numpy as np

from engine_core.config import BLOCK_SIZE
from workers.ops.cpu.compiler import native
from workers.ops.cpu.fixed_point import ATTENTION_LENGTH, ROW_LENGTH, is_fixed_point, store_in_units, store_row, unit_of
from workers.ops.cpu.rotary import units_of
from workers.ops.cpu.tile import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS, VECTOR_BYTES, Walk, rows_in_word, tile
from workers.ops.cpu.vectors import (
    LANES,
    Vector,
    exp2,
    fma,
    lane_numbers,
    load,
    max_lane,
    maximum,
    splat,
    store,
    store_below,
    sum_lanes,
    where,
)
from workers.ops.cpu.views import View, address, columns_from, itemsize, local

BUNDLE_ROWS = 8 * TILE_ROWS
_SPAN = 256
_SPAN_BLOCKS = _SPAN // BLOCK_SIZE


class Bundles(NamedTuple):
    starts: View
    """The first token of each bundle, and then the number of tokens."""
    num_bundles: View
    max_tokens: int
    num_tokens: View
    rows: View
    positions: View
    block_tables: View
    has_whole_prefixes: bool
    """Whether a block stands for all before it. A window's table holds anything before the window."""


class Attend(NamedTuple):
    out: View
    queries: View
    """Scaled so that scores are powers of two."""
    cache: View
    bundles: Bundles
    zeros: View
    like: View
    """Any view with the elements that the cache is multiplied by."""
    num_kv_heads: int
    group: int
    head_dim: int
    window: int


class _State(NamedTuple):
    """A task's working memory."""

    queries: View
    sums: View
    """[row, head_dim]: weighted values so far."""
    peaks: View
    """[row]: the highest score so far. Weights are relative to it."""
    totals: View
    """[row, lanes]: the sum of the weights."""
    tile: View
    """[peak or fading, tile row]"""
    scores: View
    weights: View
    """[tile row, span]"""
    units: View
    """[keys or values, span], in fixed point."""
    keys: View
    values: View
    """[4 blocks, block]: addresses of the span's keys, and of its values."""
    value_vectors: View
    next_key_vectors: View
    """[block, vector]"""


@native
def find_bundles(job: Bundles, _task: int) -> None:
    count = 0
    for token in range(job.num_tokens[0]):
        if not count or token - job.starts[count - 1] == job.max_tokens or not _shares_span(job, token, 0):
            job.starts[count] = token
            count += 1
    job.starts[count] = job.num_tokens[0]
    job.num_bundles[0] = count


@native
def _shares_span(job: Bundles, token: int, span: int) -> bool:
    """Whether a token can read a span from the blocks of the token before it."""
    row, other, last = job.rows[token], job.rows[token - 1], span + _SPAN - 1
    if row == other or not job.has_whole_prefixes or min(job.positions[token], job.positions[token - 1]) < last:
        return bool(row == other)
    return bool(job.block_tables[row, last // BLOCK_SIZE] == job.block_tables[other, last // BLOCK_SIZE])


@native
def attend(job: Attend, task: int) -> None:
    bundles, head, size = job.bundles, task % job.num_kv_heads, job.head_dim
    bundle = bundles.num_bundles[0] - 1 - task // job.num_kv_heads  # A prompt's last tokens are the most work.
    first, stop = int(bundles.starts[bundle]), int(bundles.starts[bundle + 1])
    num_rows, width = (stop - first) * job.group, (size + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS
    state = _State(
        local(job.like, num_rows, width + 2 * LANES),
        local(np.float32, num_rows, width),
        local(np.float32, 1, num_rows + LANES)[0],
        local(np.float32, num_rows, LANES),
        local(np.float32, 2, LANES),
        local(np.float32, TILE_ROWS, _SPAN),
        local(job.like, TILE_ROWS, _SPAN + 2 * LANES),
        local(np.float32, 2, _SPAN),
        local(np.int64, _SPAN_BLOCKS // TILE_VECTORS, TILE_VECTORS),
        local(np.int64, _SPAN_BLOCKS // TILE_VECTORS, TILE_VECTORS),
        local(np.int64, _SPAN_BLOCKS, TILE_VECTORS),
        local(np.int64, _SPAN_BLOCKS, TILE_VECTORS),
    )
    store(state.tile[0], 0, splat(0.0))
    store(state.peaks, num_rows, splat(0.0))
    for row in range(num_rows):
        query = job.queries[first + row // job.group] + (head * job.group + row % job.group) * size
        store_row(state.queries[row], query, size, ROW_LENGTH)
        for column in range(0, width, LANES):
            store(state.sums[row], column, splat(0.0))
        state.peaks[row] = -1e30
        store(state.totals[row], 0, splat(0.0))

    lowest = highest = bundles.positions[_furthest(bundles, first, stop)]
    for token in range(first, stop):
        lowest = min(lowest, bundles.positions[token])
    for span in range(max(0, lowest + 1 - job.window) // _SPAN * _SPAN, highest + 1, _SPAN):
        start = first
        for token in range(first + 1, stop + 1):
            if token == stop or not _shares_span(bundles, token, span):
                _attend_span(job, state, head, span, first, start, token)
                start = token

    for row in range(num_rows):
        out = job.out[first + row // job.group] + (head * job.group + row % job.group) * size
        factor = np.float32(1.0) / sum_lanes(load(state.totals[row], 0))
        for column in range(0, size, LANES):
            store_below(out, column, load(state.sums[row], column) * factor, size)


@native
def _furthest(bundles: Bundles, first: int, stop: int) -> int:
    furthest = first
    for token in range(first + 1, stop):
        furthest = token if bundles.positions[token] > bundles.positions[furthest] else furthest
    return furthest


@native
def _attend_span(job: Attend, state: _State, head: int, span: int, first: int, start: int, stop: int) -> None:
    """Take in one span for the tokens `start` to `stop`, which share it. The bundle begins at the token `first`."""
    bundles, group, per_word = job.bundles, job.group, rows_in_word(job.cache)
    furthest = _furthest(bundles, start, stop)
    if bundles.positions[furthest] < span:
        return
    _find_blocks(job, state, head, span, furthest)
    start_row, stop_row = (start - first) * group, (stop - first) * group
    # While the first tile reads the span's keys, it fetches the values. Each tile then fetches a share of the next
    # span: of its keys and values if there are several tiles, and else of its keys alone.
    num_tiles, steps = (stop_row - start_row + TILE_ROWS - 1) // TILE_ROWS, BLOCK_SIZE // per_word
    num_strips = (job.head_dim + TILE_COLUMNS - 1) // TILE_COLUMNS
    stride = 4 * job.head_dim * min(num_tiles, 2) // (num_tiles * num_strips)
    has_units = False
    for row in range(start_row, stop_row, TILE_ROWS):
        height = min(TILE_ROWS, stop_row - row)
        highest = bundles.positions[_furthest(bundles, first + row // group, first + (row + height - 1) // group + 1)]
        if highest < span:
            continue
        num_blocks = min(_SPAN_BLOCKS, (highest - span) // BLOCK_SIZE + 1)
        for part in range((num_blocks + TILE_VECTORS - 1) // TILE_VECTORS):
            keys, ahead = (
                Walk(state.keys + part, 0, VECTOR_BYTES),
                Walk(state.values + part, 0, VECTOR_BYTES * (row == start_row)),
            )
            scores = columns_from(state.scores, part * TILE_COLUMNS)
            tile(scores, job.zeros, state.queries + row, height, job.cache, keys, ahead, 1, job.head_dim // per_word)
        if is_fixed_point(job.cache) and not has_units:
            _read_units(job, state, head, span, furthest)
            has_units = True
        for index in range(height):
            seen = bundles.positions[first + (row + index) // group] + 1 - span
            state.tile[0, index] = _find_peak(state, index, seen - job.window, seen, num_blocks * BLOCK_SIZE)
        _weigh(state, row, height, num_blocks * BLOCK_SIZE, job.head_dim)
        for column in range(0, job.head_dim, TILE_COLUMNS):
            values = Walk(state.value_vectors, 4 * column, 4 * job.head_dim)
            share = (row - start_row) // TILE_ROWS * num_strips + column // TILE_COLUMNS
            ahead = Walk(state.next_key_vectors, share * steps * stride, stride)
            sums = columns_from(state.sums + row, column)
            tile(sums, sums, state.weights, height, job.cache, values, ahead, num_blocks, steps)


@native
def _find_blocks(job: Attend, state: _State, head: int, span: int, token: int) -> None:
    """Fill the address tables from a token's blocks. Its last block stands in for those beyond."""
    table, last = job.bundles.block_tables[job.bundles.rows[token]], job.bundles.positions[token] // BLOCK_SIZE
    for index in range(_SPAN_BLOCKS):
        block = job.cache[table[min(span // BLOCK_SIZE + index, last)], head]
        following = job.cache[table[min(span // BLOCK_SIZE + index + _SPAN_BLOCKS, last)], head]
        state.keys[0, index], state.values[0, index] = address(block[0]), address(block[1])
        for vector in range(TILE_VECTORS):
            state.value_vectors[index, vector] = address(block[1]) + vector * VECTOR_BYTES
            state.next_key_vectors[index, vector] = address(following[0]) + vector * VECTOR_BYTES


@native
def _read_units(job: Attend, state: _State, head: int, span: int, token: int) -> None:
    table, last = job.bundles.block_tables[job.bundles.rows[token]], job.bundles.positions[token] // BLOCK_SIZE
    for index in range(min(_SPAN_BLOCKS, last + 1 - span // BLOCK_SIZE)):
        block = job.cache[table[span // BLOCK_SIZE + index], head]
        for part in range(2):
            store(state.units[part], index * BLOCK_SIZE, load(units_of(block[part], job.head_dim), 0))


@native
def _find_peak(state: _State, index: int, low: int, high: int, length: int) -> float:
    """The highest score from `low` to `high`. The others become minus infinity, and so will change nothing."""
    peak, whole = splat(-np.inf), 0 if low > 0 else min(max(0, high), length) // LANES * LANES
    for column in range(0, whole, LANES):
        scores = _scores(state, index, column)
        store(state.scores[index], column, scores)
        peak = maximum(scores, peak)
    for column in range(whole, length, LANES):
        columns = lane_numbers() + column
        scores = where((columns >= low) & (columns < high), _scores(state, index, column), -np.inf)
        store(state.scores[index], column, scores)
        peak = maximum(scores, peak)
    return max_lane(peak)  # type: ignore[no-any-return]


@native
def _scores(state: _State, index: int, column: int) -> Vector:
    scores = load(state.scores[index], column)
    return scores * load(state.units[0], column) if is_fixed_point(state.weights) else scores


@native
def _weigh(state: _State, row: int, height: int, length: int, head_dim: int) -> None:
    """Turn a tile's scores into weights, and fade what its rows have summed so far to suit their new peaks."""
    before = load(state.peaks, row)
    peaks = maximum(load(state.tile[0], 0), before)
    store_below(state.peaks, row, peaks, row + height)
    store(state.tile[0], 0, peaks)
    store(state.tile[1], 0, exp2(before - peaks))
    for index in range(height):
        peak, fading, sums = state.tile[0, index], state.tile[1, index], state.sums[row + index]
        total, squares = load(state.totals[row + index], 0) * fading, splat(0.0)
        for column in range(0, length, LANES):
            weight = exp2(load(state.scores[index], column) - peak, itemsize(state.weights) == 2)
            total += weight
            if is_fixed_point(state.weights):
                weight = weight * load(state.units[1], column)
                squares = fma(weight, weight, squares)
                store(state.scores[index], column, weight)
            else:
                store(state.weights[index], column, weight)
        if is_fixed_point(state.weights):
            unit = unit_of(sum_lanes(squares), ATTENTION_LENGTH)
            store_in_units(state.weights[index], state.scores[index], length, unit)
        store(state.totals[row + index], 0, total)
        for column in range(0, head_dim, LANES):
            store(sums, column, load(sums, column) * fading)
