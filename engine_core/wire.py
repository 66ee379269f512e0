"""The frames between a router and an engine, and the sockets that carry them.

A link is one TCP connection, encrypted with CURVE. The router says `Hello`, the engine answers `Welcome`, and from
then on the router sends `Submit` and `Abort` and the engine sends `Report`. Frames are numbered from 0 in each
direction. A link that breaks or skips a number is never resumed: both ends drop its requests.
"""

from typing import Any, Generic, TypeVar

import msgspec
import zmq
from msgspec import Raw, Struct

from engine_core.messages import EngineInfo, EngineLoad, NewRequest, RequestOutput

PROTOCOL_VERSION = 1
MAX_FRAME_BYTES = 64 * 2**20

HEARTBEAT_SECONDS = 1.0
"""An engine reports at least this often. Only the loop that steps sends reports, so each one shows progress."""
STALL_SECONDS = 120.0
"""No step takes this long, even of a large model on a small CPU. An engine that is silent for longer is stuck."""
PEER_TIMEOUT_SECONDS = 10.0
"""ZMQ closes a link whose other end has not answered its pings for this long: a frozen process, or a cut network."""

Socket = zmq.Socket[bytes]


class ProtocolError(Exception):
    """A frame cannot be encoded, is malformed or out of order, or is of another version."""


class Endpoint(Struct, frozen=True, kw_only=True):
    """Where an engine listens, and the keys that it made for itself. Whoever holds this can submit work."""

    address: str
    server_key: str
    client_key: str
    client_secret: str

    def __repr__(self) -> str:
        return f"Endpoint({self.address})"


class _Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class Hello(_Message, frozen=True):
    pass


class Submit(_Message, frozen=True):
    requests: dict[str, Raw]
    """By id, each from `pack_request`. They are decoded one by one, so that a bad one fails alone."""


class Abort(_Message, frozen=True):
    request_ids: list[str]


class Welcome(_Message, frozen=True):
    info: EngineInfo
    load: EngineLoad


class Report(_Message, frozen=True):
    """All that one step produced for one router. With no outputs, it is a heartbeat."""

    outputs: list[RequestOutput]
    load: EngineLoad


class Refusal(_Message, frozen=True):
    """The engine has ended the link."""

    reason: str


ToEngine = Hello | Submit | Abort
ToRouter = Welcome | Report | Refusal


class _Frame(Struct, array_like=True):
    """The same in every version, so that any two can tell that they differ."""

    version: int
    number: int
    message: Raw


# Beside its own errors, msgspec raises these for lone surrogates, invalid UTF-8, huge integers and deep nesting.
_CODEC_ERRORS = (msgspec.MsgspecError, UnicodeError, OverflowError, RecursionError)
_encode = msgspec.msgpack.Encoder().encode
_decode_frame = msgspec.msgpack.Decoder(_Frame).decode
_decode_request = msgspec.msgpack.Decoder(NewRequest).decode

Sent = TypeVar("Sent", ToEngine, ToRouter)
Received = TypeVar("Received", ToEngine, ToRouter)


class Channel(Generic[Sent, Received]):
    """One end of a link: it numbers the frames that leave, and checks those that arrive."""

    def __init__(self, received_type: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(received_type)
        self._num_sent = 0
        self._num_received = 0

    def encode(self, message: Sent) -> bytes:
        """Return the next frame. A message that is refused uses no number."""
        frame = _encode((PROTOCOL_VERSION, self._num_sent, message))
        # Reports are not limited: a router reads only from an engine that has proved its key.
        if len(frame) > MAX_FRAME_BYTES and isinstance(message, Submit):
            raise ProtocolError(f"it takes {len(frame)} bytes, and the limit is {MAX_FRAME_BYTES}")
        self._num_sent += 1
        return frame

    def decode(self, data: bytes) -> Received:
        try:
            frame = _decode_frame(data)
            if frame.version != PROTOCOL_VERSION:
                raise ProtocolError(f"got protocol version {frame.version}, but this end speaks {PROTOCOL_VERSION}")
            if frame.number != self._num_received:
                raise ProtocolError(f"got frame {frame.number} in place of frame {self._num_received}")
            message = self._decoder.decode(frame.message)
        except _CODEC_ERRORS as error:
            raise ProtocolError(f"got a malformed frame: {error}") from error
        self._num_received += 1
        return message


def pack_request(request: NewRequest) -> Raw:
    try:
        return Raw(_encode(request))
    except _CODEC_ERRORS as error:
        raise ProtocolError(str(error)) from error


def unpack_request(packed: Raw) -> NewRequest:
    try:
        return _decode_request(packed)
    except _CODEC_ERRORS as error:
        raise ProtocolError(str(error)) from error


def new_socket(context: zmq.Context[Socket], kind: zmq.SocketType) -> Socket:
    """Return a socket with the options that both ends share."""
    socket = context.socket(kind)
    socket.linger = 0
    socket.heartbeat_ivl = int(PEER_TIMEOUT_SECONDS * 200)
    socket.heartbeat_timeout = int(PEER_TIMEOUT_SECONDS * 800)
    return socket


def router_socket(context: zmq.Context[Socket], endpoint: Endpoint) -> Socket:
    """Return a router's socket for the engine at `endpoint`, not connected yet."""
    socket = new_socket(context, zmq.DEALER)
    socket.ipv6 = "[" in endpoint.address
    socket.sndhwm = 0  # Sending never blocks. An engine that stops reading is given up, and its queue with it.
    socket.curve_serverkey = endpoint.server_key.encode()
    socket.curve_publickey = endpoint.client_key.encode()
    socket.curve_secretkey = endpoint.client_secret.encode()
    return socket
