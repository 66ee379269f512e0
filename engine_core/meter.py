"""Keeps an engine's statistics and measures its speed."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from engine_core.load import Ratio
from engine_core.messages import RequestOutput
from engine_core.request import Request
from engine_core.stats import EngineStats, GpuStats

logger = logging.getLogger(__name__)

ReadGpu = Callable[[], GpuStats | None]


class Meter:
    def __init__(self, read_gpu: ReadGpu | None) -> None:
        self.stats = EngineStats()
        self.prefill_tokens_per_second = Ratio()
        self.step_seconds = Ratio()
        self._stepped_at = 0.0
        self._read_gpu = read_gpu
        self._gpu_thread = ThreadPoolExecutor(1, thread_name_prefix="gpu-readings")
        self._gpu_reading: Future[GpuStats | None] | None = None

    def count_step(self, num_prefill_tokens: int, submitted_at: float, now: float) -> None:
        # A step that overlaps the one before it starts only when that one ends.
        seconds, self._stepped_at = now - max(submitted_at, self._stepped_at), now
        if num_prefill_tokens:
            # Without the fixed cost of a step, or short prompts would make long ones look dear to recompute.
            self.prefill_tokens_per_second.add(num_prefill_tokens, max(seconds - self.step_seconds.value, seconds / 4))
        else:
            self.step_seconds.add(seconds, 1)

    def count_prompt(self, request: Request, now: float) -> None:
        self.stats.prompt_tokens += len(request.spec.prompt_token_ids)
        self.stats.cached_tokens += request.num_cached_tokens or 0
        self.stats.time_to_first_token.observe(now - request.submitted_at)

    def count_tokens(self, request: Request, count: int, now: float) -> None:
        self.stats.generated_tokens += count
        if request.last_token_at is not None:
            self.stats.inter_token_time.observe((now - request.last_token_at) / count, count)
        request.last_token_at = now

    def count_end(self, output: RequestOutput) -> None:
        stats = self.stats
        if output.finish_reason and not output.handed_back:
            stats.finished[output.finish_reason] = stats.finished.get(output.finish_reason, 0) + 1
        if failure := output.failure:
            stats.nan_failures += failure.kind == "nan"
            stats.sheds += failure.kind == "overloaded"
            # Only the kind: a grammar's or a processor's message can quote the request.
            level = logging.WARNING if failure.kind in ("nan", "internal") else logging.INFO
            logger.log(level, "Request %r failed: %s.", output.request_id, failure.kind)

    def refresh_gpu(self) -> None:
        """Take the last reading and start the next. A driver can take longer over it than over a step."""
        reading = self._gpu_reading
        if self._read_gpu and (reading is None or reading.done()):
            self.stats.gpu = reading.result() if reading and not reading.exception() else None
            self._gpu_reading = self._gpu_thread.submit(self._read_gpu)

    def close(self) -> None:
        self._gpu_thread.shutdown(wait=False)
