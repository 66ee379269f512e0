"""Asks other engines for blocks, on threads of its own, so that no step waits for the network."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import zmq

from engine_core.messages import Endpoint
from engine_core.wire import Blocks, Channel, Fetch, ProtocolError, Socket, ToEngine, ToRouter, router_socket

_MAX_CONNECTIONS = 16
_POLL_MS = 100
_BROKEN = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED


class Peers(Protocol):
    def fetch(self, endpoint: Endpoint, message: Fetch, timeout: float) -> Future[Blocks]: ...

    def close(self) -> None: ...


class ZmqPeers:
    """Each fetch has a connection to itself, so an answer that comes late is never taken for another's."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_CONNECTIONS, thread_name_prefix="pull")
        self._is_closed = False

    def fetch(self, endpoint: Endpoint, message: Fetch, timeout: float) -> Future[Blocks]:
        return self._threads.submit(self._fetch, endpoint, message, time.monotonic() + timeout)

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)

    def _fetch(self, endpoint: Endpoint, message: Fetch, deadline: float) -> Blocks:
        channel: Channel[ToEngine, ToRouter] = Channel(ToRouter)
        # A context of its own has a thread of its own: decrypting blocks holds up no other frame of this process.
        context: zmq.Context[Socket] = zmq.Context()
        try:
            socket = router_socket(context, endpoint)
            monitor = socket.get_monitor_socket(_BROKEN)
            socket.connect(endpoint.address)
            socket.send(channel.encode(message), zmq.DONTWAIT)
            answer = channel.decode(self._receive(socket, monitor, deadline))
        finally:
            context.destroy(linger=0)
        if not isinstance(answer, Blocks):
            raise ProtocolError(f"got {type(answer).__name__} in place of Blocks")
        return answer

    def _receive(self, socket: Socket, monitor: Socket, deadline: float) -> bytes:
        poller = zmq.Poller()
        poller.register(socket, zmq.POLLIN)
        poller.register(monitor, zmq.POLLIN)
        while not self._is_closed and time.monotonic() < deadline:
            if poller.poll(_POLL_MS):
                if socket.poll(0):
                    return socket.recv()
                raise ConnectionError("the peer is gone, or refused the keys")
        raise TimeoutError("the peer did not answer in time")
