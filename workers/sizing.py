"""Fits the KV pool and the context to the memory at hand, or says what would fit."""

from engine_core.blocks import blocks_for
from engine_core.config import BLOCK_SIZE, EngineConfig
from engine_core.errors import StartupError

_GIB = 2**30


def check_weights_fit(size: int, free: int) -> None:
    if size > free:
        raise StartupError(f"The weights need {size / _GIB:.1f} GiB, and only {free / _GIB:.1f} GiB of memory is free.")


def size_pool(
    config: EngineConfig, max_positions: int, bytes_per_token: int, default_bytes: int, free_bytes: int
) -> tuple[int, int]:
    """Return the pool's size in blocks, and the longest sequence. Any one sequence fits in the pool."""
    context = config.max_model_len or max_positions
    if context > max_positions:
        raise StartupError(f"max_model_len is {context}, but the model takes at most {max_positions} tokens.")
    block_bytes = bytes_per_token * BLOCK_SIZE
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
