"""Kernels that work on each token's row by itself. Rows are padded with zeros to whole vectors."""

from typing import NamedTuple

import numpy as np

from workers.ops.cpu.compiler import native
from workers.ops.cpu.tile import TILE_COLUMNS, rows_in_word
from workers.ops.cpu.vectors import LANES, fma, load, splat, store, sum_lanes
from workers.ops.cpu.views import View

TOKENS_PER_TASK = 16


@native
def task_tokens(count: View, task: int) -> range:
    return range(task * TOKENS_PER_TASK, min((task + 1) * TOKENS_PER_TASK, count[0]))


class Gather(NamedTuple):
    out: View
    source: View
    indexes: View
    count: View
    width: int


@native
def embed(job: Gather, task: int) -> None:
    """The source is a matrix's `Panels`, so a model whose head is its embedding holds it once."""
    per_word = rows_in_word(job.source.weights)
    for token in task_tokens(job.count, task):
        token_id = job.indexes[token]
        panel, scale = job.source.weights[token_id // TILE_COLUMNS], job.source.scales[token_id]
        for column in range(job.width):
            job.out[token, column] = panel[column // per_word, token_id % TILE_COLUMNS, column % per_word] * scale
        for column in range(job.width, (job.width + LANES - 1) // LANES * LANES):
            job.out[token, column] = 0.0


@native
def select(job: Gather, task: int) -> None:
    for token in task_tokens(job.count, task):
        for column in range(0, job.width, LANES):
            store(job.out[token], column, load(job.source[job.indexes[token]], column))


class Norm(NamedTuple):
    out: View
    x: View
    weight: View
    count: View
    width: int
    eps: float


@native
def rms_norm(job: Norm, task: int) -> None:
    for token in task_tokens(job.count, task):
        x, squares = job.x[token], splat(0.0)
        for column in range(0, job.width, LANES):
            squares = fma(load(x, column), load(x, column), squares)
        factor = 1.0 / np.sqrt(sum_lanes(squares) / job.width + job.eps)
        for column in range(0, job.width, LANES):
            store(job.out[token], column, load(x, column) * factor * load(job.weight, column))
