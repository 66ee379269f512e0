"""Turns a config into an engine. This is the one place where implementations are chosen."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import cast

import msgspec
import torch

from engine_core.config import EngineConfig
from engine_core.drafting import SuffixDrafter
from engine_core.engine import Engine
from engine_core.errors import StartupError
from engine_core.messages import EngineInfo
from sampling.grammar.compiler import GrammarCompiler
from sampling.processors.registry import ProcessorRegistry
from sampling.sampler import Sampler
from workers.device import Device, choose_device
from workers.download import model_folder
from workers.gpu_readings import read_gpu
from workers.host import free_memory, usable_cores
from workers.loading import LoadedModel, load_model
from workers.models.checkpoint import Checkpoint
from workers.models.decoder_spec import DecoderSpec
from workers.models.foreign_spec import ForeignSpec
from workers.models.spec import ModelSpec, read_spec
from workers.models.weights import Fp8Weights, RandomWeights, Weights
from workers.ops.interface import Ops
from workers.parallel.group import Follower, Group, Invitation, Leader
from workers.parallel.shards import ShardedOps, ShardedWeights, divisible_body, shard_spec
from workers.runner import ModelRunner
from workers.sizing import check_weights_fit


def build_engine(config: EngineConfig, leader: Leader | None = None, device: Device | None = None) -> Engine:
    """Download and load the model, and compile its kernels. Raises `StartupError`.

    With a `tensor_parallel_size` above 1, this is rank 0 and needs a `leader`, which the engine closes.
    """
    device = device or choose_device()
    runner, info = build_runner(config, leader, device)
    drafter, readings = SuffixDrafter() if config.speculation else None, read_gpu if device.is_gpu else None
    return Engine(runner.model.config, info, runner, drafter, runner.model.needs, read_gpu=readings)


def build_runner(
    config: EngineConfig, leader: Leader | None = None, device: Device | None = None
) -> tuple[ModelRunner, EngineInfo]:
    with ExitStack() as on_failure, ThreadPoolExecutor(1) as background:
        if leader:
            on_failure.callback(leader.close)
        device, processors = device or choose_device(), ProcessorRegistry(config.logits_processors)
        config, spec, folder, weights = _find_model(config, device, leader)
        if isinstance(spec.body, ForeignSpec):  # Its forward pass is Python's, and reads its tokens on the host.
            device = replace(device, max_steps_in_flight=1, max_graph_tokens=0)
        digest = background.submit(_digest, folder, weights)
        model = _load(config, spec, folder, weights, device, leader)
        on_failure.pop_all()

    overlaps = device.max_steps_in_flight > 1
    grammars = GrammarCompiler(folder, spec.body.vocab_size)
    sampler = Sampler(model.ops.sampling, spec.body.vocab_size, processors, grammars, draws_ahead=overlaps)
    if device.is_gpu:
        sampler.warm_up(device.torch_device)
    weights_digest = sha256(digest.result() + f"{config.dtype} {config.quantization}".encode()).digest()
    info = EngineInfo(
        fingerprint=sha256(weights_digest + f"{model.ops.kv_layout} {config.tensor_parallel_size}".encode()).digest(),
        weights_digest=weights_digest,
        vocab_size=spec.body.vocab_size,
        max_model_len=model.max_model_len,
        max_num_seqs=model.config.max_num_seqs,
        kv_blocks_total=model.num_blocks,
        task=spec.pooling.task if spec.pooling else "generate",
        block_bytes=0 if leader else sum(cache[0].nbytes for cache in model.caches),
    )
    return ModelRunner(model, sampler, device.max_steps_in_flight, leader), info


def follow(config: EngineConfig, invitation: Invitation, rank: int, host: str, device: Device | None = None) -> None:
    """Be a rank above 0, on this machine's address `host`, until the leader leaves. Raises `StartupError`."""
    device = device or choose_device()
    with closing(Follower(invitation, host, rank, config.tensor_parallel_size)) as follower:
        config, spec, folder, weights = _find_model(config, device, follower)
        model = _load(config, spec, folder, weights, device, follower)
        with closing(model.ops):
            while follower.receive(model.batch):
                model.forward()


def _find_model(
    config: EngineConfig, device: Device, group: Group | None
) -> tuple[EngineConfig, ModelSpec, Path, Weights]:
    """All that can be refused is, before the weights are downloaded. The config gains the checkpoint's quantization."""
    folder = model_folder(config.model, config.revision, weights=False)
    spec = read_spec(folder)
    if spec.is_fp8 and not (config.quantization and device.uses_triton):
        config = msgspec.structs.replace(config, quantization="fp8")
    device.check(config)
    if config.tensor_parallel_size > 1:
        shard_spec(divisible_body(spec), config.tensor_parallel_size)
    if isinstance(spec.body, ForeignSpec) and (config.load_format == "random" or config.quantization == "fp8"):
        raise StartupError(f"{spec.body.architecture} runs through transformers, which takes no random or FP8 weights.")
    if (size := group.size if group else 1) != config.tensor_parallel_size:
        raise StartupError(f"tensor_parallel_size is {config.tensor_parallel_size}, but the ranks started are {size}.")
    if group:
        group.connect(device.torch_device)
    if config.load_format == "random":
        return config, spec, folder, RandomWeights(device.torch_device)
    folder = model_folder(config.model, config.revision, weights=True)
    return config, spec, folder, Checkpoint(folder, is_fp8=spec.is_fp8)


def _load(
    config: EngineConfig, spec: ModelSpec, folder: Path, weights: Weights, device: Device, group: Group | None
) -> LoadedModel:
    dtype = getattr(torch, config.dtype)
    if not device.is_gpu:
        described = spec.body.num_values() if isinstance(spec.body, DecoderSpec) else 0
        num_values = weights.num_values() if isinstance(weights, Checkpoint) else described
        value_size = 1 if config.quantization else dtype.itemsize
        check_weights_fit(num_values * value_size // config.tensor_parallel_size, free_memory())
    if config.quantization == "fp8":
        weights = Fp8Weights(weights, device.torch_device)
    ops = _choose_ops(config, dtype, device)
    if group:
        whole = divisible_body(spec)
        spec = replace(spec, body=shard_spec(whole, group.size))
        weights, ops = ShardedWeights(weights, whole, group.rank, group.size), cast(Ops, ShardedOps(ops, group))
    model = load_model(config, spec, folder, weights, ops, device, group.least if group else int)
    if not device.uses_triton:
        torch.set_num_threads(1)  # From now on, a second pool would fight the kernels' own for the cores.
    return model


def _choose_ops(config: EngineConfig, dtype: torch.dtype, device: Device) -> Ops:
    # Imported late, so that neither device loads the other's compiler.
    if device.uses_triton:
        from workers.ops.gpu.ops import TritonOps

        share = config.gpu_memory_utilization
        return TritonOps(dtype, device.torch_device, max_graph_tokens=device.max_graph_tokens, memory_share=share)

    from workers.ops.cpu.ops import CpuOps

    threads = config.threads or max(1, usable_cores() // config.tensor_parallel_size)
    torch.set_num_threads(threads)  # For packing the weights.
    return CpuOps(dtype, threads, quantization="int8" if config.quantization else None)


def _digest(folder: Path, weights: Weights) -> bytes:
    return weights.digest() if isinstance(weights, Checkpoint) else b"random" + (folder / "config.json").read_bytes()
