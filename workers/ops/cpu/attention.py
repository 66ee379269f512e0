"""Paged attention, the same for prompts, single tokens, drafts and shared prefixes.

A task takes one KV head and a bundle of tokens; its rows are those tokens' query heads. It makes the bundle's visits
with a running softmax. Spans start at fixed positions, so a row's result does not depend on its bundle.
"""

from typing import NamedTuple

import numpy as np

from engine_core.config import BLOCK_SIZE
from workers.ops.cpu.bundles import POSITION, READ, SPAN, SPAN_BLOCKS, START, STOP, TOKEN, VISIT, Bundles
from workers.ops.cpu.compiler import native
from workers.ops.cpu.fixed_point import ROW_LENGTH, UNIT_SIZE, is_fixed_point, store_row
from workers.ops.cpu.rotary import units_of
from workers.ops.cpu.softmax import Softmax, begin, find_peak, finish, weigh
from workers.ops.cpu.tile import (
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_VECTORS,
    VECTOR_BYTES,
    Walk,
    count_tiles,
    even_tile,
    in_order,
    rows_in_word,
    tile,
)
from workers.ops.cpu.vectors import LANES, load, store
from workers.ops.cpu.views import View, address, columns_from, itemsize, local

BUNDLE_ROWS = 8 * TILE_ROWS
_LEAD = 2 * SPAN_BLOCKS
"""How many reads ahead to fetch. A visit's first tile makes all of its reads."""


class Attend(NamedTuple):
    out: View
    queries: View
    """Scaled so that scores are powers of two."""
    cache: View
    bundles: Bundles
    zeros: View
    like: View
    """Any view with the elements that the cache is multiplied by."""
    group: int
    head_dim: int


class _State(NamedTuple):
    """A task's working memory."""

    queries: View
    positions: View
    softmax: Softmax
    keys: View
    beyond_keys: View
    """[4 blocks, block]: the addresses to read, and those to fetch meanwhile."""
    values: View
    beyond_values: View
    """[block, vector]: likewise."""


