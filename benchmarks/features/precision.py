"""Each precision and instruction set: its speed, and what int8 does to perplexity."""

import math
import statistics
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.features.harness import PROSE, Bench, chats, rate, serve
from cluster.offline import LLM
from tests.e2e.servers import MODEL, Server
from workers.ops.cpu.compiler import HAS_AVX512

_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
_VARIANTS = {
    "bfloat16": ([], {}),
    "int8": (["--quantization", "int8"], {}),
    "float32": (["--dtype", "float32"], {}),
}
if HAS_AVX512:
    _VARIANTS["bfloat16 on the AVX2 kernels"] = ([], _AVX2)


def speeds(bench: Bench) -> None:
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(serve("--no-speculation", *flags, env=env))
            for name, (flags, env) in _VARIANTS.items()
        }
        for clients, length in [(1, 128), (32, 32)]:
            cases = {name: partial(_speed, server, clients, length) for name, server in servers.items()}
            bench.compare(f"Precision, {clients} clients: output tokens/s", cases)


def _speed(server: Server, clients: int, length: int) -> float:
    return rate(server, chats(clients, length), clients)


def perplexity(_: Bench) -> None:
    passages = [" ".join(PROSE[start : start + 300]) for start in range(0, 48_000, 1500)]
    cases = {"bfloat16": partial(_perplexity, passages, None), "int8": partial(_perplexity, passages, "int8")}
    Bench(1).compare("Perplexity on 32 passages of the Python reference", cases)


def _perplexity(passages: list[str], quantization: str | None) -> float:
    with closing(LLM(MODEL, quantization=quantization)) as llm:
        answers = llm.complete_many(passages, max_tokens=0, echo=True, logprobs=0)
    return math.exp(
        -statistics.mean(each for answer in answers for each in answer.choices[0].logprobs.token_logprobs[1:])
    )
