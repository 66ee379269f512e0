# mypy: ignore-errors
"""Paged attention for any mix of prompts and single tokens.

Neighbouring tokens of one row form a bundle. A program takes one bundle, one KV head with all its query heads, and one
split of the context, so it reads each key once for them all.
"""

import triton
import triton.language as tl

from engine_core.config import BLOCK_SIZE

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_FEW_ROWS = tl.constexpr(16)
"""The fewest that a tensor core takes."""
_LOWEST = tl.constexpr(-1e30)
"""A running maximum starts here and not at minus infinity, so that one can be subtracted from another."""


@triton.jit
def find_bundles(starts, num_bundles, count, rows, SIZE: tl.constexpr, STRIDE: tl.constexpr):
    """Bundle i is the tokens from `starts[i]` to `starts[i + 1]`: at most SIZE. One program does it all."""
    num_tokens = tl.load(count)
    found = 0
    for first in range(0, num_tokens, STRIDE):
        tokens = first + tl.arange(0, STRIDE)
        is_real = tokens < num_tokens
        is_new_row = tl.load(rows + tokens, is_real, 0) != tl.load(rows + tokens - 1, is_real & (tokens > 0), 0)
        begins = is_real & (is_new_row | (tokens % SIZE == 0))
        tl.store(starts + found + tl.cumsum(begins.to(tl.int32), 0) - 1, tokens, begins)
        found += tl.sum(begins.to(tl.int32), 0)
    tl.store(starts + found, num_tokens)
    tl.store(num_bundles, found)


@triton.jit
def attend(
    out,  # [token, head, split, HEAD_DIM]
    log_totals,  # [token, head, split], or None if there is one split
    queries,
    cache,  # [block, kv head, keys or values, slot, HEAD_DIM]
    starts,
    num_bundles,
    rows,
    positions,
    block_tables,
    table_width,
    scale,  # For scores in base 2.
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid is [kv head x any number, split]. The bundles are dealt out among that number."""
    kv_head = tl.program_id(0) % KV_HEADS
    for bundle in range(tl.program_id(0) // KV_HEADS, tl.load(num_bundles), tl.num_programs(0) // KV_HEADS):
        first = tl.load(starts + bundle)
        num_rows = (tl.load(starts + bundle + 1) - first) * GROUP
        table = block_tables + tl.load(rows + first).to(tl.int64) * table_width
        # fmt: off
        if num_rows <= _FEW_ROWS:
            _attend_bundle(out, log_totals, queries, cache, positions, table, scale, kv_head, first, num_rows,
                           WINDOW, KV_HEADS, GROUP, HEAD_DIM, _FEW_ROWS, KEYS, COLUMNS)
        else:
            _attend_bundle(out, log_totals, queries, cache, positions, table, scale, kv_head, first, num_rows,
                           WINDOW, KV_HEADS, GROUP, HEAD_DIM, ROWS, KEYS, COLUMNS)
        # fmt: on


@triton.jit
def _attend_bundle(
    out,
    log_totals,
    queries,
    cache,
    positions,
    table,
    scale,
    kv_head,
    first,
    num_rows,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    pairs, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    is_real, in_head = pairs < num_rows, columns < HEAD_DIM
    tokens = first + tl.where(is_real, pairs // GROUP, 0)
    heads = (tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP
    query = tl.load(queries + heads[:, None] * HEAD_DIM + columns, in_head, 0.0)
    position = tl.load(positions + tokens)

    split, num_splits = tl.program_id(1), tl.num_programs(1)
    oldest, end = tl.maximum(tl.min(position, 0) - WINDOW + 1, 0), tl.max(position, 0) + 1
    span = tl.cdiv(end - oldest, num_splits * KEYS) * KEYS
    start = oldest + split * span
    stop = tl.minimum(start + span, end)

    best = tl.full([ROWS], _LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first_key in range(start, stop, KEYS):
        # Slots that are not read count as zero: they may hold anything that a block's last holder left.
        seen = first_key + tl.arange(0, KEYS)
        blocks = tl.load(table + seen // _BLOCK_SIZE, seen < stop, 0).to(tl.int64)
        slots = (blocks * KV_HEADS + kv_head) * 2 * _BLOCK_SIZE + seen % _BLOCK_SIZE
        places, is_read = cache + slots[:, None] * HEAD_DIM + columns, (seen < stop)[:, None] & in_head
        keys = tl.load(places, is_read, 0.0)
        values = tl.load(places + _BLOCK_SIZE * HEAD_DIM, is_read, 0.0)
        ages = position[:, None] - seen[None, :]
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where((ages >= 0) & (ages < WINDOW), scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        best = new_best

    total = tl.where(total == 0, 1.0, total)  # A split in which a token sees nothing.
    parts = heads * num_splits + split
    tl.store(out + parts[:, None] * HEAD_DIM + columns, mixed / total[:, None], is_real[:, None] & in_head)
    if log_totals is not None:
        tl.store(log_totals + parts, best + tl.log2(total), is_real)


@triton.jit
def join_splits(
    out,
    parts,
    log_totals,
    count,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    heads = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    is_real = heads < tl.load(count) * HEADS
    splits, columns = heads * SPLITS + tl.arange(0, SPLITS)[None, :], tl.arange(0, COLUMNS)[None, :]
    logs = tl.load(log_totals + splits, is_real, 0.0)
    weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
    inside = is_real & (columns < HEAD_DIM)
    values = tl.load(parts + splits[:, :, None] * HEAD_DIM + columns[:, None, :], inside[:, None, :], 0.0)
    joined = tl.sum(values * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + heads * HEAD_DIM + columns, joined, inside)
