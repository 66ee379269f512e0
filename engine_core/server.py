"""An engine's loop: read the routers' frames, take a step, and send each router its outputs."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import zmq

from engine_core.engine import Engine
from engine_core.listener import Listener
from engine_core.messages import EngineLoad, Failure, RequestOutput
from engine_core.request import Request
from engine_core.transfer import PIECE_BYTES
from engine_core.wire import (
    HEARTBEAT_SECONDS,
    STALL_SECONDS,
    Abort,
    Channel,
    Draining,
    Fetch,
    Hello,
    ProtocolError,
    Refusal,
    Report,
    Resync,
    Solo,
    Submit,
    ToEngine,
    ToRouter,
    Welcome,
    Withdraw,
    unpack_request,
)

logger = logging.getLogger(__name__)

_IDLE_WAIT_MS = 250
_LOAD_SECONDS = 0.1
"""How soon a router with no outputs in a step hears of a changed load."""
_SOLO_FLUSH_SECONDS = 0.005
"""ZMQ's thread gets this long to send a `Solo`, since a crash would take the frame with it."""
_MAX_FRAMES_PER_STEP = 1024
"""So that a flood of arrivals cannot hold up the running requests."""

# Plain integers: combining pyzmq's enum flags costs more than the call that takes them.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_NOW, _NOW_AND_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)

_Channel = Channel[ToRouter, ToEngine]


@dataclass(slots=True)
class _Router:
    channel: _Channel
    reported_at: float
    reported_load: EngineLoad
    stats_due_at: float = 0.0
    knows_of_drain: bool = False


