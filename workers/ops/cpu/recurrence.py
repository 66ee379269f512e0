"""Linear attention: a short convolution, and then the gated delta rule. See `Recurrence` for the mathematics.

A task walks one row's tokens in order, for some channels or for one head, so chunking cannot change a result.
"""

from typing import NamedTuple

import numpy as np

from engine_core.config import BLOCK_SIZE
from workers.ops.cpu.compiler import native
from workers.ops.cpu.nonlinear import times_sigmoid
from workers.ops.cpu.runs import Runs
from workers.ops.cpu.tile import TILE_COLUMNS, TILE_VECTORS, VECTOR_BYTES, Walk, tile
from workers.ops.cpu.vectors import LANES, dot, fma, load, splat, store, store_below
from workers.ops.cpu.views import View, address, columns_from, local

CHANNELS_PER_TASK = 256


class Places(NamedTuple):
    runs: Runs
    """Of the tokens of one row."""
    positions: View
    ends: View
    block_tables: View


class Convolution(NamedTuple):
    out: View
    x: View
    taps: View
    """[tap, channel], oldest first."""
    history: View
    """[block, tap but the last, channel]"""
    places: Places
    num_taps: int
    num_channels: int


class DeltaRule(NamedTuple):
    out: View
    mixed: View
    projected: View
    states: View
    """[block, head, key dim, value dim]"""
    places: Places
    decay_rates: View
    decay_biases: View
    norm: View
    zeros: View
    eps: float
    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int


@native
def _block_read(places: Places, token: int) -> int:
    """Where the state before a run's first token is, or -1 at the start of a sequence."""
    position = places.positions[token]
    return int(places.block_tables[places.runs.keys[token], (position - 1) // BLOCK_SIZE]) if position else -1


@native
def _block_written(places: Places, token: int) -> int:
    """Where the state after this token is kept, or -1."""
    position, end = places.positions[token], places.ends[token]
    is_kept = position == end or (position < end and position % BLOCK_SIZE == BLOCK_SIZE - 1)
    return int(places.block_tables[places.runs.keys[token], position // BLOCK_SIZE]) if is_kept else -1


@native
def convolve(job: Convolution, task: int) -> None:
    parts, last = (job.num_channels + CHANNELS_PER_TASK - 1) // CHANNELS_PER_TASK, job.num_taps - 1
    first, stop = job.places.runs.bounds[task // parts, 0], job.places.runs.bounds[task // parts, 1]
    start = task % parts * CHANNELS_PER_TASK
    width, block = min(CHANNELS_PER_TASK, job.num_channels - start), _block_read(job.places, first)
    window = local(np.float32, job.num_taps, CHANNELS_PER_TASK)
    for tap in range(last):
        for column in range(0, width, LANES):
            store(window[tap], column, load(job.history[block, tap], start + column) if block >= 0 else splat(0.0))
    for token in range(first, stop):
        block = _block_written(job.places, token)
        for column in range(0, width, LANES):
            store(window[last], column, load(job.x[token], start + column))
            total = load(window[0], column) * load(job.taps[0], start + column)
            for tap in range(last):
                newer = load(window[tap + 1], column)
                total = fma(newer, load(job.taps[tap + 1], start + column), total)
                store(window[tap], column, newer)
                if block >= 0:
                    store_below(job.history[block, tap], start + column, newer, job.num_channels)
            store(job.out[token], start + column, times_sigmoid(total, total, False))


@native
def apply_delta_rule(job: DeltaRule, task: int) -> None:
    head, key_dim, value_dim = task % job.num_heads, job.key_dim, job.value_dim
    first, stop = job.places.runs.bounds[task // job.num_heads, 0], job.places.runs.bounds[task // job.num_heads, 1]
    width = (max(key_dim, value_dim) + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS
    unkept, starts = local(np.float32, key_dim, width), local(np.int64, 1, TILE_VECTORS)
    probes, answers = local(np.float32, 2, width), local(np.float32, 2, width)

    block = _block_read(job.places, first)
    state = job.states[block, head] if block >= 0 else unkept
    for dim in range(0 if block >= 0 else key_dim):
        for column in range(0, width, LANES):
            store(unkept[dim], column, splat(0.0))
    for token in range(first, stop):
        _read_probes(job, probes, token, head)
        for vector in range(TILE_VECTORS):
            starts[0, vector] = address(state) + vector * VECTOR_BYTES
        for column in range(0, value_dim, TILE_COLUMNS):
            walk = Walk(starts, 4 * column, address(state[1]) - address(state))
            tile(columns_from(answers, column), job.zeros, probes, 2, unkept, walk, None, 1, key_dim)
        decay = _answer(job, probes, answers, token, head)
        block = _block_written(job.places, token)
        following = job.states[block, head] if block >= 0 else unkept
        for dim in range(key_dim):
            for column in range(0, value_dim, LANES):
                updated = fma(load(answers[1], column), probes[1, dim], load(state[dim], column) * decay)
                store_below(following[dim], column, updated, value_dim)
        state = following


@native
def _read_probes(job: DeltaRule, probes: View, token: int, head: int) -> None:
    """The query and the key, normalised."""
    size, key_head = job.key_dim, head // (job.num_heads // job.num_key_heads)
    for index in range(2):
        x = job.mixed[token] + (index * job.num_key_heads + key_head) * size
        factor = 1.0 / np.sqrt((dot(x, x, size) + 1e-6) * (1 if index else size))
        for column in range(0, size, LANES):
            store(probes[index], column, load(x, column) * factor)


@native
def _answer(job: DeltaRule, probes: View, answers: View, token: int, head: int) -> float:
    """From what the old state gives for the query and the key, write the output. Return the state's decay.

    `answers[1]` becomes the correction that the state gains along the key.
    """
    size, values_start = job.value_dim, 2 * job.num_key_heads * job.key_dim
    values = job.mixed[token] + (values_start + head * size)
    gates = job.projected[token] + (values_start + (job.num_heads + head) * size)
    controls = job.projected[token] + (values_start + 2 * job.num_heads * size + head)
    strength, step = 1.0 / (1.0 + np.exp(-controls[0])), controls[job.num_heads] + job.decay_biases[head]
    decay = np.exp(-job.decay_rates[head] * (max(step, 0.0) + np.log1p(np.exp(-abs(step)))))
    overlap = dot(probes[0], probes[1], job.key_dim)
    for column in range(0, size, LANES):
        correction = (load(values, column) - load(answers[1], column) * decay) * strength
        store(answers[1], column, correction)
        store(answers[0], column, fma(correction, overlap, load(answers[0], column) * decay))
    factor = 1.0 / np.sqrt(dot(answers[0], answers[0], size) / size + job.eps)
    for column in range(0, size, LANES):
        normed, gate = load(answers[0], column) * factor * load(job.norm, column), load(gates, column)
        store_below(job.out[token] + head * size, column, times_sigmoid(normed * gate, gate, False), size)
    return float(decay)