@native
def attend(job: Attend, task: int) -> None:
    bundles, size = job.bundles, job.head_dim
    head, bundle = divmod(task, bundles.num_bundles[0])
    first, stop = bundles.starts[bundle, TOKEN], bundles.starts[bundle + 1, TOKEN]
    num_rows, width = (stop - first) * job.group, (size + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS
    running = Softmax(
        sums=local(np.float32, num_rows, width),
        peaks=local(np.float32, 1, num_rows + LANES)[0],
        totals=local(np.float32, num_rows, LANES),
        tile=local(np.float32, 2, LANES),
        scores=local(np.float32, TILE_ROWS, SPAN),
        weights=local(job.like, TILE_ROWS, SPAN + 2 * LANES),
        units=local(np.float32, 2, SPAN),
    )
    state = _State(
        queries=local(job.like, num_rows, width + 2 * LANES),
        positions=local(np.int64, 1, num_rows)[0],
        softmax=running,
        keys=local(np.int64, SPAN_BLOCKS // TILE_VECTORS, TILE_VECTORS),
        beyond_keys=local(np.int64, SPAN_BLOCKS // TILE_VECTORS, TILE_VECTORS),
        values=local(np.int64, SPAN_BLOCKS, TILE_VECTORS),
        beyond_values=local(np.int64, SPAN_BLOCKS, TILE_VECTORS),
    )
    begin(running, num_rows, width)
    for row in range(num_rows):
        token, place = first + row // job.group, (head * job.group + row % job.group) * size
        store_row(state.queries[row], job.queries[token] + place, size, ROW_LENGTH)
        state.positions[row] = bundles.positions[token]
    for index in range(bundles.starts[bundle, VISIT], bundles.starts[bundle + 1, VISIT]):
        _visit(job, state, head, index, first)
    for row in range(num_rows):
        finish(running, row, job.out[first + row // job.group] + (head * job.group + row % job.group) * size, size)


@native
def _visit(job: Attend, state: _State, head: int, index: int, first: int) -> None:
    """The bundle begins at the token `first`. Each tile fetches its part of the reads that are soon to come."""
    visit, per_word, size = job.bundles.visits[index], rows_in_word(job.cache), job.head_dim
    num_rows, value_steps = (visit[STOP] - visit[START]) * job.group, BLOCK_SIZE // per_word
    num_tiles, num_strips = count_tiles(num_rows), (size + TILE_COLUMNS - 1) // TILE_COLUMNS
    read_bytes = BLOCK_SIZE * (size + UNIT_SIZE * is_fixed_point(job.cache)) * itemsize(job.cache)
    key_pace = -(-read_bytes // (num_tiles * (size // per_word)))
    value_pace = -(-read_bytes // (num_tiles * num_strips * TILE_VECTORS * value_steps))
    running, value_stride = state.softmax, _find_blocks(job, state, head, index, value_pace)
    for tile_index in range(num_tiles):
        row, height = even_tile(num_rows, tile_index)
        row, furthest = row + (visit[START] - first) * job.group, -1
        for offset in range(height):
            furthest = max(furthest, state.positions[row + offset] - visit[POSITION])
        if furthest < 0:
            continue
        num_blocks = min(SPAN_BLOCKS, furthest // BLOCK_SIZE + 1)
        for part in range((num_blocks + TILE_VECTORS - 1) // TILE_VECTORS):
            keys, scores = Walk(state.keys + part, 0, VECTOR_BYTES), columns_from(running.scores, part * TILE_COLUMNS)
            ahead = Walk(state.beyond_keys + part, tile_index * (size // per_word) * key_pace, key_pace)
            tile(scores, job.zeros, state.queries + row, height, job.cache, keys, ahead, 1, size // per_word)
        for offset in range(height):
            seen = state.positions[row + offset] + 1 - visit[POSITION]
            find_peak(running, offset, seen - job.bundles.window, seen, num_blocks * BLOCK_SIZE)
        weigh(running, row, height, num_blocks * BLOCK_SIZE, size)
        for strip in range(num_strips):
            values = Walk(state.values, strip * TILE_VECTORS * VECTOR_BYTES, 4 * size)
            sums = columns_from(running.sums + row, strip * TILE_COLUMNS)
            fetched = (tile_index * num_strips + strip) * TILE_VECTORS * value_steps * value_pace
            ahead = Walk(state.beyond_values, fetched, value_stride)
            tile(sums, sums, running.weights, height, job.cache, values, ahead, num_blocks, value_steps)


@native
def _find_blocks(job: Attend, state: _State, head: int, index: int, pace: int) -> int:
    """Fill the tables of addresses, where the last block stands in for any more. Return `beyond_values`' stride."""
    start = job.bundles.visits[index, READ]
    count, stride = (job.bundles.visits[index + 1, READ] - start) // 2, 0
    for place in range((count + TILE_VECTORS - 1) // TILE_VECTORS * TILE_VECTORS):
        read = start + min(place, count - 1)
        keys, values = _locate(job, head, read), _locate(job, head, read + count)
        state.keys[0, place], state.beyond_keys[0, place] = address(keys), address(_locate(job, head, read + _LEAD))
        for vector in range(TILE_VECTORS):
            state.values[place, vector] = address(values) + vector * VECTOR_BYTES
        beyond = address(_locate(job, head, read + count + _LEAD))
        stride = in_order(state.beyond_values[place], beyond, pace, BLOCK_SIZE // rows_in_word(job.cache))
        if is_fixed_point(job.cache):
            store(state.softmax.units[0], place * BLOCK_SIZE, load(units_of(keys, job.head_dim), 0))
            store(state.softmax.units[1], place * BLOCK_SIZE, load(units_of(values, job.head_dim), 0))
    return stride


@native
def _locate(job: Attend, head: int, read: int) -> View:
    """Past the last read come the next head's, which are only to be fetched."""
    bundles = job.bundles
    count = bundles.visits[bundles.starts[bundles.num_bundles[0], VISIT], READ]
    code = bundles.reads[read if read < count else min(read - count, count - 1)]
    return job.cache[code >> 1, head + (read >= count), code & 1]
