"""Sums up a run's outcomes as throughputs and percentiles."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec import Struct

from cluster.bench.load import Load, Outcome


class Spread(Struct, frozen=True):
    """In milliseconds. A percentile is the least measured value with that share of all at or below it."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Summary(Struct, frozen=True, kw_only=True):
    """Failed requests count only in `errors` and `seconds`. A spread is None if nothing was measured for it."""

    load: Load
    seconds: float
    succeeded: int
    errors: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    first_token_ms: Spread | None
    gap_ms: Spread | None
    """Between events with output. An event may hold several tokens."""
    per_token_ms: Spread | None
    """Each request's mean time for a token after its first."""
    latency_ms: Spread | None


def summarize(load: Load, outcomes: Sequence[Outcome]) -> Summary:
    seconds = max(each.ended_at for each in outcomes) - min(each.started_at for each in outcomes)
    good = [each for each in outcomes if each.error is None]
    streamed = [each for each in good if each.token_times]
    output_tokens = sum(each.output_tokens for each in good)
    return Summary(
        load=load,
        seconds=round(seconds, 4),
        succeeded=len(good),
        errors=dict(Counter(each.error for each in outcomes if each.error is not None).most_common()),
        prompt_tokens=sum(each.prompt_tokens for each in good),
        cached_tokens=sum(each.cached_tokens for each in good),
        output_tokens=output_tokens,
        requests_per_second=round(len(good) / seconds, 4),
        output_tokens_per_second=round(output_tokens / seconds, 2),
        first_token_ms=_spread(each.token_times[0] - each.started_at for each in streamed),
        gap_ms=_spread(later - earlier for each in streamed for earlier, later in pairwise(each.token_times)),
        per_token_ms=_spread(
            (each.ended_at - each.token_times[0]) / (each.output_tokens - 1)
            for each in streamed
            if each.output_tokens > 1
        ),
        latency_ms=_spread(each.ended_at - each.started_at for each in good),
    )


def _spread(seconds: Iterable[float]) -> Spread | None:
    if not (values := sorted(seconds)):
        return None
    percentiles = (values[math.ceil(percent * len(values) / 100) - 1] for percent in (50, 90, 99, 100))
    return Spread(*(round(1000 * value, 3) for value in (sum(values) / len(values), *percentiles)))
