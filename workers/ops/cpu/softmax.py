"""Attention's running softmax. Scores are powers of two, and come a tile and a span at a time."""

from typing import NamedTuple

import numpy as np

from workers.ops.cpu.compiler import native
from workers.ops.cpu.fixed_point import ATTENTION_LENGTH, is_fixed_point, store_in_units, unit_of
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
from workers.ops.cpu.views import View, itemsize


class Softmax(NamedTuple):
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


@native
def begin(state: Softmax, num_rows: int, width: int) -> None:
    store(state.tile[0], 0, splat(0.0))
    store(state.peaks, num_rows, splat(0.0))
    for row in range(num_rows):
        for column in range(0, width, LANES):
            store(state.sums[row], column, splat(0.0))
        state.peaks[row] = -1e30
        store(state.totals[row], 0, splat(0.0))


@native
def finish(state: Softmax, row: int, out: View, head_dim: int) -> None:
    factor = np.float32(1.0) / sum_lanes(load(state.totals[row], 0))
    for column in range(0, head_dim, LANES):
        store_below(out, column, load(state.sums[row], column) * factor, head_dim)


@native
def find_peak(state: Softmax, index: int, low: int, high: int, length: int) -> None:
    """Of a tile's row, from `low` to `high`. The others become minus infinity, and so will change nothing."""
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
    state.tile[0, index] = max_lane(peak)


@native
def _scores(state: Softmax, index: int, column: int) -> Vector:
    scores = load(state.scores[index], column)
    return scores * load(state.units[0], column) if is_fixed_point(state.weights) else scores


@native
def weigh(state: Softmax, row: int, height: int, length: int, head_dim: int) -> None:
    """Turn a tile's scores into weights, and fade what its rows have summed so far to suit their new peaks."""
    before = load(state.peaks, row)
    peaks = maximum(load(state.tile[0], 0), before)
    store(state.peaks, row, where(lane_numbers() < height, peaks, before))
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
