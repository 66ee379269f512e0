"""Linear layers, over weights packed once into panels of 64 outputs: [panel, word, 64 outputs, inputs in a word]."""

from typing import NamedTuple

import numpy as np

from workers.ops.cpu.compiler import native
from workers.ops.cpu.tile import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS, VECTOR_BYTES, Walk, tile
from workers.ops.cpu.vectors import LANES, LOG2_E, exp2, load, maximum, splat, store
from workers.ops.cpu.views import View, address, columns_from, local

ROWS_PER_TASK = 32 * TILE_ROWS
GATED_COLUMNS = TILE_COLUMNS // 2
"""A gated panel holds this many gates, and then their partners."""

_STEP_BYTES = TILE_VECTORS * VECTOR_BYTES
_STREAM_AHEAD_BYTES = 4096


class Product(NamedTuple):
    out: View
    x: View
    count: View
    panels: View
    num_panels: int
    num_words: int
    bias: View
    """[rows, outputs], with every row the same memory."""
    accumulates: bool
    """Whether to add to what `out` holds."""
    num_threads: int


@native
def linear(job: Product, task: int) -> None:
    tables, sums = local(np.int64, 2, TILE_VECTORS), local(np.float32, TILE_ROWS, TILE_COLUMNS)
    panel, first, stop = _piece(job, task)
    out, bias = columns_from(job.out, panel * TILE_COLUMNS), columns_from(job.bias, panel * TILE_COLUMNS)
    for row in range(first, stop, TILE_ROWS):
        _multiply(job, sums if job.accumulates else out + row, bias, tables, panel, row, first, stop)
        for index in range(min(TILE_ROWS, stop - row) if job.accumulates else 0):
            for column in range(0, TILE_COLUMNS, LANES):
                store(out[row + index], column, load(out[row + index], column) + load(sums[index], column))


@native
def gated_linear(job: Product, task: int) -> None:
    tables, sums = local(np.int64, 2, TILE_VECTORS), local(np.float32, TILE_ROWS, TILE_COLUMNS)
    panel, first, stop = _piece(job, task)
    out, bias = columns_from(job.out, panel * GATED_COLUMNS), columns_from(job.bias, panel * TILE_COLUMNS)
    for row in range(first, stop, TILE_ROWS):
        _multiply(job, sums, bias, tables, panel, row, first, stop)
        for index in range(min(TILE_ROWS, stop - row)):
            for column in range(0, GATED_COLUMNS, LANES):
                gate, up = load(sums[index], column), load(sums[index], GATED_COLUMNS + column)
                store(out[row + index], column, gate * up / (1.0 + exp2(maximum(splat(-87.0), gate) * -LOG2_E)))


@native
def _piece(job: Product, task: int) -> tuple[int, int, int]:
    """A task's panel and rows. The rows are split evenly, in whole tiles."""
    count, band = job.count[0], task // job.num_panels
    num_bands, num_tiles = (count + ROWS_PER_TASK - 1) // ROWS_PER_TASK, (count + TILE_ROWS - 1) // TILE_ROWS
    first, stop = band * num_tiles // num_bands * TILE_ROWS, (band + 1) * num_tiles // num_bands * TILE_ROWS
    return task - band * job.num_panels, first, min(stop, count)


@native
def _multiply(job: Product, out: View, bias: View, tables: View, panel: int, row: int, first: int, stop: int) -> None:
    """One tile of a task."""
    start, num_tiles = address(job.panels[panel]), (stop - first + TILE_ROWS - 1) // TILE_ROWS
    if num_tiles == 1:
        ahead, stride = start + _STREAM_AHEAD_BYTES, _STEP_BYTES
    else:
        # Each tile fetches its share of the panel that this thread is likely to take next. Matrices lie in the order
        # of their use, so this runs on into the next one.
        stride = (_STEP_BYTES + num_tiles - 1) // num_tiles
        ahead = address(job.panels[panel + job.num_threads]) + (row - first) // TILE_ROWS * job.num_words * stride
    for vector in range(TILE_VECTORS):
        tables[0, vector] = start + vector * VECTOR_BYTES
        tables[1, vector] = ahead + vector * stride // TILE_VECTORS
    right, fetched = Walk(tables, 0, _STEP_BYTES), Walk(tables + 1, 0, stride)
    tile(out, bias, job.x + row, min(TILE_ROWS, stop - row), job.panels, right, fetched, 1, job.num_words)
