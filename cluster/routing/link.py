"""A router's connection to one engine, on the asyncio loop."""

import asyncio
from typing import Protocol

import zmq
from msgspec import Struct

from engine_core.wire import Channel, Endpoint, Hello, ProtocolError, Refusal, Socket, ToEngine, ToRouter, router_socket

_MAX_FRAMES_PER_TURN = 32
"""Then the loop's other tasks get a turn, however long the backlog."""
_EVENTS, _POLLIN, _NOW = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)


class EngineAddress(Struct, frozen=True, kw_only=True):
    """An engine, as it announces itself to routers."""

    id: str
    node: str
    pid: int
    endpoint: Endpoint


class LinkObserver(Protocol):
    def link_message(self, link: "Link", message: ToRouter) -> None: ...

    def link_lost(self, link: "Link", reason: str) -> None:
        """The link has closed itself."""


class Link:
    """Connects at once, and lasts for one connection: what was in flight on a broken one cannot be known."""

    def __init__(self, address: EngineAddress, observer: LinkObserver) -> None:
        self.address = address
        self.silent_seconds = 0.0
        """The observer adds to it, and each frame clears it."""
        self._observer = observer
        self._channel: Channel[ToEngine, ToRouter] = Channel(ToRouter)
        self._loop = asyncio.get_running_loop()
        self._is_receive_due = False

        self._socket = router_socket(zmq.Context.instance(), address.endpoint)
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://link-{id(self)}")
        self._socket.connect(address.endpoint.address)
        # Cheaper than `zmq.asyncio`, which makes a future for each frame. A descriptor signals only a change, and
        # any use of its socket can swallow that, so each socket is also looked at now, and after each send.
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._loop.add_reader(self._monitor.fileno(), self._check_connection)
        self._loop.call_soon(self._check_connection)
        self.send(Hello())

    def send(self, message: ToEngine) -> None:
        """Raises `ProtocolError`, having sent nothing, if the message does not fit in a frame."""
        self._socket.send(self._channel.encode(message))
        self._receive_soon()

    def close(self) -> None:
        """Disconnect, which makes the engine drop this link's requests."""
        if self._socket.closed:
            return
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            self._loop.remove_reader(socket.fileno())
            socket.close(linger=0)

    def _receive_soon(self) -> None:
        if not self._is_receive_due:
            self._is_receive_due = True
            self._loop.call_soon(self._receive_if_readable)

    def _receive_if_readable(self) -> None:
        self._is_receive_due = False
        if _is_readable(self._socket):
            self._receive()

    def _receive(self) -> None:
        """A signal nearly always means a frame, so it reads before it asks, which saves system calls for each token."""
        for _ in range(_MAX_FRAMES_PER_TURN):
            try:
                message = self._channel.decode(self._socket.recv(_NOW))
            except zmq.Again:
                return
            except ProtocolError as error:
                return self._lose(str(error))
            if isinstance(message, Refusal):
                return self._lose(f"it refused this router: {message.reason}")
            self.silent_seconds = 0.0
            self._observer.link_message(self, message)
            if not _is_readable(self._socket):
                return
        self._receive_soon()

    def _check_connection(self) -> None:
        if _is_readable(self._monitor):
            while _is_readable(self._socket):  # What it sent before it went still counts.
                self._receive()
            self._lose("the connection closed")

    def _lose(self, reason: str) -> None:
        if not self._socket.closed:
            self.close()
            self._observer.link_lost(self, reason)


def _is_readable(socket: Socket) -> bool:
    return not socket.closed and bool(socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]
