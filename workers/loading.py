"""Puts one rank's model on its device, with caches that fit beside it."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from engine_core.config import BLOCK_SIZE, EngineConfig
from engine_core.errors import StartupError
from engine_core.scheduler import ModelNeeds
from workers.adapters import AdapterStore
from workers.batch import Batch
from workers.device import Device
from workers.host import free_memory
from workers.images import ImageFeeder
from workers.models.decoder import Decoder
from workers.models.decoder_spec import DecoderSpec
from workers.models.encoder import EncoderSpec, TextEncoder
from workers.models.model import Model
from workers.models.pooling import Pooler
from workers.models.spec import ModelSpec
from workers.models.vision import Idefics3Vision
from workers.models.weights import Weights
from workers.ops.interface import Ops
from workers.sizing import size_caches

_GPU_IMAGES_PER_STEP = 16


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    config: EngineConfig
    """As fitted to the model and the memory."""
    needs: ModelNeeds
    ops: Ops
    batch: Batch
    forward: Callable[[], Tensor]
    """See `Model.capture`."""
    caches: list[Tensor]
    num_blocks: int
    max_model_len: int
    adapters: AdapterStore
    images: ImageFeeder | None
    pooler: Pooler | None


def load_model(
    config: EngineConfig,
    spec: ModelSpec,
    folder: Path,
    weights: Weights,
    ops: Ops,
    device: Device,
    agree: Callable[[int], int],
) -> LoadedModel:
    """`agree` gives the least of all ranks' numbers, so that their pools are alike."""
    config = _fit_to_pooling(config, spec)
    try:
        model, images = _build(config, spec, folder, weights, ops, device)
        if device.is_gpu:
            default = most = profile_kv_memory(config, spec.max_positions, model, ops)
        else:
            default, most = ops.kv_memory(), free_memory() // config.tensor_parallel_size
        sizes = size_caches(config, spec.max_positions, model.block_bytes, agree(default), agree(most))
        trailing = {kind: count for kind, count in sizes.num_blocks.items() if kind}
        caches = model.allocate_cache(sizes.num_blocks, sizes.max_model_len)
        batch = Batch(config.max_num_batched_tokens, sizes.max_num_seqs, sizes.max_model_len, trailing)
        forward = model.capture(batch)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "The model does not fit in the GPU's free memory. Try fp8 quantization, a larger tensor_parallel_size or a "
            "smaller max_num_batched_tokens."
        ) from error
    return LoadedModel(
        config=msgspec.structs.replace(config, max_num_seqs=sizes.max_num_seqs),
        needs=ModelNeeds(
            trailing_caches=tuple(trailing.items()),
            whole_prompts=isinstance(spec.body, EncoderSpec),
            images_per_step=_GPU_IMAGES_PER_STEP if device.is_gpu else 1,
            doubling_context=spec.body.doubling_context() if isinstance(spec.body, DecoderSpec) else math.inf,
        ),
        ops=ops,
        batch=batch,
        forward=forward,
        caches=caches,
        num_blocks=sizes.num_blocks[None],
        max_model_len=sizes.max_model_len,
        adapters=AdapterStore(model.sites if config.tensor_parallel_size == 1 else (), ops),
        images=images,
        pooler=Pooler(spec.pooling, weights, spec.config) if spec.pooling else None,
    )


def profile_kv_memory(config: EngineConfig, max_positions: int, model: Model, ops: Ops) -> int:
    """What is left with the graphs captured and the largest step run, while torch still holds the memory for both."""
    size, context = config.max_num_batched_tokens, min(config.max_model_len or max_positions, max_positions)
    torch.cuda.empty_cache()
    model.allocate_cache(dict.fromkeys(model.block_bytes, 1), context)
    batch = Batch(size, config.max_num_seqs, context, filter(None, model.block_bytes))
    forward = model.capture(batch)
    batch.fill([0] * size, [0] * size, [0] * size, range(size))
    forward()[0, 0].item()  # Waits for it.
    memory = ops.kv_memory()
    del forward
    gc.collect()
    torch.cuda.empty_cache()
    return memory


def _fit_to_pooling(config: EngineConfig, spec: ModelSpec) -> EngineConfig:
    if isinstance(spec.body, EncoderSpec):
        # Twice the longest prompt keeps steps well filled, and a prompt's blocks last only for its step.
        budget = max(
            config.max_num_batched_tokens, 2 * min(config.max_model_len or spec.max_positions, spec.max_positions)
        )
        pool = config.kv_cache_tokens or 2 * (budget + BLOCK_SIZE * config.max_num_seqs)
        return msgspec.structs.replace(
            config, max_num_batched_tokens=budget, kv_cache_tokens=pool, enable_prefix_caching=False
        )
    if spec.pooling and spec.pooling.mode != "lasttoken":  # The cache holds no token's own vector.
        return msgspec.structs.replace(config, enable_prefix_caching=False)
    return config


def _build(
    config: EngineConfig, spec: ModelSpec, folder: Path, weights: Weights, ops: Ops, device: Device
) -> tuple[Model, ImageFeeder | None]:
    if isinstance(spec.body, EncoderSpec):
        return TextEncoder(spec.body, weights, ops), None
    if not isinstance(spec.body, DecoderSpec):
        from workers.models.foreign import ForeignDecoder  # transformers' modelling code is slow to import.

        return ForeignDecoder(spec.body, folder, ops, device.torch_device), None
    decoder = Decoder(spec.body, weights, ops, has_head=spec.pooling is None)
    if not spec.takes_images:
        return decoder, None
    decoder.image_vectors = ops.constant(torch.zeros(config.max_num_batched_tokens, spec.body.hidden_size))
    return decoder, ImageFeeder(Idefics3Vision(spec.config, folder, weights, ops), decoder.image_vectors)
