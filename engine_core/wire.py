"""The frames between a router and an engine, and the sockets that carry them.

A link is one TCP connection, encrypted with CURVE. The router says `Hello`, the engine answers `Welcome`, and from
then on the router sends requests and the engine sends `Report`. Frames are numbered from 0 in each direction.
A link that breaks or skips a number is never resumed: both ends drop its requests.

An engine that pulls blocks opens the same kind of link to its peer, sends one `Fetch`, and gets `Blocks`.
"""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import msgspec
import zmq
from msgspec import Raw, Struct
from msgspec.structs import replace

from engine_core.messages import BlockEvents, EngineInfo, EngineLoad, NewRequest, RequestOutput
from engine_core.messages import Endpoint as Endpoint
from engine_core.stats import EngineStats

PROTOCOL_VERSION = 2
MAX_FRAME_BYTES = 160 * 2**20

HEARTBEAT_SECONDS = 1.0
"""An engine reports at least this often. Only the loop that steps sends reports, so each one shows progress."""
STALL_SECONDS = 120.0
"""No step takes this long, even of a large model on a small CPU. An engine that is silent for longer is stuck."""
PEER_TIMEOUT_SECONDS = 10.0
"""ZMQ closes a link whose other end has not answered its pings for this long: a frozen process, or a cut network."""

Socket = zmq.Socket[bytes]


class ProtocolError(Exception):
    """A frame cannot be encoded, is malformed or out of order, or is of another version."""


class _Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class Hello(_Message, frozen=True):
    pass


class Submit(_Message, frozen=True):
    requests: dict[str, Raw]
    """By id, from `pack_requests`. They are decoded one by one, so that a bad one fails alone."""


class Abort(_Message, frozen=True):
    request_ids: list[str]


class Withdraw(_Message, frozen=True):
    """Asks for requests back, to replay them elsewhere. Each that is given up ends in an output that is `handed_back`.

    The others go on as if nothing had been asked, with no answer: those that have ended, and those that are running.
    """

    request_ids: list[str]
    even_if_running: bool = False


class Resync(_Message, frozen=True):
    """From a router that has missed block events. A `Report` with a snapshot follows."""


class Fetch(_Message, frozen=True):
    """Asks a peer for the blocks of these joined hashes, which follow one another in a prefix."""

    fingerprint: bytes
    hashes: bytes


class Blocks(_Message, frozen=True):
    """The first `count` of the blocks asked for: none, if the peer lacks the first or has another fingerprint."""

    count: int
    data: bytes


class Welcome(_Message, frozen=True):
    info: EngineInfo
    load: EngineLoad
    blocks: BlockEvents = BlockEvents(0, is_snapshot=True)
    """A snapshot."""


class Report(_Message, frozen=True):
    """All that one step produced for one router. With no outputs, it is a heartbeat."""

    outputs: list[RequestOutput]
    load: EngineLoad
    blocks: BlockEvents | None = None
    """Every router gets every change, no later than the first token of the request that made it."""
    stats: EngineStats | None = None
    """In the first report of a link, and then about once in `HEARTBEAT_SECONDS`, busy or not."""


class Solo(_Message, frozen=True):
    """Until the next `Solo`, steps compute this suspect request and nothing else. None: they compute no suspect.

    It goes to the suspect's router, and the engine pauses for it to leave before the first such step starts. So an
    engine that is lost while the last `Solo` names a request was lost in that request's step. Suspects take short
    turns with all other work, which slows both: a router marks only requests that were at repeated losses.
    """

    request_id: str | None


class Draining(_Message, frozen=True):
    """The engine will stop once every router has closed its link. Until then it serves as before.

    A router sends it no new requests, withdraws those that another engine with the same weights can take, lets the
    rest finish, and closes the link. A router that connects later gets this right after `Welcome`.
    """


class Refusal(_Message, frozen=True):
    """The engine has ended the link."""

    reason: str


ToEngine = Hello | Submit | Abort | Withdraw | Resync | Fetch
ToRouter = Welcome | Report | Solo | Draining | Refusal | Blocks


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


def pack_requests(requests: Iterable[NewRequest]) -> Submit:
    """An image's pixels go only with the first request that has it, so the choices of a call do not multiply them."""
    packed: dict[str, Raw] = {}
    sent: set[bytes] = set()
    for request in requests:
        if request.images:
            images = tuple(replace(image, pixels=b"") if image.digest in sent else image for image in request.images)
            sent.update(image.digest for image in images)
            request = replace(request, images=images)
        packed[request.id] = pack_request(request)
    return Submit(packed)


def unpack_request(packed: Raw, pixels: dict[bytes, bytes] | None = None) -> NewRequest:
    """`pixels` gathers, by digest, the images of the requests of one `Submit`."""
    try:
        request = _decode_request(packed)
    except _CODEC_ERRORS as error:
        raise ProtocolError(str(error)) from error
    if pixels is None or not request.images:
        return request
    pixels.update((image.digest, image.pixels) for image in request.images if image.pixels)
    if not all(image.digest in pixels for image in request.images):
        raise ProtocolError("an image has no pixels")
    return replace(request, images=tuple(replace(image, pixels=pixels[image.digest]) for image in request.images))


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
