"""Linear layers, over weights packed once into panels of 64 outputs: [panel, strip, word, output, inputs in a word]."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.ops.cpu.adapters import Adapters, expand
from workers.ops.cpu.compiler import HAS_AVX512, native
from workers.ops.cpu.nonlinear import activate
from workers.ops.cpu.threads import share_start
from workers.ops.cpu.tile import (
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_VECTORS,
    Walk,
    count_tiles,
    even_tile,
    in_order,
    rows_in_word,
    tile,
)
from workers.ops.cpu.vectors import LANES, Vector, fma, load, store
from workers.ops.cpu.views import View, address, itemsize, local

ROWS_PER_TASK = 32 * TILE_ROWS
GATED_COLUMNS = TILE_COLUMNS // 2
"""A gated panel holds this many gates, and then their partners."""

_LEAD_BYTES = 4096 if HAS_AVX512 else 256
"""How far a lone tile fetches ahead of its reads, for each row. On Zen 3, more upsets the hardware's own fetching."""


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
    sequels: View
    """[panel, (address, bytes)]: the weights that the thread which has this panel is likely to need next."""


@native
def multiply(job: Product, task: int) -> None:
    """A task is one panel and one band of rows."""
    starts, sums = local(np.int64, 2, TILE_VECTORS), local(np.float32, TILE_ROWS, TILE_COLUMNS)
    band, place = divmod(task, job.panels.per_matrix)
    first, stop, expert = _band(job, band)
    panel, weights, num_words = expert * job.panels.per_matrix + place, job.panels.weights, job.panels.num_words
    vector_bytes, num_tiles = LANES * rows_in_word(weights) * itemsize(weights), count_tiles(stop - first)
    right = Walk(starts, 0, in_order(starts[0], address(weights[panel]), vector_bytes, num_words))
    # Each tile fetches its part of the panel that comes next.
    following, pace = job.sequels[panel, 0], -(-job.sequels[panel, 1] // (num_tiles * num_words * TILE_VECTORS))
    if num_tiles == 1:
        lead = _LEAD_BYTES * (stop - first) * (4 if itemsize(weights) == 1 else 1)  # Widening int8 takes time.
        following, pace = starts[0, 0] + lead, vector_bytes
    for index in range(num_tiles):
        row, height = even_tile(stop - first, index)
        row, start = first + row, following + index * num_words * TILE_VECTORS * pace
        ahead = Walk(starts + 1, 0, in_order(starts[1], start, pace, num_words))
        tile(sums, job.zeros, job.x + row, height, weights, right, ahead, 1, num_words)
        if job.has_adapters:
            expand(job.adapters, sums, starts + 1, panel, row, height)
        for offset in range(height):
            _finish(job, job.out[row + offset], sums[offset], panel, place)


def panels_in_order(panels: Panels) -> NDArray[np.int64]:
    """`Product.sequels`, where each panel is followed by its neighbour."""
    size, count = panels.weights[0].nbytes, len(panels.weights)
    return np.stack([panels.weights.data_ptr() + size * np.arange(1, count + 1), np.full(count, size)], axis=1)


def link(earlier: Product, later: Product, num_threads: int) -> None:
    """At the end of its share of one product, a thread is to fetch the start of its share of the next."""
    if earlier.has_bands or later.has_bands:
        return
    weights = later.panels.weights
    for share in range(num_threads):
        last = share_start(len(earlier.sequels), share + 1, num_threads) - 1
        first = share_start(len(weights), share, num_threads)
        earlier.sequels[last] = weights.data_ptr() + first * weights[0].nbytes, weights[0].nbytes


@native
def _band(job: Product, band: int) -> tuple[int, int, int]:
    """With no experts, the rows are split evenly, in whole tiles."""
    if job.has_bands:
        return job.bands[band, 0] + 0, job.bands[band, 1] + 0, job.bands[band, 2] + 0
    count = job.num_rows[0]
    num_bands, num_tiles = (count + ROWS_PER_TASK - 1) // ROWS_PER_TASK, count_tiles(count)
    return band * num_tiles // num_bands * TILE_ROWS, min((band + 1) * num_tiles // num_bands * TILE_ROWS, count), 0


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
