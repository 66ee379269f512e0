"""Puts one rank's model on its device, with a KV pool that fits beside it."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_core.config import EngineConfig
from engine_core.errors import StartupError
from workers.batch import Batch
from workers.device import Device
from workers.host import free_memory
from workers.models.decoder import Decoder
from workers.models.spec import ModelSpec
from workers.models.weights import Weights
from workers.ops.interface import Ops
from workers.sizing import size_pool


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    ops: Ops
    batch: Batch
    forward: Callable[[], Tensor]
    """Computes the logits of what `batch` holds."""
    caches: list[Tensor]
    num_blocks: int
    max_model_len: int


def load_model(
    config: EngineConfig, spec: ModelSpec, weights: Weights, ops: Ops, device: Device, agree: Callable[[int], int]
) -> LoadedModel:
    """`agree` gives the least of all ranks' numbers, so that their pools are alike."""
    try:
        model = Decoder(spec, weights, ops)
        if device.is_gpu:
            default = most = profile_kv_memory(config, spec, model, ops)
        else:
            default, most = ops.kv_memory(), free_memory() // config.tensor_parallel_size
        num_blocks, max_model_len = size_pool(
            config, spec.max_positions, spec.kv_bytes_per_token(ops.dtype), agree(default), agree(most)
        )
        model.allocate_cache(num_blocks, max_model_len)
        batch = Batch(config.max_num_batched_tokens, config.max_num_seqs, max_model_len)
        forward = ops.capture(model.forward, batch)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "The model does not fit in the GPU's free memory. Try fp8 quantization, a larger tensor_parallel_size or a "
            "smaller max_num_batched_tokens."
        ) from error
    return LoadedModel(
        ops=ops, batch=batch, forward=forward, caches=model.caches, num_blocks=num_blocks, max_model_len=max_model_len
    )


def profile_kv_memory(config: EngineConfig, spec: ModelSpec, model: Decoder, ops: Ops) -> int:
    """What is left with the graphs captured and the largest step run, while torch still holds the memory for both."""
    size, context = config.max_num_batched_tokens, min(config.max_model_len or spec.max_positions, spec.max_positions)
    torch.cuda.empty_cache()
    model.allocate_cache(1, context)
    batch = Batch(size, config.max_num_seqs, context)
    forward = ops.capture(model.forward, batch)
    batch.fill([0] * size, [0] * size, [0] * size, range(size))
    forward()[0, 0].item()  # Waits for it.
    memory = ops.kv_memory()
    del forward
    gc.collect()
    torch.cuda.empty_cache()
    return memory
