"""An engine's counters and histograms since its start. They travel whole, so any one router can report them."""

from bisect import bisect_left

from msgspec import Struct, field

BUCKET_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0),
)
"""The upper bounds of every histogram's buckets. One more bucket has none."""


class Histogram(Struct, array_like=True):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    """Not cumulative."""
    total: float = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += count
        self.total += seconds * count


class GpuStats(Struct, frozen=True, array_like=True):
    """A reading that the GPU does not give is None."""

    memory_used_bytes: int | None
    memory_total_bytes: int | None
    utilization: float | None
    faults: tuple[str, ...] = ()


class EngineStats(Struct, kw_only=True, omit_defaults=True):
    running: int = 0
    waiting: int = 0
    kv_blocks_used: int = 0
    kv_blocks_leased: int = 0
    kv_blocks_total: int = 0
    gpu: GpuStats | None = None

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    pulled_blocks: int = 0
    exported_blocks: int = 0
    failed_pulls: int = 0
    expired_leases: int = 0
    preemptions: int = 0
    replays: int = 0
    nan_failures: int = 0
    sheds: int = 0
    missed_deadlines: int = 0
    finished: dict[str, int] = {}
    """By finish reason. Requests that were handed back are not among them."""

    time_to_first_token: Histogram = field(default_factory=Histogram)
    inter_token_time: Histogram = field(default_factory=Histogram)
    queue_time: Histogram = field(default_factory=Histogram)
