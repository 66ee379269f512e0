"""Linear layers, over weights packed once into panels of 64 outputs: [panel, word, 64 outputs, inputs in a word]."""

from typing import NamedTuple

import numpy as np

from workers.ops.cpu.adapters import Adapters, expand
from workers.ops.cpu.compiler import native
from workers.ops.cpu.nonlinear import activate
from workers.ops.cpu.tile import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS, Walk, rows_in_word, tile
from workers.ops.cpu.vectors import LANES, Vector, fma, load, store
from workers.ops.cpu.views import View, address, itemsize, local

ROWS_PER_TASK = 32 * TILE_ROWS
GATED_COLUMNS = TILE_COLUMNS // 2
"""A gated panel holds this many gates, and then their partners."""

_STREAM_AHEAD_BYTES = 4096


class Panels(NamedTuple):
    """One matrix, or one for each expert."""

    weights: View
    scales: View
    """For each output. All are 1 unless the weights are integers."""
    bias: View
    per_matrix: int
    num_words: int


class Product(NamedTuple):
    out: View
    x: View
    num_rows: View
    panels: Panels
    bands: View
    """[band, (first row, the row after its last, expert)]"""
    has_bands: bool
    adapters: Adapters
    has_adapters: bool
    nonlinearity: View
    is_gated: bool
    accumulates: bool
    """Whether to add to what `out` holds."""
    zeros: View
    num_threads: int


@native
def multiply(job: Product, task: int) -> None:
    """A task is one panel and one band of rows."""
    starts, sums = local(np.int64, 2, TILE_VECTORS), local(np.float32, TILE_ROWS, TILE_COLUMNS)
    band, place = divmod(task, job.panels.per_matrix)
    first, stop, expert = _band(job, band)
    panel = expert * job.panels.per_matrix + place
    for row in range(first, stop, TILE_ROWS):
        height = min(TILE_ROWS, stop - row)
        right, ahead = _walks(job, starts, panel, (row - first) // TILE_ROWS, (stop - first - 1) // TILE_ROWS + 1)
        tile(sums, job.zeros, job.x + row, height, job.panels.weights, right, ahead, 1, job.panels.num_words)
        if job.has_adapters:
            expand(job.adapters, sums, starts, panel, job.num_threads, row, height)
        for index in range(height):
            _finish(job, job.out[row + index], sums[index], panel, place)


@native
def _band(job: Product, band: int) -> tuple[int, int, int]:
    """With no experts, the rows are split evenly, in whole tiles."""
    if job.has_bands:
        return job.bands[band, 0] + 0, job.bands[band, 1] + 0, job.bands[band, 2] + 0
    count = job.num_rows[0]
    num_bands, num_tiles = (count + ROWS_PER_TASK - 1) // ROWS_PER_TASK, (count + TILE_ROWS - 1) // TILE_ROWS
    return band * num_tiles // num_bands * TILE_ROWS, min((band + 1) * num_tiles // num_bands * TILE_ROWS, count), 0


@native
def _walks(job: Product, starts: View, panel: int, tile_index: int, num_tiles: int) -> tuple[Walk, Walk]:
    """Along a panel, and along what to fetch meanwhile."""
    weights = job.panels.weights
    start, step_bytes = address(weights[panel]), TILE_COLUMNS * rows_in_word(weights) * itemsize(weights)
    if num_tiles == 1 and itemsize(weights) > 1:  # Bound by memory alone. Widening int8 leaves time to look further.
        ahead, stride = start + _STREAM_AHEAD_BYTES, step_bytes
    else:
        # Each tile fetches its share of the panel that this thread is likely to take next. Matrices lie in the order
        # of their use, so this runs on into the next one.
        stride = (step_bytes + num_tiles - 1) // num_tiles
        ahead = address(weights[panel + job.num_threads]) + tile_index * job.panels.num_words * stride
    for vector in range(TILE_VECTORS):
        starts[0, vector] = start + vector * step_bytes // TILE_VECTORS
        starts[1, vector] = ahead + vector * stride // TILE_VECTORS
    return Walk(starts, 0, step_bytes), Walk(starts + 1, 0, stride)


@native
def _finish(job: Product, out: View, sums: View, panel: int, place: int) -> None:
    """Write one row of a tile."""
    is_rough = itemsize(out) == 2
    if job.is_gated:
        for column in range(0, GATED_COLUMNS, LANES):
            gate = activate(_output(job.panels, sums, panel, column), job.nonlinearity, is_rough)
            store(out, place * GATED_COLUMNS + column, gate * _output(job.panels, sums, panel, GATED_COLUMNS + column))
        return
    for column in range(0, TILE_COLUMNS, LANES):
        values = _output(job.panels, sums, panel, column)
        if job.nonlinearity[0]:
            values = activate(values, job.nonlinearity, is_rough)
        if job.accumulates:
            values += load(out, place * TILE_COLUMNS + column)
        store(out, place * TILE_COLUMNS + column, values)


@native
def _output(panels: Panels, sums: View, panel: int, column: int) -> Vector:
    output = panel * TILE_COLUMNS + column
    return fma(load(sums, column), load(panels.scales, output), load(panels.bias, output))
