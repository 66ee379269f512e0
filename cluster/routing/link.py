"""A router's connection to one engine, on the asyncio loop."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import zmq
from msgspec import Struct

from engine_core.messages import EngineInfo, EngineLoad, NewRequest, RequestOutput
from engine_core.wire import (
    STALL_SECONDS,
    Abort,
    Channel,
    Endpoint,
    Hello,
    ProtocolError,
    Refusal,
    Report,
    Socket,
    Submit,
    ToEngine,
    ToRouter,
    Welcome,
    pack_request,
    router_socket,
)

_MAX_FRAMES_PER_TURN = 32
"""Then the loop's other tasks get a turn, however long the backlog."""
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class EngineAddress(Struct, frozen=True, kw_only=True):
    """An engine, as it announces itself to routers."""

    id: str
    node: str
    pid: int
    endpoint: Endpoint


class LinkObserver(Protocol):
    def link_ready(self, link: "Link") -> None: ...

    def link_outputs(self, link: "Link", outputs: list[RequestOutput]) -> None: ...

    def link_lost(self, link: "Link", reason: str) -> None:
        """The link has closed itself. Its `request_ids` are those that it left unfinished."""


class Link:
    """Connects at once, and lasts for one connection: what was in flight on a broken one cannot be known."""

    def __init__(self, address: EngineAddress, observer: LinkObserver, stall_seconds: float = STALL_SECONDS) -> None:
        self.address = address
        self.info: EngineInfo | None = None
        """Known once the engine has answered."""
        self.request_ids: set[str] = set()
        self._observer = observer
        self._reported_load = EngineLoad()
        self._unreported: dict[str, int] = {}
        """The token count of each request that was sent, but that the reported load does not include yet."""
        self._channel: Channel[ToEngine, ToRouter] = Channel(ToRouter)
        self._loop = asyncio.get_running_loop()
        self._stall_seconds = stall_seconds
        self._heard_at = time.monotonic()
        self._stall_timer = self._loop.call_later(stall_seconds, self._check_progress)

        self._socket = router_socket(zmq.Context.instance(), address.endpoint)
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://link-{id(self)}")
        self._socket.connect(address.endpoint.address)
        self._watch(self._socket, self._receive)
        self._watch(self._monitor, self._check_connection)
        self._send(Hello())

    @property
    def load(self) -> EngineLoad:
        """The engine's last report, plus what this router has sent since."""
        load = self._reported_load
        return EngineLoad(
            running=load.running,
            waiting=load.waiting + len(self._unreported),
            kv_blocks_used=load.kv_blocks_used,
            pending_tokens=load.pending_tokens + sum(self._unreported.values()),
        )

    def submit(self, requests: Sequence[NewRequest]) -> None:
        """Send requests in one frame. Raises `ProtocolError`, having sent none, if they do not fit in one."""
        self._send(Submit({request.id: pack_request(request) for request in requests}))
        for request in requests:
            self.request_ids.add(request.id)
            self._unreported[request.id] = len(request.prompt_token_ids) + len(request.output_token_ids)

    def abort(self, request_ids: list[str]) -> None:
        self._send(Abort(request_ids))
        for request_id in request_ids:
            self.request_ids.discard(request_id)
            self._unreported.pop(request_id, None)

    def close(self) -> None:
        """Disconnect, which makes the engine drop this link's requests."""
        if self._socket.closed:
            return
        self._stall_timer.cancel()
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            self._loop.remove_reader(socket.fileno())
            socket.close(linger=0)

    def _watch(self, socket: Socket, callback: Callable[[], None]) -> None:
        # Cheaper than `zmq.asyncio`, which makes a future for each frame. The descriptor signals only a change, and
        # any use of the socket can swallow that, so `callback` is also due now and after each send.
        self._loop.add_reader(socket.fileno(), callback)
        self._loop.call_soon(callback)

    def _send(self, message: ToEngine) -> None:
        self._socket.send(self._channel.encode(message))
        self._loop.call_soon(self._receive)

    def _receive(self) -> None:
        for _ in range(_MAX_FRAMES_PER_TURN):
            if not _is_readable(self._socket):
                return
            self._heard_at = time.monotonic()
            try:
                self._handle(self._channel.decode(self._socket.recv()))
            except ProtocolError as error:
                self._lose(str(error))
        self._loop.call_soon(self._receive)

    def _handle(self, message: ToRouter) -> None:
        match message:
            case Report():
                self._reported_load = message.load
                for output in message.outputs:
                    self._unreported.pop(output.request_id, None)
                    if output.finish_reason is not None:
                        self.request_ids.discard(output.request_id)
                self._observer.link_outputs(self, message.outputs)
            case Welcome():
                self.info, self._reported_load = message.info, message.load
                self._observer.link_ready(self)
            case Refusal():
                self._lose(f"it refused this router: {message.reason}")

    def _check_connection(self) -> None:
        if _is_readable(self._monitor):
            while _is_readable(self._socket):  # What it sent before it went still counts.
                self._receive()
            self._lose("the connection closed")

    def _check_progress(self) -> None:
        self._receive()  # The silence may have been this loop's own.
        if self._socket.closed:
            return
        remaining = self._heard_at + self._stall_seconds - time.monotonic()
        if remaining > 0:
            self._stall_timer = self._loop.call_later(remaining, self._check_progress)
        else:
            self._lose(f"it made no progress for {self._stall_seconds:g} s")

    def _lose(self, reason: str) -> None:
        if not self._socket.closed:
            self.close()
            self._observer.link_lost(self, reason)


def _is_readable(socket: Socket) -> bool:
    return not socket.closed and bool(socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]
