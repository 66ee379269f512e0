# mypy: ignore-errors
"""Norms and rotates queries and keys, and writes keys and values to the cache."""

import triton
import triton.language as tl

from engine_core.config import BLOCK_SIZE

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)


@triton.jit
def rotate_and_store(
    queries,  # [token, head, HEAD_DIM]
    cache,  # [block, kv head, keys or values, slot, HEAD_DIM]
    qkv,
    count,
    rows,
    positions,
    block_tables,
    table_width,
    rotation,
    query_norm,
    key_norm,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program takes ROWS heads, counting each token's query heads and then its key heads."""
    HALF: tl.constexpr = HEAD_DIM // 2
    pairs = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens, heads = (pairs // (HEADS + KV_HEADS)).to(tl.int64), pairs % (HEADS + KV_HEADS)
    columns = tl.arange(0, COLUMNS)[None, :]
    is_real, is_query, in_head, is_low = tokens < tl.load(count), heads < HEADS, columns < HEAD_DIM, columns < HALF
    inside = is_real & in_head
    partners = tl.where(is_low, columns + HALF, columns - HALF)

    source = qkv + (tokens * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM
    own = tl.load(source + columns, inside, 0.0).to(tl.float32)
    partner = tl.load(source + partners, inside, 0.0).to(tl.float32)
    if query_norm is not None:
        factors = tl.rsqrt(tl.sum(own * own, 1) / HEAD_DIM + eps)[:, None]
        own *= factors * _norm_weights(query_norm, key_norm, is_query, columns, in_head)
        partner *= factors * _norm_weights(query_norm, key_norm, is_query, partners, in_head)
    position = tl.load(positions + tokens, is_real, 0)
    cosines = rotation + position.to(tl.int64) * HEAD_DIM + tl.where(is_low, columns, partners)
    rotated = own * tl.load(cosines, inside, 0.0)
    rotated += tl.where(is_low, -partner, partner) * tl.load(cosines + HALF, inside, 0.0)
    tl.store(queries + (tokens * HEADS + heads) * HEAD_DIM + columns, rotated, inside & is_query)

    is_stored = inside & (heads >= HEADS)
    values = tl.load(source + KV_HEADS * HEAD_DIM + columns, is_stored, 0.0).to(cache.dtype.element_ty).to(tl.float32)
    # Attention hides a token by a weight of zero, which an infinite value would turn into NaN. So the fault moves to
    # the key, where it spoils only the queries that see it.
    is_finite = tl.abs(values) < float("inf")
    row = tl.load(rows + tokens, is_real, 0).to(tl.int64)
    block = tl.load(block_tables + row * table_width + position // _BLOCK_SIZE, is_real, 0).to(tl.int64)
    slots = ((block * KV_HEADS + heads - HEADS) * 2 * _BLOCK_SIZE + position % _BLOCK_SIZE) * HEAD_DIM + columns
    tl.store(cache + slots, tl.where(is_finite, rotated, float("nan")), is_stored)
    tl.store(cache + slots + _BLOCK_SIZE * HEAD_DIM, tl.where(is_finite, values, 0.0), is_stored)


@triton.jit
def _norm_weights(query_norm, key_norm, is_query, columns, in_head):
    return tl.where(is_query, tl.load(query_norm + columns, in_head, 0.0), tl.load(key_norm + columns, in_head, 0.0))
