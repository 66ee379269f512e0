"""Linear layers, over weights packed once into panels of 64 outputs: [panel, word, 64 outputs, inputs in a word]."""

from typing import NamedTuple

import numpy as np

from workers.ops.cpu.compiler import native
from workers.ops.cpu.tile import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS, Walk, rows_in_word, tile
from workers.ops.cpu.vectors import LANES, LOG2_E, Vector, exp2, fma, load, maximum, splat, store
from workers.ops.cpu.views import View, address, itemsize, local

ROWS_PER_TASK = 32 * TILE_ROWS
GATED_COLUMNS = TILE_COLUMNS // 2
"""A gated panel holds this many gates, and then their partners."""

_STREAM_AHEAD_BYTES = 4096


class Panels(NamedTuple):
    weights: View
    scales: View
    """For each output. All are 1 unless the weights are int8."""
    bias: View
    count: int
    num_words: int


class Product(NamedTuple):
    out: View
    x: View
    count: View
    panels: Panels
    zeros: View
    accumulates: bool
    """Whether to add to what `out` holds."""
    num_threads: int


@native
def linear(job: Product, task: int) -> None:
    tables, sums = local(np.int64, 2, TILE_VECTORS), local(np.float32, TILE_ROWS, TILE_COLUMNS)
    panel, first, stop = _piece(job, task)
    for row in range(first, stop, TILE_ROWS):
        _multiply(job, sums, tables, panel, row, first, stop)
        for index in range(min(TILE_ROWS, stop - row)):
            out = job.out[row + index] + panel * TILE_COLUMNS
            for column in range(0, TILE_COLUMNS, LANES):
                result = _result(job.panels, panel, sums[index], column)
                store(out, column, load(out, column) + result if job.accumulates else result)


@native
def gated_linear(job: Product, task: int) -> None:
    tables, sums = local(np.int64, 2, TILE_VECTORS), local(np.float32, TILE_ROWS, TILE_COLUMNS)
    panel, first, stop = _piece(job, task)
    for row in range(first, stop, TILE_ROWS):
        _multiply(job, sums, tables, panel, row, first, stop)
        for index in range(min(TILE_ROWS, stop - row)):
            out = job.out[row + index] + panel * GATED_COLUMNS
            for column in range(0, GATED_COLUMNS, LANES):
                gate = _result(job.panels, panel, sums[index], column)
                up = _result(job.panels, panel, sums[index], GATED_COLUMNS + column)
                store(out, column, gate * up / (1.0 + exp2(maximum(splat(-87.0), gate) * -LOG2_E, itemsize(out) == 2)))


@native
def _result(panels: Panels, panel: int, sums: View, column: int) -> Vector:
    output = panel * TILE_COLUMNS + column
    return fma(load(sums, column), load(panels.scales, output), load(panels.bias, output))


@native
def _piece(job: Product, task: int) -> tuple[int, int, int]:
    """A task's panel and rows. The rows are split evenly, in whole tiles."""
    count, band = job.count[0], task // job.panels.count
    num_bands, num_tiles = (count + ROWS_PER_TASK - 1) // ROWS_PER_TASK, (count + TILE_ROWS - 1) // TILE_ROWS
    first, stop = band * num_tiles // num_bands * TILE_ROWS, (band + 1) * num_tiles // num_bands * TILE_ROWS
    return task - band * job.panels.count, first, min(stop, count)


@native
def _multiply(job: Product, sums: View, tables: View, panel: int, row: int, first: int, stop: int) -> None:
    """One tile of a task."""
    weights, num_words = job.panels.weights, job.panels.num_words
    start, num_tiles = address(weights[panel]), (stop - first + TILE_ROWS - 1) // TILE_ROWS
    step_bytes = TILE_COLUMNS * rows_in_word(weights) * itemsize(weights)
    if num_tiles == 1 and itemsize(weights) > 1:  # Bound by memory alone. Widening int8 leaves time to look further.
        ahead, stride = start + _STREAM_AHEAD_BYTES, step_bytes
    else:
        # Each tile fetches its share of the panel that this thread is likely to take next. Matrices lie in the order
        # of their use, so this runs on into the next one.
        stride = (step_bytes + num_tiles - 1) // num_tiles
        ahead = address(weights[panel + job.num_threads]) + (row - first) // TILE_ROWS * num_words * stride
    for vector in range(TILE_VECTORS):
        tables[0, vector] = start + vector * step_bytes // TILE_VECTORS
        tables[1, vector] = ahead + vector * stride // TILE_VECTORS
    right, fetched = Walk(tables, 0, step_bytes), Walk(tables + 1, 0, stride)
    tile(sums, job.zeros, job.x + row, min(TILE_ROWS, stop - row), weights, right, fetched, 1, num_words)
