"""What the routing benchmarks share: a workload of long prefixes, and real engines around a model that is not there."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from engine_core.config import BLOCK_SIZE, EngineConfig
from engine_core.engine import Engine
from engine_core.executor import ChunkResult, StepPlan
from engine_core.messages import EngineInfo, NewRequest

VOCAB_SIZE = 49152
_TOKEN_IDS = tuple(range(1000, 40000))


class Prompts:
    """Each is one of `num_prefixes` prefixes, drawn evenly, and a tail of its own. With 0, no two share a block."""

    def __init__(self, num_prefixes: int, prefix_tokens: int, tail_tokens: int) -> None:
        self._random = random.Random(num_prefixes)
        self._prefix_tokens, self._tail_tokens = prefix_tokens, tail_tokens
        self.prefixes = [self._draw(prefix_tokens) for _ in range(num_prefixes)]

    def next(self) -> list[int]:
        prefix = self._random.choice(self.prefixes) if self.prefixes else self._draw(self._prefix_tokens)
        return prefix + self._draw(self._tail_tokens)

    def _draw(self, count: int) -> list[int]:
        return self._random.choices(_TOKEN_IDS, k=count)


@dataclass
class TimedExecutor:
    """Always samples the same word. A step takes a fixed time, and more for each token in it."""

    step_seconds: float
    token_seconds: float = 0.0
    sleep: Callable[[float], None] = time.sleep
    max_steps_in_flight = 1
    step_overhead = 1.0

    def use_idle_time(self) -> bool:
        return False

    def takes_drafts(self, request: NewRequest) -> bool:
        return False

    def prepare(self, request: NewRequest) -> None:
        return None

    def submit(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        if seconds := self.step_seconds + self.token_seconds * sum(chunk.stop - chunk.start for chunk in plan.chunks):
            self.sleep(seconds)
        return lambda: [ChunkResult((260,) if chunk.samples else ()) for chunk in plan.chunks]

    def close(self) -> None:
        pass


def timed_engine(config: EngineConfig, executor: TimedExecutor) -> Engine:
    assert config.kv_cache_tokens
    info = EngineInfo(
        fingerprint=b"timed",
        vocab_size=VOCAB_SIZE,
        max_model_len=min(8192, config.kv_cache_tokens),
        max_num_seqs=config.max_num_seqs,
        kv_blocks_total=config.kv_cache_tokens // BLOCK_SIZE,
    )
    return Engine(config, info, executor, None)
