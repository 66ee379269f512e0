"""Keeps every request going until it ends: sends it to an engine, and replays it when that one is lost or gives it up.

It does no I/O and reads no clock but the one that it is given, so a simulation runs the very same code.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from cluster.routing.flight import Call, Flight
from cluster.routing.placement import Placement, Placer
from cluster.routing.view import EngineView
from engine_core.config import BLOCK_SIZE
from engine_core.messages import BlockEvents, Failure, NewRequest, RequestOutput
from engine_core.wire import Abort, ProtocolError, Report, Withdraw, pack_requests

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, placer: Placer, clock: Callable[[], float]) -> None:
        self.placer = placer
        self.stranded: dict[Flight, float] = {}
        """Those that no engine can take now, and since when."""
        self._clock = clock
        self._flights: dict[str, Flight] = {}

    def __len__(self) -> int:
        return len(self._flights)

    def submit(self, call: Call, requests: Sequence[NewRequest]) -> str:
        """Send some of a call's requests. Return the id of the first one's engine, if it has one."""
        groups: list[list[Flight]] = []
        for request in requests:
            flight = self._flights[request.id] = Flight(request, call, list(request.output_token_ids))
            if groups and _share_prompt(groups[-1][0].request, request):
                groups[-1].append(flight)
            else:
                groups.append([flight])
        self._dispatch(groups)
        engine = groups[0][0].engine
        return engine.id if engine else ""

    def abort(self, request_ids: Iterable[str]) -> None:
        by_engine: defaultdict[EngineView, list[str]] = defaultdict(list)
        for request_id in request_ids:
            if flight := self._flights.get(request_id):
                if flight.engine:
                    by_engine[flight.engine].append(request_id)
                self._forget(flight)
        for engine, own in by_engine.items():
            engine.send(Abort(own))

    def add_engine(self, engine: EngineView, snapshot: BlockEvents) -> None:
        self.placer.add(engine, snapshot)
        self.retry_stranded()

    def retry_stranded(self) -> None:
        self._dispatch([flight] for flight in sorted(self.stranded, key=lambda flight: flight.request.priority))

    def remove_engine(self, engine: EngineView, reason: str) -> None:
        """The engine's link is closed. What it had goes on elsewhere, except for a request that is seen to kill it."""
        self.placer.remove(engine)
        flights = engine.queue_order()
        culprit = engine.flights.get(engine.solo_request_id or "")
        for position, flight in enumerate(flights):
            if culprit is None:
                flight.witness_loss(may_have_run=position < engine.info.max_num_seqs)
            self._unplace(flight)
            flight.is_replay, flight.is_exported = True, False
        for flight in flights:
            if flight is culprit or flight.is_guilty:
                self.fail(flight, "Engines kept being lost while they had this request, so it is not tried again.")
            else:
                note = "Request %s lost engine %s after %d tokens (%s), and will be replayed."
                logger.info(note, flight.request.id, engine.id, len(flight.token_ids), reason)
        self._dispatch([flight] for flight in flights)

    def report(self, engine: EngineView, report: Report) -> None:
        """The path of every token."""
        engine.set_load(report.load)
        if report.blocks:
            self.placer.follow(engine, report.blocks)
        if report.stats:
            engine.stats = report.stats
        flights, handed_back = engine.flights, []
        for output in report.outputs:
            flight = flights.get(output.request_id)
            if flight is None:  # It was aborted while this output was on its way.
                continue
            flight.token_ids += output.token_ids
            if not flight.is_started:
                self._note_early_output(engine, flight, output)
            if output.finish_reason is not None:
                if output.handed_back:
                    self._unplace(flight)
                    handed_back.append([flight])
                    output.finish_reason, output.handed_back = None, False
                else:
                    flight.call.has_produced = True
                    self._forget(flight)
            flight.call.deliver(output)
        if handed_back:
            self._replay_handed_back(engine, handed_back)

    def review(self) -> None:
        """Ask engines for the requests that would be better off elsewhere. Due several times a second."""
        waiting: defaultdict[EngineView | None, list[str]] = defaultdict(list)
        for flight in self.placer.misplaced():
            waiting[flight.engine].append(flight.request.id)
        for engine in self.placer.engines.values():
            if engine in waiting:
                engine.send(Withdraw(waiting[engine]))
            if engine.has_had_suspects or not engine.is_open:
                self._recall(engine)

    def fail(self, flight: Flight, message: str) -> None:
        logger.error("Request %s failed: %s", flight.request.id, message)
        self._end(flight, Failure("internal", message))

    def _recall(self, engine: EngineView) -> None:
        """Take back what can leave a draining engine, and suspects that have shown themselves harmless."""
        recalled = []
        for request_id, flight in engine.flights.items():
            if flight.is_recalled:
                continue
            if flight.has_served_probation or (not engine.is_open and self.placer.eligible(flight)):
                flight.is_recalled = True
                recalled.append(request_id)
        if recalled:
            engine.send(Withdraw(recalled, even_if_running=True))

    def _note_early_output(self, engine: EngineView, flight: Flight, output: RequestOutput) -> None:
        if output.token_ids:
            self._settle(engine, flight)
            flight.is_started = flight.call.has_produced = True
        else:
            engine.accept(flight)

    def _replay_handed_back(self, engine: EngineView, groups: list[list[Flight]]) -> None:
        for (flight,) in groups:
            if flight.has_served_probation:
                flight.acquit()
            if not engine.is_open:
                flight.is_replay = True
                note = "Request %s leaves draining engine %s after %d tokens."
                logger.info(note, flight.request.id, engine.id, len(flight.token_ids))
        self._dispatch(groups, previous=engine)

    def _dispatch(self, groups: Iterable[list[Flight]], previous: EngineView | None = None) -> None:
        # A frame holds one call's requests only, so one that cannot be sent fails no other call.
        frames: defaultdict[tuple[EngineView, Call], list[Flight]] = defaultdict(list)
        now = self._clock()
        for group in groups:
            first = group[0]
            if first.request.id not in self._flights:  # Its call ended while outputs were being delivered.
                continue
            if placement := self.placer.place(first, len(group), previous):
                for flight in group:
                    self._place(flight, placement)
                    # The other choices find the whole prompt there.
                    cached = (first.num_tokens - 1) // BLOCK_SIZE * BLOCK_SIZE
                    placement = placement._replace(num_cached_tokens=cached)
                frames[placement.engine, first.call] += group
            else:
                for flight in group:
                    self.stranded.setdefault(flight, now)
        for (engine, _), flights in frames.items():
            self._send(engine, [flight for flight in flights if flight.engine is engine], now)

    def _send(self, engine: EngineView, flights: list[Flight], now: float) -> None:
        try:
            engine.send(pack_requests(flight.next_request(now) for flight in flights))
        except ProtocolError as error:
            for flight in flights:
                self._end(flight, Failure("invalid", f"The request cannot be sent to an engine: {error}"))

    def _place(self, flight: Flight, placement: Placement) -> None:
        engine = flight.engine = placement.engine
        self.stranded.pop(flight, None)
        flight.call.origin = engine.info
        flight.call.num_placed += 1
        flight.num_tokens_at_placement = len(flight.token_ids)
        flight.is_started = flight.is_recalled = False
        flight.is_exported, flight.num_cached_tokens = placement.is_exported, placement.num_cached_tokens
        flight.expected_hashes = placement.hashes[placement.num_cached_tokens // BLOCK_SIZE :]
        if flight.expected_hashes:
            self.placer.index.expect(engine.id, flight.expected_hashes)
        flight.source = placement.source
        if flight.source:
            flight.source.num_pulls += 1
        engine.has_had_suspects |= flight.is_suspect
        engine.add(flight)

    def _settle(self, engine: EngineView, flight: Flight) -> None:
        """Drop what was assumed for as long as the flight had not started."""
        engine.settle(flight)
        if flight.expected_hashes:
            self.placer.index.settle(engine.id, flight.expected_hashes)
        if flight.source:
            flight.source.num_pulls -= 1
        flight.expected_hashes, flight.source = (), None

    def _unplace(self, flight: Flight) -> None:
        if engine := flight.engine:
            if not flight.is_started:
                self._settle(engine, flight)
            del engine.flights[flight.request.id]
            flight.engine = None
            flight.call.num_placed -= 1

    def _forget(self, flight: Flight) -> None:
        self._unplace(flight)
        self.stranded.pop(flight, None)
        del self._flights[flight.request.id]

    def _end(self, flight: Flight, failure: Failure) -> None:
        """End a request that no engine will end."""
        if flight.request.id in self._flights:  # Else the end of another has closed its call.
            self._forget(flight)
            flight.call.deliver(RequestOutput(flight.request.id, finish_reason="error", failure=failure))


def _share_prompt(first: NewRequest, second: NewRequest) -> bool:
    return second.choice > 0 and first.prompt_token_ids == second.prompt_token_ids
