"""Plans attention, once in a step for all its layers and heads.

A bundle is some adjacent tokens. It walks the context in spans that start at fixed positions. A visit is one span, read
once for those of the bundle's tokens that have its blocks in common.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_core.config import BLOCK_SIZE
from workers.batch import Tokens
from workers.ops.cpu.compiler import native
from workers.ops.cpu.views import View

SPAN = 256
SPAN_BLOCKS = SPAN // BLOCK_SIZE

TOKEN, VISIT = range(2)
"""The columns of `Bundles.starts`."""
POSITION, START, STOP, READ = range(4)
"""A visit's span, its first token and the one after its last, and its first read. The next visit's is its end."""


class Bundles(NamedTuple):
    starts: View
    """Each bundle's first token and first visit, and then the numbers of both."""
    num_bundles: View
    visits: View
    reads: View
    """In the order of the visits: the keys of each block, as twice its id, and then their values, as one more."""
    max_tokens: int
    num_tokens: View
    rows: View
    positions: View
    block_tables: View
    window: int
    has_whole_prefixes: bool
    """Whether a block stands for all before it. A window's table holds anything before the window."""


def new_bundles(
    tokens: Tokens, block_tables: NDArray[np.int32], window: int, max_tokens: int, has_whole_prefixes: bool
) -> Bundles:
    capacity, most_spans = len(tokens.rows), block_tables.shape[1] // SPAN_BLOCKS + 1
    return Bundles(
        starts=np.zeros((capacity + 1, 2), np.int32),
        num_bundles=np.zeros(1, np.int32),
        visits=np.zeros((capacity * most_spans + 1, 4), np.int32),
        reads=np.zeros(2 * capacity * block_tables.shape[1], np.int32),
        max_tokens=max_tokens,
        num_tokens=tokens.count,
        rows=tokens.rows,
        positions=tokens.positions,
        block_tables=block_tables,
        window=window,
        has_whole_prefixes=has_whole_prefixes,
    )


@native
def find_bundles(job: Bundles, _task: int) -> None:
    count = first = num_visits = 0
    for stop in range(1, job.num_tokens[0] + 1):
        if stop == job.num_tokens[0] or stop - first == job.max_tokens or not _shares_span(job, stop, 0):
            num_visits = _add_visits(job, first, stop, num_visits)
            count, first = count + 1, stop
            job.starts[count, TOKEN], job.starts[count, VISIT] = stop, num_visits
    job.num_bundles[0] = count


@native
def _add_visits(job: Bundles, first: int, stop: int, count: int) -> int:
    lowest = highest = job.positions[first]
    for token in range(first, stop):
        lowest, highest = min(lowest, job.positions[token]), max(highest, job.positions[token])
    for span in range(max(0, lowest + 1 - job.window) // SPAN * SPAN, highest + 1, SPAN):
        start, furthest = first, -1
        for token in range(first, stop):
            furthest = max(furthest, job.positions[token])
            if token + 1 < stop and _shares_span(job, token + 1, span):
                continue
            if furthest >= span:
                _add_visit(job, count, span, start, token + 1, min(SPAN_BLOCKS, (furthest - span) // BLOCK_SIZE + 1))
                count += 1
            start, furthest = token + 1, -1
    return count


@native
def _add_visit(job: Bundles, index: int, span: int, start: int, stop: int, num_blocks: int) -> None:
    visit, blocks = job.visits[index], job.block_tables[job.rows[start]] + span // BLOCK_SIZE
    visit[POSITION], visit[START], visit[STOP] = span, start, stop
    reads = job.reads + visit[READ]
    for place in range(num_blocks):
        reads[place], reads[num_blocks + place] = 2 * blocks[place], 2 * blocks[place] + 1
    job.visits[index + 1, READ] = visit[READ] + 2 * num_blocks


@native
def _shares_span(job: Bundles, token: int, span: int) -> bool:
    """Whether a token can read a span from the blocks of the token before it."""
    row, other, last = job.rows[token], job.rows[token - 1], span + SPAN - 1
    if row == other or not job.has_whole_prefixes or min(job.positions[token], job.positions[token - 1]) < last:
        return bool(row == other)
    return bool(job.block_tables[row, last // BLOCK_SIZE] == job.block_tables[other, last // BLOCK_SIZE])
