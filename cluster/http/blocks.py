"""Answers in the dialects whose reply is a list of blocks, each opened, filled and closed by named events."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Protocol

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.adapters.catalog import Target
from cluster.http.gate import as_api_error, caller_of
from cluster.http.replies import EventStream, json_response
from cluster.pipeline.choice import Delta
from cluster.pipeline.generation import Generation
from cluster.text.parts import Part, joined
from cownose.errors import APIError, UnavailableError
from cownose.requests import ChatRequest
from cownose.responses import FinishReason

Event = dict[str, Any]


class BlockWriter(Protocol):
    def whole(self, blocks: list[Part], finish_reason: FinishReason) -> object: ...

    def start(self) -> list[Event]: ...

    def open(self, index: int, first: Part) -> list[Event]: ...

    def add(self, index: int, piece: Part) -> Event: ...

    def close(self, index: int, block: Part, *, is_whole: bool) -> list[Event]: ...

    def finish(self, blocks: list[Part], finish_reason: FinishReason) -> list[Event]: ...

    def fail(self, error: APIError) -> list[Event]: ...


async def answer_in_blocks(
    target: Target,
    request: ChatRequest,
    make_writer: Callable[[Generation], BlockWriter],
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    with await target.model.generate(request, caller_of(scope), target.adapter) as generation:
        writer, headers = make_writer(generation), {"x-engine-id": generation.engine_id}
        response: Response
        if request.stream:
            response = EventStream(_frames(generation, writer, scope), headers)
        else:
            (whole,) = await generation.collect()
            response = json_response(writer.whole(_pieces(whole), _finish_reason(whole)), headers=headers)
        await response(scope, receive, send)


def _pieces(delta: Delta) -> list[Part]:
    return list(delta.parts) or ([Part("text", delta.text)] if delta.text else [])


def _finish_reason(last: Delta) -> FinishReason:
    if last.finish_reason is None or last.finish_reason == "abort":  # These dialects have no word for it.
        raise UnavailableError("The server ended the request.")
    return last.finish_reason


class _Blocks:
    """Turns one choice's deltas into events."""

    def __init__(self, writer: BlockWriter) -> None:
        self._writer = writer
        self._closed: list[Part] = []
        self._open: list[Part] = []

    def events(self, delta: Delta) -> Iterator[Event]:
        for piece in _pieces(delta):
            if not (self._open and piece.continues(self._open[0].kind)):
                yield from self._close(is_whole=True)
                yield from self._writer.open(len(self._closed), piece)
            self._open.append(piece)
            if piece.text:
                yield self._writer.add(len(self._closed), piece)
        if delta.finish_reason:
            finish_reason = _finish_reason(delta)
            yield from self._close(is_whole=finish_reason != "length")
            yield from self._writer.finish(self._closed, finish_reason)

    def _close(self, *, is_whole: bool) -> list[Event]:
        if not self._open:
            return []
        self._closed += joined(self._open)
        self._open = []
        return self._writer.close(len(self._closed) - 1, self._closed[-1], is_whole=is_whole)


async def _frames(generation: Generation, writer: BlockWriter, scope: Scope) -> AsyncIterator[bytes]:
    blocks = _Blocks(writer)
    events: list[Event] = []
    has_started = False
    try:
        while deltas := await generation.receive():
            if not has_started:  # Only now is it known how much of the prompt was cached.
                events, has_started = writer.start(), True
            for delta in deltas:
                events.extend(blocks.events(delta))
            if events:
                yield _encode(events)
                events = []
    except Exception as error:
        events = events if has_started else writer.start()
        yield _encode(events + writer.fail(as_api_error(error, scope)))


def _encode(events: list[Event]) -> bytes:
    return b"".join([b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event)) for event in events])
