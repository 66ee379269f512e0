"""One engine, as a router knows it: what it last reported, and what this router has sent it since."""

from collections.abc import Callable
from zlib import crc32

from cluster.routing.flight import Flight
from cluster.routing.link import EngineAddress
from cluster.routing.policy import Candidate
from engine_core.blocks import blocks_for
from engine_core.messages import EngineInfo, EngineLoad
from engine_core.stats import EngineStats
from engine_core.wire import ToEngine


class EngineView:
    def __init__(
        self, address: EngineAddress, info: EngineInfo, load: EngineLoad, send: Callable[[ToEngine], None]
    ) -> None:
        self.id = address.id
        self.address = address
        self.info = info
        self.load = load
        self.send = send
        self.stats: EngineStats | None = None
        self.is_listed = True
        self.is_stopping = False
        """It has said that it is draining."""
        self.solo_request_id: str | None = None
        self.has_had_suspects = False
        self.flights: dict[str, Flight] = {}
        """In the order in which they were sent."""
        self.num_pulls = 0
        """Requests on other engines that may still pull blocks from this one."""
        self.unreported: set[Flight] = set()
        """Sent, but not in `load` yet."""
        self._unreported_work: dict[float, tuple[int, int]] = {}
        """Their count, and their tokens to compute, by priority."""
        self._num_accepted = 0
        self._accepted_cached_tokens = 0
        """Of the flights that are in `load` and have not started."""
        self._key = crc32(address.id.encode())
        self._candidate: tuple[float, Candidate] | None = None

    @property
    def is_open(self) -> bool:
        """Whether it may be given requests."""
        return self.is_listed and not self.is_stopping

    @property
    def is_drained(self) -> bool:
        return not (self.is_open or self.flights or self.num_pulls)

    @property
    def num_pending_tokens(self) -> int:
        return self.load.pending_tokens + sum(tokens for _, tokens in self._unreported_work.values())

    def set_load(self, load: EngineLoad) -> None:
        self.load, self._candidate = load, None

    def add(self, flight: Flight) -> None:
        self.flights[flight.request.id] = flight
        self.unreported.add(flight)
        self._count_unreported(flight, 1)

    def accept(self, flight: Flight) -> None:
        """Note that `load` includes the flight from now on."""
        if flight in self.unreported:
            self.unreported.remove(flight)
            self._count_unreported(flight, -1)
            self._num_accepted += 1
            self._accepted_cached_tokens += flight.num_cached_tokens

    def settle(self, flight: Flight) -> None:
        """Note that the flight waits here no more. Called once for each `add`."""
        self.accept(flight)
        self._num_accepted -= 1
        self._accepted_cached_tokens -= flight.num_cached_tokens

    def queue_order(self) -> list[Flight]:
        """This router's flights in the order in which the engine would serve them, but for fairness to tenants."""
        return sorted(self.flights.values(), key=lambda flight: flight.request.priority)

    def candidate(self, priority: float) -> Candidate:
        if self._candidate is None or self._candidate[0] != priority:
            self._candidate = priority, self._describe(priority)
        return self._candidate[1]

    def _describe(self, priority: float) -> Candidate:
        load = self.load
        running = waiting = tokens = blocks = 0
        for level in load.priorities:
            if level.priority <= priority:
                running, waiting = running + level.running, waiting + level.waiting
                tokens, blocks = tokens + level.pending_tokens, blocks + level.kv_blocks
        if waiting and self._num_accepted:
            # An engine looks in its cache only when a request's turn comes, and until then counts the whole prompt.
            hits = self._accepted_cached_tokens * min(waiting, self._num_accepted) // self._num_accepted
            tokens = max(running + waiting, tokens - hits)
        # The levels count a shared block once for each request.
        blocks = min(blocks, load.kv_blocks_used + (blocks_for(tokens) if waiting else 0))
        ahead = running + waiting
        for level_priority, (count, num_tokens) in self._unreported_work.items():
            if level_priority <= priority:
                ahead, tokens, blocks = ahead + count, tokens + num_tokens, blocks + blocks_for(num_tokens)
        behind = load.running + load.waiting + len(self.unreported) - ahead
        return Candidate(self._key, self.info.max_num_seqs, self.info.kv_blocks_total, ahead, tokens, blocks, behind)

    def _count_unreported(self, flight: Flight, sign: int) -> None:
        priority = flight.request.priority
        count, tokens = self._unreported_work.pop(priority, (0, 0))
        own = len(flight.request.prompt_token_ids) + flight.num_tokens_at_placement - flight.num_cached_tokens
        if count + sign:
            self._unreported_work[priority] = count + sign, tokens + sign * own
        self._candidate = None
