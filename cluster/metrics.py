"""The whole cluster's metrics as Prometheus text, from the statistics that every engine sends to every router."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from cluster.routing.interface import Engines
from engine_core.messages import FinishReason
from engine_core.stats import BUCKET_SECONDS, EngineStats

# Each maps a field of the statistics to its metric's name and description.
_GAUGES = {
    "running": ("requests_running", "Requests that hold a row."),
    "waiting": ("requests_waiting", "Requests that are queued, preempted or parked."),
    "kv_blocks_used": ("kv_blocks_used", "KV blocks held by running requests."),
    "kv_blocks_leased": ("kv_blocks_leased", "KV blocks kept for a peer to pull."),
    "kv_blocks_total": ("kv_blocks_capacity", "The size of the KV pool."),
}
_GPU_GAUGES = {
    "memory_used_bytes": ("gpu_memory_used_bytes", "GPU memory in use, by any process."),
    "memory_total_bytes": ("gpu_memory_capacity_bytes", "The GPU's memory."),
    "utilization": ("gpu_utilization_ratio", "The share of recent time in which the GPU ran a kernel."),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "cached_tokens": ("cached_tokens", "Prompt tokens found in the cache or pulled from a peer."),
    "generated_tokens": ("generated_tokens", "Tokens generated."),
    "accepted_drafts": ("accepted_draft_tokens", "Drafted tokens that were right."),
    "rejected_drafts": ("rejected_draft_tokens", "Drafted tokens that were wrong."),
    "pulled_blocks": ("pulled_blocks", "KV blocks taken from peers."),
    "exported_blocks": ("exported_blocks", "KV blocks given to peers."),
    "failed_pulls": ("failed_pulls", "Pulls that broke or timed out, and were recomputed."),
    "expired_leases": ("expired_leases", "Exports that no peer pulled in time."),
    "preemptions": ("preemptions", "Times that a running request gave up its row and blocks."),
    "replays": ("replays", "Requests taken over from a lost or draining engine."),
    "nan_failures": ("nan_failures", "Requests failed for NaN logits."),
    "sheds": ("sheds", "Requests refused because the queue was full or they waited too long."),
    "missed_deadlines": ("missed_deadlines", "Requests aborted at their deadline."),
}
_HISTOGRAMS = {
    "time_to_first_token": ("time_to_first_token_seconds", "From a router's submitting a request to its first token."),
    "inter_token_time": ("inter_token_seconds", "Between a request's tokens. Those of one step share its time."),
    "queue_time": ("queue_seconds", "From a router's submitting a request to its first step."),
}
_PREFIX = "cownose_"
_LABELS = ("model", "engine")
_BOUNDS = (*map(str, BUCKET_SECONDS), "+Inf")


def render(models: Mapping[str, Engines]) -> bytes:
    return generate_latest(_Snapshot({name: engines.stats() for name, engines in models.items()}))


class _Snapshot(Collector):
    def __init__(self, models: Mapping[str, Mapping[str, EngineStats]]) -> None:
        self._models = models
        self._engines = {(model, engine): stats for model in models for engine, stats in models[model].items()}

    def collect(self) -> Iterator[Metric]:
        engines = GaugeMetricFamily(_PREFIX + "engines", "Engines that report to this router.", labels=["model"])
        for model, own in self._models.items():
            engines.add_metric([model], len(own))
        yield engines
        yield from _read(GaugeMetricFamily, _GAUGES, self._engines)
        yield from _read(CounterMetricFamily, _COUNTERS, self._engines)
        yield self._finished()
        yield from self._histograms()
        yield from self._gpus()

    def _finished(self) -> Metric:
        family = CounterMetricFamily(_PREFIX + "finished_requests", "Requests ended.", labels=(*_LABELS, "reason"))
        for labels, stats in self._engines.items():
            for reason in get_args(FinishReason):  # A series that starts above 0 hides its first increase.
                family.add_metric((*labels, reason), stats.finished.get(reason, 0))
        return family

    def _histograms(self) -> Iterator[Metric]:
        for field, (name, description) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(_PREFIX + name, description, labels=_LABELS)
            for labels, stats in self._engines.items():
                histogram = getattr(stats, field)
                family.add_metric(
                    labels, list(zip(_BOUNDS, accumulate(histogram.counts), strict=True)), histogram.total
                )
            yield family

    def _gpus(self) -> Iterator[Metric]:
        gpus = {labels: stats.gpu for labels, stats in self._engines.items() if stats.gpu}
        yield from _read(GaugeMetricFamily, _GPU_GAUGES, gpus)
        faults = GaugeMetricFamily(_PREFIX + "gpu_fault", "1 while NVML reports it.", labels=(*_LABELS, "fault"))
        for labels, gpu in gpus.items():
            for fault in gpu.faults:
                faults.add_metric((*labels, fault), 1)
        yield faults


def _read(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    fields: Mapping[str, tuple[str, str]],
    sources: Mapping[tuple[str, str], object],
) -> Iterator[Metric]:
    for field, (name, description) in fields.items():
        family = kind(_PREFIX + name, description, labels=_LABELS)
        for labels, source in sources.items():
            if (value := getattr(source, field)) is not None:
                family.add_metric(labels, value)
        yield family
