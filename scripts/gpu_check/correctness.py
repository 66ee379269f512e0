"""Kernels against the reference, logits against `transformers`, and graphs and overlap against eager mode."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from engine_core.config import EngineConfig
from gpu_check.driving import generate, new_request
from gpu_check.table import Line, at_least, at_most
from sampling.kernels import Draw
from tests.workers.devices import TRITON, triton_ops
from tests.workers.operations import CHECKS, fp8_error, worst_error
from tests.workers.tiny import VOCAB_SIZE, all_logits, relative_error, save_tiny_model
from workers.build import build_engine
from workers.device import GPU
from workers.ops.reference_sampling import ReferenceSampling

ON_GPU = TRITON.is_gpu
DTYPE = torch.bfloat16 if ON_GPU else torch.float16
"""The interpreter cannot multiply bfloat16."""
UNDER_GRAPHS = ["experts, 3 of 7", "recurrence", "adapters", "captures that take turns"]


def operations() -> Iterator[Line]:
    cases = [(name, check, 0) for name, check in CHECKS.items()]
    for name, check, max_graph_tokens in cases + [(f"{name}, under graphs", CHECKS[name], 24) for name in UNDER_GRAPHS]:
        try:
            yield at_most(name, worst_error(check, triton_ops(DTYPE, max_graph_tokens)), 1e-2)
        except Exception as error:
            yield Line(name, repr(error)[-80:], passed=False)
    if not ON_GPU or torch.cuda.get_device_capability() >= (8, 9):
        yield at_most("FP8 product", fp8_error(triton_ops(DTYPE), 1024, 2048), 5e-2)


def sampling() -> Iterator[Line]:
    kernels, reference, count = triton_ops(DTYPE).sampling, ReferenceSampling(), 60 if ON_GPU else 6
    logits = 4 * torch.randn(count, 151936 if ON_GPU else 3000, generator=torch.Generator().manual_seed(0))
    logits[0], logits[1, 7], logits[2] = -torch.inf, torch.nan, logits[2].round()
    on_device = logits.to(TRITON.torch_device, copy=True)
    for settings in (0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0, 0.9, 0), (1.5, 40, 0.8, 0.01):
        draws = [Draw(row, -row, 0, row, *settings) for row in range(count)]
        wrong = (kernels.draw(on_device, draws).cpu() != reference.draw(logits, draws)).sum().item()
        yield at_most(f"draws that differ at {settings}", wrong, 0)
    ours, theirs = kernels.score(on_device, [2, 5], 20), reference.score(logits, [2, 5], 20)
    yield at_most("log totals", float(abs(ours.log_totals - theirs.log_totals).max()), 1e-4)
    yield at_most("top tokens that differ", int((ours.top_token_ids != theirs.top_token_ids).sum()), 0)
    allowed = np.random.default_rng(0).integers(-(2**31), 2**31, (2, -(-logits.shape[1] // 32)), np.int32)
    kernels.mask(on_device, [4, 3], allowed)
    reference.mask(logits, [4, 3], allowed)
    yield at_most("masked logits that differ", (on_device[2:].cpu() != logits[2:]).sum().item(), 0)


@torch.no_grad()
def logits() -> Iterator[Line]:
    token_ids = random.Random(0).choices(range(VOCAB_SIZE), k=300)
    inputs = torch.tensor([token_ids])
    for family, fields in (
        ("llama", {"head_dim": 64}),
        ("qwen3", {"head_dim": 128}),
        ("mistral", {"sliding_window": 20}),
    ):
        with tempfile.TemporaryDirectory() as folder:
            expected = save_tiny_model(folder, family, **fields)(inputs).logits[0]
            peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(TRITON.torch_device)
            limit = relative_error(peer(inputs.to(peer.device)).logits[0].cpu(), expected)
            error = relative_error(all_logits(Path(folder), triton_ops(DTYPE), token_ids).cpu(), expected)
            yield at_most(f"{family} logits, within transformers' bfloat16 error", error, limit)


def graphs_and_overlap() -> Iterator[Line]:
    """In float32, so that a product that rounds by the shape of its batch changes no token."""
    rng, count, length = random.Random(0), *((24, 60) if ON_GPU else (2, 3))
    kinds = [{"temperature": 0}, {"repetition_penalty": 1.3}, {"top_p": 0.9}, {}]
    prompts = [rng.choices(range(VOCAB_SIZE), k=rng.randint(1, length)) for _ in range(count)]
    requests = [new_request(each, length, seed=index, **kinds[index % 4]) for index, each in enumerate(prompts)]
    fast = replace(TRITON, max_graph_tokens=GPU.max_graph_tokens if ON_GPU else 2)
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder, "qwen3", head_dim=32)
        config = EngineConfig(model=folder, dtype="float32", kv_cache_tokens=1024, max_num_batched_tokens=64)

        def tokens(device):
            with closing(build_engine(config, device=device)) as engine:
                if ON_GPU and device is fast:
                    torch.cuda.set_sync_debug_mode("error")  # Any call that waits for all the device's work raises.
                    generate(engine, [new_request([1, 2, 3] * 30, 50, top_p=0.9)])
                    torch.cuda.set_sync_debug_mode("default")
                return generate(engine, requests)

        eager = tokens(replace(fast, max_graph_tokens=0, max_steps_in_flight=1))
        for name, device in ("graphs", replace(fast, max_steps_in_flight=1)), ("graphs and overlap", fast):
            same = sum(ours == theirs for ours, theirs in zip(tokens(device), eager, strict=True))
            yield at_least(f"requests with eager mode's tokens under {name}", same, count)
