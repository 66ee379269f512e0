"""Times real shapes with random weights, beside `transformers` and the GPU's own ceilings. All decoding is greedy."""

import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from engine_core.config import EngineConfig
from gpu_check.driving import generate, new_request
from gpu_check.table import Line, at_least
from workers.build import build_engine
from workers.device import GPU, choose_device
from workers.models.spec import read_spec

ON_GPU = choose_device().is_gpu
DEVICE = GPU if ON_GPU else replace(GPU, torch_device=torch.device("cpu"), max_graph_tokens=0)
SMALL, LARGE = "Qwen3-0.6B", "Llama-3.1-8B"
FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {SMALL: ("qwen3", 151936, 1024, 3072, 28, 16), LARGE: ("llama", 128256, 4096, 14336, 32, 32)}
NUM_REQUESTS, SHORTEST, LONGEST = (256, 100, 1024) if ON_GPU else (2, 2, 4)


def model_config(name: str):
    family, *sizes = SHAPES[name]
    fields = dict(zip(FIELDS, sizes if ON_GPU else (128, 32, 32, 1, 2), strict=True))
    fields |= {"num_key_value_heads": 8 if ON_GPU else 1, "head_dim": 128, "max_position_embeddings": 4096}
    return AutoConfig.for_model(family, tie_word_embeddings=name == SMALL, **fields)


def workload() -> list[tuple[list[int], int]]:
    rng = random.Random(0)
    lengths = [(rng.randint(SHORTEST, LONGEST), rng.randint(SHORTEST, LONGEST)) for _ in range(NUM_REQUESTS)]
    return [(rng.choices(range(100), k=num_inputs), num_outputs) for num_inputs, num_outputs in lengths]


def target(value: float) -> float | None:
    """The targets are an H100's."""
    return value if ON_GPU and "H100" in torch.cuda.get_device_name() else None


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    synchronize = torch.cuda.synchronize if ON_GPU else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


def ceilings() -> tuple[float, float]:
    """Bytes read and written each second by a copy, and operations each second in a bfloat16 product."""
    side = 8192 if ON_GPU else 64
    source = torch.randn(8 * side, side, dtype=torch.bfloat16, device=DEVICE.torch_device)
    copy, multiply = partial(torch.empty_like(source).copy_, source), partial(torch.mm, source[:side], source[:side].T)
    copy(), multiply()
    return 2 * source.nbytes / seconds(copy, 20), 2 * side**3 / seconds(multiply, 20)


def time_engine(name: str, quantization: str | None = None) -> Iterator[Line]:
    label, is_small = f"{name} in FP8" if quantization else name, name == SMALL
    if quantization and ON_GPU and torch.cuda.get_device_capability() < (8, 9):
        yield Line(label, "this GPU has no FP8")
        return
    bandwidth, arithmetic = ceilings()
    if is_small:
        yield at_least("copy, GB/s", bandwidth / 1e9, None)
        yield at_least("bfloat16 product, TFLOP/s", arithmetic / 1e12, None)
    with tempfile.TemporaryDirectory() as folder:
        model_config(name).save_pretrained(folder)
        spec = read_spec(Path(folder)).body
        # Random weights repeat themselves, so drafts would flatter the engine.
        settings = {"speculation": False, "max_num_seqs": NUM_REQUESTS, "max_num_batched_tokens": 8 * NUM_REQUESTS}
        dtype = "bfloat16" if ON_GPU else "float32"
        config = EngineConfig(model=folder, load_format="random", dtype=dtype, quantization=quantization, **settings)
        engine = build_engine(config, device=DEVICE)
    with closing(engine):
        generate(engine, [new_request([1] * LONGEST, 2, temperature=0)])
        stream = [new_request([2] * SHORTEST, LONGEST // 2, temperature=0)]
        rate = LONGEST // 2 / seconds(partial(generate, engine, stream))
        yield at_least(f"{label}, one stream, tokens/s", rate, target(900) if is_small else None)
        if not quantization:
            num_read = spec.num_values() - (0 if spec.ties_embeddings else spec.vocab_size * spec.hidden_size)
            share = 100 * rate * 2 * num_read / bandwidth
            yield at_least(f"{label}, one stream, % of the copy's bandwidth", share, None if is_small else target(80))
        requests = [new_request(*each, temperature=0) for each in workload()]
        rate = sum(count for _, count in workload()) / seconds(partial(generate, engine, requests))
        yield at_least(f"{label}, batch, output tokens/s", rate, target(18_000) if is_small else None)


def time_peer(name: str) -> Iterator[Line]:
    with DEVICE.torch_device:
        model = AutoModelForCausalLM.from_config(model_config(name), dtype=torch.bfloat16).eval()
    generation = GenerationConfig(do_sample=False, max_new_tokens=LONGEST, eos_token_id=-1, pad_token_id=0)
    with model.continuous_batching_context_manager(generation_config=generation, **peer_settings()) as manager:

        def run(requests):
            for prompt, count in requests:
                manager.add_request(prompt, max_new_tokens=count)
            results = [manager.get_result(timeout=300) for _ in requests]
            if sum(len(each.generated_tokens) for each in results if each) != sum(count for _, count in requests):
                raise RuntimeError("transformers did not generate every token.")

        run([([1] * SHORTEST, 2)])
        rate = sum(count for _, count in workload()) / seconds(partial(run, workload()))
    yield at_least(f"{name}, transformers' batch, output tokens/s", rate, None)


def peer_settings() -> dict:
    """Its defaults, except in a rehearsal, where it would take most of the host's memory."""
    if ON_GPU:
        return {}
    from transformers import ContinuousBatchingConfig

    return {"continuous_batching_config": ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)}


def comparisons(lines: list[Line]) -> list[Line]:
    results, ratios = {line.name: line.result for line in lines}, []
    for name in SMALL, LARGE:
        pair = [results.get(f"{name}, {whose}batch, output tokens/s") for whose in ("", "transformers' ")]
        if all(pair):
            ours, theirs = (float(each.replace(",", "")) for each in pair)
            limit = target(2) if name == SMALL else None
            ratios.append(at_least(f"{name}, batch, times transformers", ours / theirs, limit))
    return ratios


small_model, large_model = partial(time_engine, SMALL), partial(time_engine, LARGE)
large_model_in_fp8 = partial(time_engine, LARGE, "fp8")
small_peer, large_peer = partial(time_peer, SMALL), partial(time_peer, LARGE)