class EngineServer:
    """Serves one engine to any number of routers. Other threads may use all but `run`, while that runs."""

    def __init__(self, engine: Engine, host: str) -> None:
        self._engine = engine
        self._listener = Listener(host)
        self._socket = self._listener.socket
        self._routers: dict[bytes, _Router] = {}
        self._fetches: deque[tuple[bytes, _Channel, Fetch]] = deque()
        self._solo: Request | None = None
        self._draining = False
        self._stopping = False
        self._turned_at = time.monotonic()
        self.endpoint = self._listener.endpoint
        self.info = engine.info
        self.load = engine.load()
        """As of the last step."""

    @property
    def is_stalled(self) -> bool:
        """Whether the loop is stuck in a step."""
        return time.monotonic() - self._turned_at > STALL_SECONDS

    def drain(self) -> None:
        """Tell the routers, and make `run` return once they have all left and no lease remains.

        Only routers know that no request is on its way, and whether another engine can take those that are here.
        """
        self._draining = True

    def stop(self) -> None:
        """Make `run` return after the step in progress."""
        self._stopping = True

    def run(self) -> None:
        """Serve until stopped or drained. However it ends, the links close, which tells the routers at once."""
        engine = self._engine
        try:
            while not self._stopping and (not self._draining or self._routers or engine.exports.leases):
                if not engine.has_work and not self._fetches:
                    self._socket.poll(0 if engine.use_idle_time() else _IDLE_WAIT_MS)
                    engine.expire()
                if self._receive() or not engine.has_work:
                    self._report(engine.take_outputs())
                if self._fetches:
                    self._answer_fetches()
                if engine.has_work or self._solo:
                    self._report(engine.step())
                    if engine.solo is not self._solo:
                        self._announce_turn()
        finally:
            self._listener.close()
            engine.close()

    def _receive(self) -> int:
        """Handle the frames that have arrived, and return how many."""
        count = 0
        while count < _MAX_FRAMES_PER_STEP and self._socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            identity, *parts = self._socket.recv_multipart()
            router = self._routers.get(identity)
            channel: _Channel = router.channel if router else Channel(ToEngine)
            try:
                (self._handle if router else self._open)(identity, channel, channel.decode(b"".join(parts)))
            except ProtocolError as error:
                logger.warning("Refused a router: %s", error)
                self._send(identity, channel, Refusal(str(error)))
                self._drop(identity)
            count += 1
        return count

    def _open(self, identity: bytes, channel: _Channel, message: ToEngine) -> None:
        match message:
            case Hello():
                engine = self._engine
                self._routers[identity] = _Router(channel, time.monotonic(), engine.load())
                self._send(identity, channel, Welcome(engine.info, engine.load(), engine.block_snapshot()))
            case Fetch():
                self._fetches.append((identity, channel, message))
            case _:
                raise ProtocolError("a link starts with a Hello")

    def _handle(self, identity: bytes, channel: _Channel, message: ToEngine) -> None:
        engine = self._engine
        match message:
            case Submit():
                if refused := self._add(identity, message):
                    self._send(identity, channel, Report(refused, engine.load()))
            case Abort():
                for request_id in message.request_ids:
                    engine.abort(request_id)
            case Withdraw():
                for request_id in message.request_ids:
                    engine.withdraw(request_id, message.even_if_running)
            case Resync():
                self._send(identity, channel, Report([], engine.load(), engine.block_snapshot()))
            case Hello() | Fetch():
                raise ProtocolError(f"only a link's first frame can be a {type(message).__name__}")

    def _add(self, identity: bytes, message: Submit) -> list[RequestOutput]:
        """Give the engine the valid requests, and return the refusals of the rest."""
        refused = []
        pixels: dict[bytes, bytes] = {}
        for request_id, packed in message.requests.items():
            try:
                self._engine.add(unpack_request(packed, pixels), identity)
            except ProtocolError as error:
                logger.info("Request %r could not be read.", request_id)
                failure = Failure("invalid", f"The engine cannot read this request: {error}")
                refused.append(RequestOutput(request_id, finish_reason="error", failure=failure))
        return refused

    def _answer_fetches(self) -> None:
        budget = PIECE_BYTES
        while self._fetches and budget > 0:
            identity, channel, message = self._fetches.popleft()
            answer = self._engine.exports.answer(message)
            budget -= len(answer.data)
            self._send(identity, channel, answer)

    def _announce_turn(self) -> None:
        last, solo = self._solo, self._engine.solo
        self._solo = solo
        news = {last.router: Solo(None)} if last else {}
        if solo:
            news[solo.router] = Solo(solo.spec.id)
        for identity, message in news.items():
            if router := self._routers.get(identity):
                self._send(identity, router.channel, message)
        time.sleep(_SOLO_FLUSH_SECONDS)

    def _report(self, outputs: Mapping[bytes, list[RequestOutput]]) -> None:
        engine = self._engine
        now = self._turned_at = time.monotonic()
        load = self.load = engine.load()
        blocks = engine.take_block_events()
        for identity, router in list(self._routers.items()):
            if self._draining and not router.knows_of_drain:
                router.knows_of_drain = True
                self._send(identity, router.channel, Draining())
            own, stats = outputs.get(identity), None
            if now >= router.stats_due_at:
                router.stats_due_at, stats = now + HEARTBEAT_SECONDS, engine.stats()
            if own or blocks or stats or self._is_due(router, load, now):
                router.reported_at, router.reported_load = now, load
                self._send(identity, router.channel, Report(own or [], load, blocks, stats))

    def _is_due(self, router: _Router, load: EngineLoad, now: float) -> bool:
        """Whether a router should get a report that has only the load."""
        if not load.priorities and router.reported_load.priorities:
            return True  # Its requests may be waiting elsewhere, and an idle loop will not turn again soon.
        # A failed send is how a router's leaving is seen, so a draining engine asks more often.
        return now - router.reported_at >= _LOAD_SECONDS and (self._draining or load != router.reported_load)

    def _send(self, identity: bytes, channel: _Channel, message: ToRouter) -> None:
        frame = channel.encode(message)
        try:
            self._socket.send(identity, _NOW_AND_MORE)
            self._socket.send(frame, _NOW)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            self._drop(identity)

    def _drop(self, identity: bytes) -> None:
        if self._routers.pop(identity, None):
            self._engine.abort_router(identity)
