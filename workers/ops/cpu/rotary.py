"""Rotates queries and keys, and writes keys and values to the cache, packed as the tile reads them.

The cache is [block, kv head, keys or values, 16 * head_dim]. Keys are [word of the head, token, dims in a word], and
values are [word of the block, dim, tokens in a word].
"""

from typing import NamedTuple

import numpy as np

from engine_core.config import BLOCK_SIZE
from workers.ops.cpu.compiler import native
from workers.ops.cpu.rowwise import task_tokens
from workers.ops.cpu.views import View, itemsize, local

_LARGEST_VALUE = 3e38


class Rotation(NamedTuple):
    queries: View
    cache: View
    qkv: View
    count: View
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
    key = local(np.float32, 1, size)[0]
    for token in task_tokens(job.count, task // job.num_kv_heads):
        qkv, position = job.qkv[token], job.positions[token]
        for query in range(head * job.group, (head + 1) * job.group):
            _rotate(job, job.queries[token] + query * size, qkv + query * size, job.norms[0], position, job.query_scale)
        _rotate(job, key, qkv + (num_heads + head) * size, job.norms[1], position, 1.0)
        block = job.cache[job.block_tables[job.rows[token], position // BLOCK_SIZE], head]
        _store(block, position % BLOCK_SIZE, key, qkv + (num_heads + job.num_kv_heads + head) * size, size)


@native
def _rotate(job: Rotation, out: View, x: View, norm: View, position: int, scale: float) -> None:
    half, angles = job.head_dim // 2, job.rotation[position]
    if job.has_norms:
        squares = np.float32(0.0)
        for dim in range(job.head_dim):
            squares += x[dim] * x[dim]
        scale /= np.sqrt(squares / job.head_dim + job.eps)
    factor = np.float32(scale)
    for dim in range(half):
        low, high = x[dim] * norm[dim] * factor, x[half + dim] * norm[half + dim] * factor
        out[dim] = low * angles[dim] - high * angles[half + dim]
        out[half + dim] = high * angles[dim] + low * angles[half + dim]


@native
def _store(block: View, slot: int, key: View, value: View, size: int) -> None:
    """Attention multiplies stale slots by zero, and those may be another request's, so values must stay finite.

    One that is not is stored as zero, and spoils the key instead, which only its own request can see.
    """
    per_word = 4 // itemsize(block)
    keys, values = block[0] + slot * per_word, block[1] + slot // per_word * per_word * size + slot % per_word
    for word in range(size // per_word):
        for part in range(per_word):
            dim = word * per_word + part
            is_finite = abs(value[dim]) < _LARGEST_VALUE
            keys[word * per_word * BLOCK_SIZE + part] = key[dim] if is_finite else np.float32(np.nan)
            values[dim * per_word] = value[dim] if is_finite else np.float32(0.0)
