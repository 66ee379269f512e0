"""LoRA on the tile: a stage shrinks the inputs, and the layer's own product expands them into its sums."""

from typing import NamedTuple

import numpy as np

from workers.ops.cpu.compiler import native
from workers.ops.cpu.runs import Runs
from workers.ops.cpu.tile import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS, VECTOR_BYTES, Walk, rows_in_word, tile
from workers.ops.cpu.vectors import LANES, load, store
from workers.ops.cpu.views import View, local

SHRINK, EXPAND, RANK = range(3)
"""The columns of a matrix's table of adapters. The first two are addresses, and a rank of 0 means none."""


class Adapters(NamedTuple):
    table: View
    slots: View
    """For each token."""
    shrunk: View
    like: View
    """Any view with the elements of the adapters' matrices."""


class Shrink(NamedTuple):
    adapters: Adapters
    runs: Runs
    x: View
    num_words: int
    zeros: View


@native
def shrink(job: Shrink, task: int) -> None:
    """Ranks are small, so this matrix is packed in strips of one vector: [strip, word, 16 outputs]."""
    adapters, first, stop = job.adapters, job.runs.bounds[task, 0], job.runs.bounds[task, 1]
    entry = adapters.table[adapters.slots[first]]
    starts, sums = local(np.int64, 2, TILE_VECTORS), local(np.float32, TILE_ROWS, TILE_COLUMNS)
    num_strips = (entry[RANK] + LANES - 1) // LANES
    for strip in range(0, num_strips, TILE_VECTORS):
        for vector in range(TILE_VECTORS):
            starts[0, vector] = entry[SHRINK] + min(strip + vector, num_strips - 1) * job.num_words * VECTOR_BYTES
        right, ahead = Walk(starts, 0, VECTOR_BYTES), Walk(starts, 32 * VECTOR_BYTES, VECTOR_BYTES)
        for row in range(first, stop, TILE_ROWS):
            height = min(TILE_ROWS, stop - row)
            tile(sums, job.zeros, job.x + row, height, adapters.like, right, ahead, 1, job.num_words)
            for index in range(height):
                for column in range(0, TILE_COLUMNS, LANES):
                    store(adapters.shrunk[row + index], strip * LANES + column, load(sums[index], column))


@native
def expand(adapters: Adapters, sums: View, starts: View, panel: int, panels_ahead: int, row: int, height: int) -> None:
    """Add to a tile's sums what each row's adapter adds to this panel."""
    first, step_bytes = 0, TILE_VECTORS * VECTOR_BYTES
    for stop in range(1, height + 1):
        if stop < height and adapters.slots[row + stop] == adapters.slots[row + first]:
            continue
        entry = adapters.table[adapters.slots[row + first]]
        if entry[RANK]:
            num_words = entry[RANK] // rows_in_word(adapters.like)
            for vector in range(TILE_VECTORS):
                starts[0, vector] = entry[EXPAND] + panel * num_words * step_bytes + vector * VECTOR_BYTES
            right, ahead = Walk(starts, 0, step_bytes), Walk(starts, panels_ahead * num_words * step_bytes, step_bytes)
            left = adapters.shrunk + (row + first)
            tile(sums + first, sums + first, left, stop - first, adapters.like, right, ahead, 1, num_words)
        first = stop
