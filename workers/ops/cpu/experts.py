"""Routes tokens to experts. Their products are ordinary ones, over rows that are sorted by expert."""

from typing import NamedTuple

import numpy as np

from workers.ops.cpu.compiler import native
from workers.ops.cpu.matmul import ROWS_PER_TASK
from workers.ops.cpu.rowwise import task_tokens
from workers.ops.cpu.vectors import LANES, fma, load, store
from workers.ops.cpu.views import View, local


class Routing(NamedTuple):
    scores: View
    """[token, expert], and is used up."""
    num_tokens: View
    num_experts: int
    top_k: int
    renormalizes: bool
    choices: View
    shares: View
    places: View
    """[token, top_k]: the expert, its weight, and the row that it computes this token in."""
    sources: View
    """The token of each of those rows."""
    num_rows: View
    bands: View
    num_bands: View
    """See `Product.bands`."""


class Combination(NamedTuple):
    out: View
    results: View
    routing: Routing
    width: int


@native
def choose(job: Routing, task: int) -> None:
    for token in task_tokens(job.num_tokens, task):
        scores, chosen, total = job.scores[token], 0.0, 0.0
        for rank in range(job.top_k):
            best = 0
            for expert in range(1, job.num_experts):
                best = expert if scores[expert] > scores[best] else best
            job.choices[token, rank], job.shares[token, rank], scores[best] = best, scores[best], -np.inf
        peak = job.shares[token, 0]
        for rank in range(job.top_k):
            job.shares[token, rank] = np.exp(job.shares[token, rank] - peak)
            chosen += job.shares[token, rank]
        for expert in range(0 if job.renormalizes else job.num_experts):
            total += np.exp(scores[expert] - peak)
        for rank in range(job.top_k):
            job.shares[token, rank] /= chosen + total


@native
def sort_by_expert(job: Routing, _task: int) -> None:
    cursors = local(np.int64, 1, job.num_experts)[0]
    for expert in range(job.num_experts):
        cursors[expert] = 0
    for token in range(job.num_tokens[0]):
        for rank in range(job.top_k):
            cursors[job.choices[token, rank]] += 1
    num_rows = num_bands = 0
    for expert in range(job.num_experts):
        stop, cursors[expert] = num_rows + cursors[expert], num_rows
        for first in range(num_rows, stop, ROWS_PER_TASK):
            band = job.bands[num_bands]
            band[0], band[1], band[2] = first, min(first + ROWS_PER_TASK, stop), expert
            num_bands += 1
        num_rows = stop
    job.num_rows[0], job.num_bands[0] = num_rows, num_bands
    for token in range(job.num_tokens[0]):
        for rank in range(job.top_k):
            place = cursors[job.choices[token, rank]]
            job.places[token, rank], job.sources[place], cursors[job.choices[token, rank]] = place, token, place + 1


@native
def combine(job: Combination, task: int) -> None:
    routing = job.routing
    for token in task_tokens(routing.num_tokens, task):
        for column in range(0, job.width, LANES):
            total = load(job.out[token], column)
            for rank in range(routing.top_k):
                total = fma(load(job.results[routing.places[token, rank]], column), routing.shares[token, rank], total)
            store(job.out[token], column, total)
