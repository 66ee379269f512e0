"""LoRA on the tile: a stage shrinks the inputs, and the layer's own product expands them into its sums."""

from typing import NamedTuple

import numpy as np

from workers.ops.cpu.compiler import native
from workers.ops.cpu.runs import Runs
from workers.ops.cpu.tile import TILE_COLUMNS, TILE_ROWS, VECTOR_BYTES, Walk, half_tile
from workers.ops.cpu.vectors import LANES, load, store
from workers.ops.cpu.views import View, columns_from, local

HALF_PANEL = TILE_COLUMNS // 2
SHRINK, STRIPS, EXPAND, WORDS = range(4)
"""The columns of a matrix's table of adapters: each factor's address and size. All are 0 for none."""


class Adapters(NamedTuple):
    table: View
    first_ranks: View
    """[slot, half panel]. Of layers packed together, each uses its own ranks alone, and only those are stored."""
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
    starts, sums = local(np.int64, 1, 2), local(np.float32, TILE_ROWS, HALF_PANEL)
    for strip in range(0, entry[STRIPS], 2):
        for vector in range(2):
            starts[0, vector] = entry[SHRINK] + min(strip + vector, entry[STRIPS] - 1) * job.num_words * VECTOR_BYTES
        right, ahead = Walk(starts, 0, VECTOR_BYTES), Walk(starts, 32 * VECTOR_BYTES, VECTOR_BYTES)
        for row in range(first, stop, TILE_ROWS):
            height = min(TILE_ROWS, stop - row)
            half_tile(sums, job.zeros, job.x + row, height, adapters.like, right, ahead, 1, job.num_words)
            for index in range(height):
                for column in range(0, HALF_PANEL, LANES):
                    store(adapters.shrunk[row + index], strip * LANES + column, load(sums[index], column))


@native
def expand(adapters: Adapters, sums: View, starts: View, panel: int, row: int, height: int) -> None:
    """Add to a tile's sums what each row's adapter adds to this panel. The matrix is [half panel, word, 32 outputs]."""
    first, step_bytes = 0, 2 * VECTOR_BYTES
    for stop in range(1, height + 1):
        slot = adapters.slots[row + first]
        if stop < height and adapters.slots[row + stop] == slot:
            continue
        num_words = adapters.table[slot, WORDS]
        for half in range(2 * panel, 2 * panel + 2 if num_words else 0):
            starts[0, 0] = adapters.table[slot, EXPAND] + half * num_words * step_bytes
            starts[0, 1] = starts[0, 0] + VECTOR_BYTES
            right, ahead = Walk(starts, 0, step_bytes), Walk(starts, 2 * num_words * step_bytes, step_bytes)
            left = columns_from(adapters.shrunk + (row + first), adapters.first_ranks[slot, half])
            out = columns_from(sums + first, half % 2 * HALF_PANEL)
            half_tile(out, out, left, stop - first, adapters.like, right, ahead, 1, num_words)
        first = stop
