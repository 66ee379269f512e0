"""Rotates queries and keys, and writes keys and values to the cache, packed as the tile reads them.

The cache is [block, kv head, keys or values, 16 * head_dim]. Keys are [word of the head, token, dims in a word], and
values are [word of the block, dim, tokens in a word]. In fixed point, each is followed by its 16 tokens' units.
"""

from typing import NamedTuple

import numpy as np

from engine_core.config import BLOCK_SIZE
from workers.ops.cpu.compiler import native
from workers.ops.cpu.fixed_point import ROW_LENGTH, VALUE_LENGTH, is_fixed_point, store_row
from workers.ops.cpu.rowwise import task_tokens
from workers.ops.cpu.tile import rows_in_word
from workers.ops.cpu.vectors import LANES, dot, load, splat, store, store_below
from workers.ops.cpu.views import View, as_floats, local, raw

_LARGEST_VALUE = 1e17
"""A span of their squares has a finite sum."""


class Rotation(NamedTuple):
    queries: View
    cache: View
    qkv: View
    num_tokens: View
    rows: View
    positions: View
    block_tables: View
    rotation: View
    norms: View
    """[queries or keys, head_dim]"""
    has_norms: bool
    eps: float
    query_scale: float
    num_kv_heads: int
    group: int
    """Query heads for each KV head."""
    head_dim: int


@native
def rotate_and_store(job: Rotation, task: int) -> None:
    head, size, num_heads = task % job.num_kv_heads, job.head_dim, job.num_kv_heads * job.group
    key, pair = local(np.float32, 1, size + LANES)[0], local(job.cache, 2, size + LANES)
    for token in task_tokens(job.num_tokens, task // job.num_kv_heads):
        qkv, position = job.qkv[token], job.positions[token]
        for query in range(head * job.group, (head + 1) * job.group):
            _rotate(job, job.queries[token] + query * size, qkv + query * size, job.norms[0], position, job.query_scale)
        _rotate(job, key, qkv + (num_heads + head) * size, job.norms[1], position, 1.0)
        block = job.cache[job.block_tables[job.rows[token], position // BLOCK_SIZE], head]
        _store(block, position % BLOCK_SIZE, pair, key, qkv + (num_heads + job.num_kv_heads + head) * size, size)


@native
def units_of(keys_or_values: View, head_dim: int) -> View:
    return as_floats(keys_or_values + BLOCK_SIZE * head_dim)


@native
def _rotate(job: Rotation, out: View, x: View, norm: View, position: int, scale: float) -> None:
    half, angles = job.head_dim // 2, job.rotation[position]
    if job.has_norms:
        scale /= np.sqrt(dot(x, x, job.head_dim) / job.head_dim + job.eps)
    for dim in range(0, half, LANES):
        low, high = load(x, dim) * load(norm, dim) * scale, load(x, half + dim) * load(norm, half + dim) * scale
        cos, sin = load(angles, dim), load(angles, half + dim)
        store_below(out, dim, low * cos - high * sin, half)
        store_below(out + half, dim, high * cos + low * sin, half)


@native
def _store(block: View, slot: int, pair: View, key: View, value: View, size: int) -> None:
    """`pair` has room for both, as the cache holds them.

    Attention multiplies stale slots by zero, and those may be another request's, so values must stay finite. One that
    is not is stored as zero, and spoils the key instead, which only its own request can see.
    """
    is_finite = dot(value, value, size) < _LARGEST_VALUE**2
    for dim in range(0, 0 if is_finite else size, LANES):
        store(key, dim, splat(np.nan))
        store_below(value, dim, splat(0.0), size)
    store_row(pair[0], key, size, ROW_LENGTH)
    store_row(pair[1], value, size, VALUE_LENGTH)
    for part in range(2 if is_fixed_point(block) else 0):
        units_of(block[part], size)[slot] = as_floats(pair[part])[size // 2]
    per_word, key_bits, value_bits = rows_in_word(block), raw(pair[0]), raw(pair[1])
    keys, values = raw(block[0]) + slot * per_word, raw(block[1]) + slot // per_word * per_word * size + slot % per_word
    for word in range(size // per_word):
        for part in range(per_word):
            keys[word * per_word * BLOCK_SIZE + part] = key_bits[word * per_word + part]
            values[(word * per_word + part) * per_word] = value_bits[word * per_word + part]
