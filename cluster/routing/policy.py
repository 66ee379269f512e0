"""Chooses the engine for a request. Pure functions of what the router knows, so they can be tested and simulated."""

from collections.abc import Sequence
from typing import NamedTuple

from engine_core.config import BLOCK_SIZE
from engine_core.messages import EngineLoad

TYPICAL_OUTPUT_TOKENS = 64
"""`max_tokens` is only a limit, and often the whole context. No request is expected to generate more than this."""
_MIN_RECOMPUTE_WEIGHT, _MAX_RECOMPUTE_WEIGHT = 3, 8
_UNMEASURED_PULL_BYTES_PER_SECOND = 100e6
_ROUND_TRIP_SECONDS = 0.002


class Demand(NamedTuple):
    """A request, or the choices of one prompt, which stay together so that it is computed once."""

    num_tokens: int
    num_output_tokens: int = TYPICAL_OUTPUT_TOKENS
    num_rows: int = 1
    affinity: int = 0
    """From the first block that no engine has. It breaks ties, in the same way in every router."""


class Candidate(NamedTuple):
    """An engine, as a request of one priority finds it. Work of worse priority gives way, so it is not ahead."""

    key: int
    """From the engine's id."""
    max_num_seqs: int
    kv_blocks_total: int
    requests_ahead: int = 0
    tokens_ahead: int = 0
    """Known and not computed yet."""
    blocks_ahead: int = 0
    requests_behind: int = 0

    def has_room(self, demand: Demand, num_cached_tokens: int) -> bool:
        """Whether the request would get a row and its blocks without waiting for another to end."""
        num_blocks = self.blocks_ahead + (demand.num_tokens - num_cached_tokens) // BLOCK_SIZE
        return self.requests_ahead < self.max_num_seqs and num_blocks < self.kv_blocks_total


def cheapest(demand: Demand, candidates: Sequence[Candidate], cached_tokens: Sequence[int]) -> int:
    """Return the index of the engine where the request costs itself and others the least time, counted in tokens.

    `cached_tokens` is how much of the request each candidate holds, or is about to.
    """
    any_idle = not all(candidate.requests_ahead for candidate in candidates)
    # Each step that two requests share makes both wait for one more token.
    sharing = 2 * demand.num_output_tokens * demand.num_rows

    def cost(index: int) -> tuple[bool, int, int, int]:
        candidate, cached = candidates[index], cached_tokens[index]
        ahead = candidate.requests_ahead
        # Computing a prompt holds up all who are there, and its blocks push others out of the cache. The upper limit
        # lets a hot prefix spread to engines that are busy, too.
        weight = min(_MIN_RECOMPUTE_WEIGHT + ahead, _MAX_RECOMPUTE_WEIGHT)
        tokens = weight * (demand.num_tokens - cached) + candidate.tokens_ahead + sharing * ahead
        must_wait = ahead > 0 and not candidate.has_room(demand, cached)
        if must_wait:
            tokens += TYPICAL_OUTPUT_TOKENS * ahead
        return must_wait and any_idle, tokens, candidate.requests_behind, hash((demand.affinity, candidate.key))

    return min(range(len(candidates)), key=cost)


def round_robin(turn: int, num_candidates: int) -> int:
    """The baseline, which knows nothing of caches or load."""
    return turn % num_candidates


def pull_pays(num_tokens: int, block_bytes: int, puller: EngineLoad, source: EngineLoad) -> bool:
    """Whether an engine gets the blocks of these tokens sooner from a peer than by computing them."""
    tokens_per_second = puller.prefill_tokens_per_second or source.prefill_tokens_per_second
    if not (tokens_per_second and block_bytes):
        return False
    bytes_per_second = puller.pull_bytes_per_second or _UNMEASURED_PULL_BYTES_PER_SECOND
    wait = _ROUND_TRIP_SECONDS + source.step_seconds + puller.step_seconds  # Each end acts between two steps.
    return wait + num_tokens // BLOCK_SIZE * block_bytes / bytes_per_second < num_tokens / tokens_per_second
