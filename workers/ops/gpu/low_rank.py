# mypy: ignore-errors
"""The two products of LoRA. A program takes one span: up to ROWS neighbouring tokens that have the same adapter.

`spans` is [span, (first, stop, slot)] and `directory` is [slot, (address, rank)]. At the address are the adapter's
factors, as [rank, INPUTS + OUTPUTS].
"""

import triton
import triton.language as tl


@triton.jit
def _span(spans, directory, like, ROWS: tl.constexpr):
    span = spans + 3 * tl.program_id(0)
    tokens, entry = (tl.load(span) + tl.arange(0, ROWS))[:, None], directory + 2 * tl.load(span + 2)
    factors = tl.multiple_of(tl.load(entry).to(tl.pointer_type(like.dtype.element_ty)), 16)
    return tokens, tokens < tl.load(span + 1), factors, tl.load(entry + 1).to(tl.int32)


@triton.jit
def shrink(
    low,  # [token, width]
    x,
    spans,
    directory,
    width,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid is [span, tile of ranks]."""
    tokens, is_real, factors, rank = _span(spans, directory, low, ROWS)
    if tl.program_id(1) * RANKS < rank:
        ranks = (tl.program_id(1) * RANKS + tl.arange(0, RANKS))[None, :]
        total = tl.zeros([ROWS, RANKS], tl.float32)
        for first in range(0, INPUTS, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            values = tl.load(x + tokens * INPUTS + columns[None, :], is_real & (columns[None, :] < INPUTS), 0.0)
            inside = (ranks < rank) & (columns[:, None] < INPUTS)
            weights = tl.load(factors + ranks * (INPUTS + OUTPUTS) + columns[:, None], inside, 0.0)
            total = tl.dot(values, weights, total, input_precision="ieee")
        tl.store(low + tokens * width + ranks, total, is_real)


@triton.jit
def expand(
    out,
    low,
    spans,
    directory,
    width,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Adds to `out`. The grid is [span, tile of outputs]."""
    tokens, is_real, factors, rank = _span(spans, directory, low, ROWS)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, rank, RANKS):
        ranks = first + tl.arange(0, RANKS)
        values = tl.load(low + tokens * width + ranks[None, :], is_real, 0.0)
        inside = (ranks[:, None] < rank) & (columns < OUTPUTS)
        weights = tl.load(factors + ranks[:, None] * (INPUTS + OUTPUTS) + INPUTS + columns, inside, 0.0)
        total = tl.dot(values, weights, total, input_precision="ieee")
    places, is_changed = out + tokens * OUTPUTS + columns, is_real & (columns < OUTPUTS)
    tl.store(places, tl.load(places, is_changed, 0.0).to(tl.float32) + total, is_changed)
