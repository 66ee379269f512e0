"""Kernels that work on each token's row by itself. Rows are padded with zeros to whole vectors."""

from typing import Any, NamedTuple

import numpy as np

from workers.ops.cpu.compiler import native
from workers.ops.cpu.fixed_point import ROW_LENGTH, store_row
from workers.ops.cpu.nonlinear import times_sigmoid
from workers.ops.cpu.tile import STRIP_COLUMNS, rows_in_word
from workers.ops.cpu.vectors import LANES, fma, lane_numbers, load, splat, store, store_below, sum_lanes, where
from workers.ops.cpu.views import View

TOKENS_PER_TASK = 16


@native
def task_tokens(num_tokens: View, task: int) -> range:
    return range(task * TOKENS_PER_TASK, min((task + 1) * TOKENS_PER_TASK, num_tokens[0]))


class Embedding(NamedTuple):
    out: View
    panels: Any
    """A matrix's, so a model whose head is its embedding holds it once."""
    token_ids: View
    num_tokens: View
    width: int
    scale: float


@native
def embed(job: Embedding, task: int) -> None:
    per_word = rows_in_word(job.panels.weights)
    for token in task_tokens(job.num_tokens, task):
        token_id = job.token_ids[token]
        strip, scale = (
            job.panels.weights[0, token_id // STRIP_COLUMNS],
            np.float32(job.panels.scales[token_id] * job.scale),
        )
        store(job.out[token], (job.width - 1) // LANES * LANES, splat(0.0))
        for column in range(job.width):
            job.out[token, column] = strip[column // per_word, token_id % STRIP_COLUMNS, column % per_word] * scale


class Gather(NamedTuple):
    out: View
    source: View
    indexes: View
    """A negative one leaves its row as it is."""
    num_tokens: View
    width: int
    accumulates: bool


@native
def gather(job: Gather, task: int) -> None:
    for token in task_tokens(job.num_tokens, task):
        out, index = job.out[token], job.indexes[token]
        for column in range(0, job.width if index >= 0 else 0, LANES):
            values = load(job.source[index], column)
            store(out, column, load(out, column) + values if job.accumulates else values)


class Conversion(NamedTuple):
    out: View
    x: View
    num_tokens: View
    width: int


@native
def convert(job: Conversion, task: int) -> None:
    for token in task_tokens(job.num_tokens, task):
        store_row(job.out[token], job.x[token], job.width, ROW_LENGTH)


class Norm(NamedTuple):
    out: View
    x: View
    weight: View
    bias: View
    num_tokens: View
    width: int
    eps: float
    centers: bool
    accumulates: bool


@native
def normalize(job: Norm, task: int) -> None:
    for token in task_tokens(job.num_tokens, task):
        out, x, total, squares = job.out[token], job.x[token], splat(0.0), splat(0.0)
        for column in range(0, job.width if job.centers else 0, LANES):
            total += load(x, column)
        mean = sum_lanes(total) / np.float32(job.width)
        for column in range(0, job.width, LANES):
            centered = where(lane_numbers() < job.width - column, load(x, column) - mean, 0.0)
            squares = fma(centered, centered, squares)
        factor = 1.0 / np.sqrt(sum_lanes(squares) / job.width + job.eps)
        for column in range(0, job.width, LANES):
            values = fma((load(x, column) - mean) * factor, load(job.weight, column), load(job.bias, column))
            store(out, column, load(out, column) + values if job.accumulates else values)


class Gate(NamedTuple):
    x: View
    gates: View
    num_tokens: View
    width: int


@native
def gate(job: Gate, task: int) -> None:
    for token in task_tokens(job.num_tokens, task):
        for column in range(0, job.width, LANES):
            gated = times_sigmoid(load(job.x[token], column), load(job.gates[token], column), False)
            store_below(job.x[token], column, gated, job.width)
