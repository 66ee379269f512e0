# mypy: ignore-errors
"""A mixture of experts. A pair is one of a token's choices, and is numbered `token * TOP_K + choice`.

Pairs are sorted by expert, so that a product reads each chosen expert's matrix once for a whole tile of them.
"""

import triton
import triton.language as tl

from workers.ops.gpu.rowwise import _nonlinear, _patch


@triton.jit(do_not_specialize=["size"])
def route(
    scores,
    choices,
    shares,
    TOP_K: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    size,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A token's choices are distinct experts even if its scores are NaN. Then its shares are NaN."""
    rows, experts, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    logits = tl.where(experts < WIDTH, tl.load(scores + rows * WIDTH + experts, inside, 0.0), float("-inf"))
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    left = tl.where(experts < WIDTH, tl.where(weights == weights, weights, 0.0), -1.0)
    turns = tl.full([ROWS, COLUMNS], -1, tl.int32)
    for turn in range(TOP_K):
        best = tl.min(tl.where(left == tl.max(left, 1)[:, None], experts, COLUMNS), 1)[:, None]
        turns = tl.where(experts == best, turn, turns)
        left = tl.where(experts == best, -1.0, left)
    if RENORMALIZES:
        weights = tl.where(turns >= 0, weights, 0.0)
    pairs, is_chosen = rows * TOP_K + turns, inside & (turns >= 0)
    tl.store(choices + pairs, tl.broadcast_to(experts, ROWS, COLUMNS), is_chosen)
    tl.store(shares + pairs, weights / tl.sum(weights, 1)[:, None], is_chosen)


@triton.jit(do_not_specialize=["size"])
def sort_pairs(members, loads, choices, count, size, TOP_K: tl.constexpr, STRIDE: tl.constexpr):
    """Each program lists one expert's pairs in its row of `members`, [expert, size], and counts them in `loads`."""
    expert, num_pairs = tl.program_id(0), tl.load(count) * TOP_K
    found = 0
    for first in range(0, num_pairs, STRIDE):
        pairs = first + tl.arange(0, STRIDE)
        is_own = tl.load(choices + pairs, pairs < num_pairs, -1) == expert
        tl.store(members + expert * size + found + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        found += tl.sum(is_own.to(tl.int32), 0)
    tl.store(loads + expert, found)


@triton.jit(do_not_specialize=["size"])
def multiply_by_experts(
    out,  # [pair, OUTPUTS]
    x,  # [pair // PAIRS_PER_ROW, INPUTS]
    matrices,  # [expert, OUTPUTS, INPUTS], with twice the rows if there is a KIND
    members,
    loads,
    size,
    KIND: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The grid is [tile of one expert's pairs, tile of outputs]. It may have tiles to spare."""
    tile, experts = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    tiles = tl.cdiv(tl.load(loads + experts, experts < EXPERTS, 0), ROWS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert < EXPERTS:
        places = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        is_real = places < tl.load(loads + expert)
        pairs = tl.load(members + expert * size + places, is_real, 0).to(tl.int64)[:, None]
        columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        first_row = expert.to(tl.int64) * OUTPUTS
        if KIND is not None:
            first_row *= 2
        product, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, INPUTS, DEPTH):
            depths = first + tl.arange(0, DEPTH)
            values = tl.load(x + pairs // PAIRS_PER_ROW * INPUTS + depths[None, :], depths[None, :] < INPUTS, 0.0)
            weights = matrices + (first_row + columns) * INPUTS + depths[:, None]
            inside = (depths[:, None] < INPUTS) & (columns < OUTPUTS)
            product = tl.dot(values, tl.load(weights, inside, 0.0), product, input_precision="ieee")
            if KIND is not None:
                up = tl.dot(values, tl.load(weights + OUTPUTS * INPUTS, inside, 0.0), up, input_precision="ieee")
        if KIND is not None:
            product = _nonlinear(product, KIND) * up
        tl.store(out + pairs * OUTPUTS + columns, product, is_real[:, None] & (columns < OUTPUTS))


@triton.jit(do_not_specialize=["size"])
def join_pairs(
    out, parts, shares, count, TOP_K: tl.constexpr, size, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows, columns, inside = _patch(size, WIDTH, ROWS, COLUMNS)
    is_real = rows < tl.load(count)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for choice in tl.static_range(TOP_K):
        pairs = rows * TOP_K + choice
        total += tl.load(shares + pairs, is_real, 0.0) * tl.load(parts + pairs * WIDTH + columns, inside & is_real, 0.0)
    tl.store(out + rows * WIDTH + columns, total, inside)
