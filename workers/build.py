"""Turns a config into an engine. This is the one place where implementations are chosen."""

from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import torch

from engine_core.config import EngineConfig
from engine_core.drafting import SuffixDrafter
from engine_core.engine import Engine
from engine_core.messages import EngineInfo
from sampling.grammar.compiler import GrammarCompiler
from sampling.processors.registry import ProcessorRegistry
from sampling.sampler import Sampler
from workers.batch import Batch
from workers.download import model_folder
from workers.host import free_memory, usable_cores
from workers.models.checkpoint import Checkpoint
from workers.models.decoder import Decoder
from workers.models.spec import read_spec
from workers.ops.cpu.ops import CpuOps
from workers.ops.interface import Ops
from workers.runner import ModelRunner
from workers.sizing import check_weights_fit, size_pool


def build_engine(config: EngineConfig) -> Engine:
    """Download and load the model, and compile its kernels. Raises `StartupError`."""
    processors = ProcessorRegistry(config.logits_processors)
    spec = read_spec(model_folder(config.model, config.revision, weights=False))
    folder = model_folder(config.model, config.revision, weights=True)
    checkpoint, dtype = Checkpoint(folder), getattr(torch, config.dtype)
    check_weights_fit(checkpoint.num_values() * dtype.itemsize, free_memory())

    torch.set_num_threads(1)  # A second pool would fight the kernels' own for the cores.
    ops: Ops = CpuOps(dtype, config.threads or usable_cores())
    with ThreadPoolExecutor(1) as background:
        digest = background.submit(checkpoint.digest)
        model = Decoder(spec, checkpoint, ops)
        num_blocks, max_model_len = size_pool(
            config, spec.max_positions, spec.kv_bytes_per_token(dtype), ops.kv_memory(), free_memory()
        )
        model.allocate_cache(num_blocks, max_model_len)
        batch = Batch(config.max_num_batched_tokens, config.max_num_seqs, max_model_len)
        sampler = Sampler(ops.sampling, spec.vocab_size, processors, GrammarCompiler(folder, spec.vocab_size))
        runner = ModelRunner(model.forward, ops, batch, sampler)

    info = EngineInfo(
        fingerprint=sha256(digest.result() + f"{config.dtype} {ops.kv_layout}".encode()).digest(),
        vocab_size=spec.vocab_size,
        max_model_len=max_model_len,
        max_num_seqs=config.max_num_seqs,
        kv_blocks_total=num_blocks,
    )
    return Engine(config, info, runner, SuffixDrafter() if config.speculation else None)
