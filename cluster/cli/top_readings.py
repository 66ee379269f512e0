"""Reads a server's state and counters, and works out what happened between two readings."""

import math
import time
from collections import defaultdict
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from cownose import EngineStatus, TransportError
from cownose.calls import CLUSTER, Attempts, api_error


class Series(NamedTuple):
    name: str
    """Without `cownose_`."""
    engine: str
    bound: float | None = None
    """Of a histogram's bucket."""


class Reading(NamedTuple):
    time: float
    engines: list[EngineStatus]
    values: dict[Series, float]


def take_reading(http: httpx.Client) -> Reading:
    """Raises `CownoseError`."""
    engines = CLUSTER.decode(_get(http, CLUSTER.path).content).engines
    return Reading(time.monotonic(), engines, parse_metrics(_get(http, "/metrics").text))


def _get(http: httpx.Client, path: str) -> httpx.Response:
    with Attempts(0).attempt():
        response = http.get(path)
    if not response.is_success:
        raise api_error(response)
    return response


def parse_metrics(text: str) -> dict[Series, float]:
    values: dict[Series, float] = {}
    try:
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                bound = float(sample.labels["le"]) if "le" in sample.labels else None
                series = Series(sample.name.removeprefix("cownose_"), sample.labels.get("engine", ""), bound)
                values[series] = values.get(series, 0.0) + sample.value
    except ValueError as error:
        raise TransportError(f"The answer to /metrics makes no sense: {error}") from error
    return values


class Window:
    """An engine that is missing from either reading adds nothing, so that none that comes or goes makes a spike."""

    def __init__(self, first: Reading, last: Reading) -> None:
        self._seconds = last.time - first.time
        self._increases: dict[str, list[tuple[Series, float]]] = {}
        for series, value in last.values.items():
            increase = max(0.0, value - first.values.get(series, value))
            self._increases.setdefault(series.name, []).append((series, increase))

    def increase(self, counter: str, engine: str | None = None) -> float:
        increases = self._increases.get(f"{counter}_total", ())
        return sum(increase for series, increase in increases if engine in (None, series.engine))

    def rate(self, counter: str, engine: str | None = None) -> float | None:
        return self.increase(counter, engine) / self._seconds if self._seconds else None

    def quantile(self, histogram: str, share: float) -> float | None:
        """Interpolated within its bucket. None if nothing was observed."""
        counts: defaultdict[float, float] = defaultdict(float)
        for series, increase in self._increases.get(f"{histogram}_bucket", ()):
            counts[series.bound or 0.0] += increase
        rank, lower, below = share * counts[math.inf], 0.0, 0.0
        for upper, count in sorted(counts.items()):
            if count >= rank > 0:
                return lower if upper == math.inf else lower + (upper - lower) * (rank - below) / (count - below)
            lower, below = upper, count
        return None
