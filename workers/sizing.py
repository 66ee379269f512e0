"""Fits the caches and the context to the memory at hand, or says what would fit."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

from engine_core.blocks import blocks_for
from engine_core.config import BLOCK_SIZE, EngineConfig
from engine_core.errors import StartupError
from workers.models.model import CacheKind

_GIB = 2**30
_LEAST_BLOCK_BYTES = 4096
"""A model with no layer of full attention still has that pool, to count its tokens."""


@dataclass(frozen=True)
class Sizes:
    num_blocks: dict[CacheKind, int]
    max_model_len: int
    max_num_seqs: int


def check_weights_fit(size: int, free: int) -> None:
    if size > free:
        raise StartupError(f"The weights need {size / _GIB:.1f} GiB, and only {free / _GIB:.1f} GiB of memory is free.")


def size_caches(
    config: EngineConfig, max_positions: int, block_bytes: Mapping[CacheKind, int], default_bytes: int, free_bytes: int
) -> Sizes:
    """Trailing caches take up to half of the memory. Each keeps room for every row, so there may be fewer rows."""

    def blocks(rows: int) -> dict[CacheKind, int]:
        return {kind: kind.blocks_needed(rows, config.max_num_batched_tokens) for kind in block_bytes if kind}

    def cost(rows: int) -> int:
        return sum(count * block_bytes[kind] for kind, count in blocks(rows).items())

    # Room for rows beyond those that can run keeps finished requests cached.
    share = default_bytes // 2 if block_bytes[None] else default_bytes * 9 // 10
    rows = max(1, bisect_right(range(1, 2 * config.max_num_seqs + 1), share, key=cost))
    rest = default_bytes - cost(rows), max(0, free_bytes - cost(rows))
    num_blocks, context = _size_pool(config, max_positions, block_bytes[None] or _LEAST_BLOCK_BYTES, *rest)
    return Sizes({None: num_blocks, **blocks(rows)}, context, min(rows, config.max_num_seqs))


def _size_pool(
    config: EngineConfig, max_positions: int, block_bytes: int, default_bytes: int, free_bytes: int
) -> tuple[int, int]:
    """Return the pool's size in blocks, and the longest sequence. Any one sequence fits in the pool."""
    context = config.max_model_len or max_positions
    if context > max_positions:
        raise StartupError(f"max_model_len is {context}, but the model takes at most {max_positions} tokens.")
    most = free_bytes // block_bytes
    if config.kv_cache_tokens:
        num_blocks = blocks_for(config.kv_cache_tokens)
        if num_blocks > most:
            raise StartupError(
                f"kv_cache_tokens is {config.kv_cache_tokens}, which needs {num_blocks * block_bytes / _GIB:.1f} GiB. "
                f"The free memory holds at most {most * BLOCK_SIZE}."
            )
    else:
        # Twice what running requests can hold at their longest leaves room for finished ones to stay cached.
        wanted = min(default_bytes // block_bytes, 2 * config.max_num_seqs * blocks_for(max_positions))
        num_blocks = min(max(wanted, blocks_for(config.max_model_len or 1)), most)
    capacity = num_blocks * BLOCK_SIZE
    if not capacity:
        raise StartupError("No memory is left for the KV cache. Free some, or serve a smaller model.")
    if capacity < (config.max_model_len or 0):
        remedy = f", or kv_cache_tokens to at least {context}" if config.kv_cache_tokens else ""
        raise StartupError(
            f"max_model_len is {context}, but the KV pool holds {capacity} tokens. "
            f"Set it to at most {capacity}{remedy}."
        )
    return num_blocks, min(context, capacity)
