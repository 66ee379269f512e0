"""Decides where a request runs and where its blocks come from, by giving the policy what the router knows."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from cluster.config import RoutingPolicy
from cluster.routing.flight import Flight
from cluster.routing.index import BlockIndex
from cluster.routing.policy import TYPICAL_OUTPUT_TOKENS, Demand, cheapest, pull_pays, round_robin
from cluster.routing.view import EngineView
from engine_core.config import BLOCK_SIZE
from engine_core.messages import BlockEvents
from engine_core.wire import Resync

_MAX_DECODER_PROMPT_TOKENS = 2 * BLOCK_SIZE
"""A decode engine computes this much itself: handing a request over costs it about as much."""
_MAX_MOVES_WEIGHED = 64
"""For each look at the queues, which keeps that look short however long they are."""


class Placement(NamedTuple):
    engine: EngineView
    num_cached_tokens: int = 0
    hashes: Sequence[bytes] = ()
    source: EngineView | None = None
    """A peer to pull blocks from."""
    is_exported: bool = False


class _Prospects(NamedTuple):
    demand: Demand
    hashes: dict[bytes, list[bytes]]
    """By fingerprint."""
    depths: dict[str, int]

    def cached_tokens(self, engine: EngineView) -> int:
        return self.depths.get(engine.id, 0) * BLOCK_SIZE


class Placer:
    def __init__(self, policy: RoutingPolicy, kv_transfer: bool) -> None:
        self.engines: dict[str, EngineView] = {}
        self.index = BlockIndex()
        self._policy = policy
        self._kv_transfer = kv_transfer
        self._turns = {"prefill": count(), "decode": count()}
        self._had_queue: set[EngineView] = set()

    def add(self, engine: EngineView, snapshot: BlockEvents) -> None:
        self.engines[engine.id] = engine
        if self._needs_index:
            for other in self.engines.values():
                if other.id not in self.index:
                    self.index.add(other.id)
                    if other is not engine:  # It was alone, so its events were not followed.
                        other.send(Resync())
            self.index.apply(engine.id, snapshot)

    def remove(self, engine: EngineView) -> None:
        del self.engines[engine.id]
        self.index.remove(engine.id)
        if not self._needs_index:
            self.index = BlockIndex()
            for other in self.engines.values():
                for flight in other.flights.values():
                    flight.expected_hashes = ()

    def follow(self, engine: EngineView, events: BlockEvents) -> None:
        if engine.id in self.index and not self.index.apply(engine.id, events):
            engine.send(Resync())

    def eligible(self, flight: Flight) -> list[EngineView]:
        """The engines on which the flight would come out as it would have where it began, or else nearly so."""
        call, length = flight.call, flight.num_tokens + flight.num_tokens_left
        engines = [engine for engine in self.engines.values() if engine.is_open]
        if call.is_bound and (origin := call.origin):
            matching = [engine for engine in engines if engine.info.fingerprint == origin.fingerprint]
            digest = origin.weights_digest or None  # An engine that gives none is like no other.
            engines = matching or [engine for engine in engines if engine.info.weights_digest == digest]
        # A shorter context is better than no engine: the stream then ends there, with the reason `length`.
        return [engine for engine in engines if engine.info.max_model_len >= length] or engines

    def place(self, flight: Flight, num_rows: int, previous: EngineView | None) -> Placement | None:
        """Choose for a flight and `num_rows - 1` more with the same prompt. `previous` has just handed it back."""
        engines = self.eligible(flight)
        if previous:
            engines = [engine for engine in engines if engine is not previous] or [previous]
        if not engines:
            return None
        if len(self.engines) == 1:
            return Placement(engines[0])
        prospects = self._prospects(flight, num_rows, engines)
        engine = self._choose(flight, prospects, self._decoders(engines))
        is_exported = False
        missing = flight.num_tokens - prospects.cached_tokens(engine)
        if not flight.token_ids and missing > _MAX_DECODER_PROMPT_TOKENS and not self._only_prefills(engine):
            fingerprint = engine.info.fingerprint
            if prefillers := [e for e in engines if self._only_prefills(e) and e.info.fingerprint == fingerprint]:
                engine, is_exported = self._choose(flight, prospects, prefillers), True
        hashes, cached = prospects.hashes.get(engine.info.fingerprint, []), prospects.cached_tokens(engine)
        if flight.is_exported and flight.token_ids and previous and previous is not engine:
            source: EngineView | None = previous
        else:
            source = self._source(engine, hashes, cached)
        return Placement(engine, cached, hashes, source, is_exported)

    def misplaced(self) -> Iterator[Flight]:
        """Flights that seem to be waiting, and that the policy would now start at once on another engine."""
        had_queue, self._had_queue = self._had_queue, {e for e in self.engines.values() if e.load.waiting}
        if self._policy == "round_robin" or len(self.engines) == 1:
            return
        # Every request waits for the step in progress. Only a queue that is seen twice is a real one.
        waiting = [flight for e in self.engines.values() if e in had_queue for flight in _likely_waiting(e)]
        waiting.sort(key=lambda flight: flight.request.priority)
        moved: dict[tuple[EngineView | None, int], list[Flight]] = {}
        for flight in waiting[:_MAX_MOVES_WEIGHED]:
            if target := self._better_engine(flight, moved):
                moved.setdefault((flight.engine, -1), []).append(flight)
                moved.setdefault((target, 1), []).append(flight)
                yield flight

    def _better_engine(
        self, flight: Flight, moved: dict[tuple[EngineView | None, int], list[Flight]]
    ) -> EngineView | None:
        priority, current = flight.request.priority, flight.engine
        assert current
        engines = [
            engine
            for engine in self.eligible(flight)
            if self._only_prefills(engine) == self._only_prefills(current)
            and not any(level.waiting for level in engine.load.priorities if level.priority <= priority)
        ]
        if not engines or current in engines:
            return None
        if flight.source and current.load.running < current.info.max_num_seqs:  # It waits only for its blocks.
            return None
        engines.append(current)
        prospects = self._prospects(flight, 1, engines)
        candidates = []
        for engine in engines:
            candidate = engine.candidate(priority)
            coming, going = moved.get((engine, 1), []), moved.get((engine, -1), [])
            if engine is current:
                going = [*going, flight]
            if coming or going:
                tokens = sum(f.num_tokens for f in coming) - sum(f.num_tokens - f.num_cached_tokens for f in going)
                candidate = candidate._replace(
                    requests_ahead=max(0, candidate.requests_ahead + len(coming) - len(going)),
                    tokens_ahead=max(0, candidate.tokens_ahead + tokens),
                    blocks_ahead=candidate.blocks_ahead + max(0, tokens) // BLOCK_SIZE,
                )
            candidates.append(candidate)
        # The index expects the flight's own blocks at its engine, which says nothing about what is there.
        cached = [*map(prospects.cached_tokens, engines[:-1]), flight.num_cached_tokens]
        best = cheapest(prospects.demand, candidates, cached)
        is_better = engines[best] is not current and candidates[best].has_room(prospects.demand, cached[best])
        return engines[best] if is_better else None

    @property
    def _needs_index(self) -> bool:
        return len(self.engines) > 1 and (self._policy == "cache_aware" or self._kv_transfer)

    def _only_prefills(self, engine: EngineView) -> bool:
        """Roles mean nothing where blocks cannot move."""
        return engine.info.role == "prefill" and self._kv_transfer and engine.info.block_bytes > 0

    def _decoders(self, engines: list[EngineView]) -> list[EngineView]:
        return [engine for engine in engines if not self._only_prefills(engine)] or engines

    def _prospects(self, flight: Flight, num_rows: int, engines: list[EngineView]) -> _Prospects:
        fingerprints = {engine.info.fingerprint for engine in engines} if self._needs_index else ()
        hashes = {fingerprint: flight.reusable_hashes(fingerprint) for fingerprint in sorted(fingerprints)}
        depths: dict[str, int] = {}
        affinity = hash(flight.request.id)  # With no block to agree on, routers had better not agree.
        for chain in hashes.values():
            depths |= (own := self.index.match(chain))
            if chain:
                affinity = int.from_bytes(chain[min(max(own.values(), default=0), len(chain) - 1)][:7])
        num_output_tokens = max(1, min(flight.num_tokens_left, TYPICAL_OUTPUT_TOKENS))
        return _Prospects(Demand(flight.num_tokens, num_output_tokens, num_rows, affinity), hashes, depths)

    def _choose(self, flight: Flight, prospects: _Prospects, engines: list[EngineView]) -> EngineView:
        if self._policy == "round_robin":
            turns = self._turns["prefill" if self._only_prefills(engines[0]) else "decode"]
            return engines[round_robin(next(turns), len(engines))]
        priority = flight.request.priority
        candidates = [engine.candidate(priority) for engine in engines]
        return engines[cheapest(prospects.demand, candidates, list(map(prospects.cached_tokens, engines)))]

    def _source(self, engine: EngineView, hashes: Sequence[bytes], num_cached_tokens: int) -> EngineView | None:
        if not self._kv_transfer or num_cached_tokens == len(hashes) * BLOCK_SIZE:
            return None
        depths = self.index.match(hashes, with_expected=False)
        if not depths:
            return None
        peer = self.engines[max(depths, key=lambda id_: (depths[id_], -self.engines[id_].num_pulls))]
        gain = depths[peer.id] * BLOCK_SIZE - num_cached_tokens
        return peer if gain > 0 and pull_pays(gain, engine.info.block_bytes, engine.load, peer.load) else None


def _likely_waiting(engine: EngineView) -> list[Flight]:
    """An engine says how many wait, but not which. Asking for one that runs does no harm. The last come first."""
    if not engine.load.waiting:
        return []
    accepted = [flight for flight in engine.queue_order() if flight not in engine.unreported]
    return accepted[: -engine.load.waiting - 1 : -1]
