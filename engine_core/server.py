"""An engine's loop: read the routers' frames, take a step, and send each router its outputs."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import zmq

from engine_core.engine import Engine
from engine_core.listener import Listener
from engine_core.messages import EngineLoad, Failure, RequestOutput
from engine_core.wire import (
    HEARTBEAT_SECONDS,
    STALL_SECONDS,
    Abort,
    Channel,
    Hello,
    ProtocolError,
    Refusal,
    Report,
    Submit,
    ToEngine,
    ToRouter,
    Welcome,
    unpack_request,
)

logger = logging.getLogger(__name__)

_IDLE_WAIT_MS = 250
_LOAD_SECONDS = 0.1
"""How soon a router with no outputs in a step hears of a changed load."""
_MAX_FRAMES_PER_STEP = 1024
"""So that a flood of arrivals cannot hold up the running requests."""

# Plain integers: combining pyzmq's enum flags costs more than the call that takes them.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_NOW, _NOW_AND_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


@dataclass(slots=True)
class _Router:
    channel: Channel[ToRouter, ToEngine] = field(default_factory=lambda: Channel(ToEngine))
    reported_at: float = 0.0
    reported_load: EngineLoad | None = None
    """None until the handshake is done."""


class EngineServer:
    """Serves one engine to any number of routers. Other threads may use all but `run`, while that runs."""

    def __init__(self, engine: Engine, host: str) -> None:
        self._engine = engine
        self._listener = Listener(host)
        self._socket = self._listener.socket
        self._routers: dict[bytes, _Router] = {}
        self._draining = False
        self._stopping = False
        self._turned_at = time.monotonic()
        self.endpoint = self._listener.endpoint

    @property
    def is_stalled(self) -> bool:
        """Whether the loop is stuck in a step."""
        return time.monotonic() - self._turned_at > STALL_SECONDS

    def drain(self) -> None:
        """Make `run` return once every router has left. Only routers know that no request is on its way."""
        self._draining = True

    def stop(self) -> None:
        """Make `run` return after the step in progress."""
        self._stopping = True

    def run(self) -> None:
        """Serve until stopped or drained. However it ends, the links close, which tells the routers at once."""
        engine = self._engine
        try:
            while not self._stopping and (self._routers or not self._draining):
                if not engine.has_work:
                    self._socket.poll(_IDLE_WAIT_MS)
                if self._receive() or not engine.has_work:
                    self._report(engine.take_outputs())
                if engine.has_work:
                    self._report(engine.step())
        finally:
            self._listener.close()
            engine.close()

    def _receive(self) -> int:
        """Handle the frames that have arrived, and return how many."""
        count = 0
        while count < _MAX_FRAMES_PER_STEP and self._socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            identity, *parts = self._socket.recv_multipart()
            router = self._routers.get(identity) or self._routers.setdefault(identity, _Router())
            try:
                self._handle(identity, router, router.channel.decode(b"".join(parts)))
            except ProtocolError as error:
                logger.warning("Refused a router: %s", error)
                self._send(identity, router, Refusal(str(error)))
                self._drop(identity)
            count += 1
        return count

    def _handle(self, identity: bytes, router: _Router, message: ToEngine) -> None:
        if isinstance(message, Hello) != (router.reported_load is None):
            raise ProtocolError("a link starts with exactly one Hello")
        match message:
            case Hello():
                router.reported_at, router.reported_load = time.monotonic(), self._engine.load()
                self._send(identity, router, Welcome(self._engine.info, router.reported_load))
            case Submit():
                if refused := self._add(identity, message):
                    self._send(identity, router, Report(refused, self._engine.load()))
            case Abort():
                for request_id in message.request_ids:
                    self._engine.abort(request_id)

    def _add(self, identity: bytes, message: Submit) -> list[RequestOutput]:
        """Give the engine the valid requests, and return the refusals of the rest."""
        refused = []
        for request_id, packed in message.requests.items():
            try:
                self._engine.add(unpack_request(packed), identity)
            except ProtocolError as error:
                failure = Failure("invalid", f"The engine cannot read this request: {error}")
                refused.append(RequestOutput(request_id, finish_reason="error", failure=failure))
        return refused

    def _report(self, outputs: Mapping[bytes, list[RequestOutput]]) -> None:
        now = self._turned_at = time.monotonic()
        load = self._engine.load()
        for identity, router in list(self._routers.items()):
            own = outputs.get(identity)
            # A failed send is how a router's leaving is seen, so a draining engine asks more often.
            period = _LOAD_SECONDS if self._draining or load != router.reported_load else HEARTBEAT_SECONDS
            if own or now - router.reported_at >= period:
                router.reported_at, router.reported_load = now, load
                self._send(identity, router, Report(own or [], load))

    def _send(self, identity: bytes, router: _Router, message: ToRouter) -> None:
        frame = router.channel.encode(message)
        try:
            self._socket.send(identity, _NOW_AND_MORE)
            self._socket.send(frame, _NOW)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            self._drop(identity)

    def _drop(self, identity: bytes) -> None:
        self._routers.pop(identity, None)
        self._engine.abort_router(identity)
