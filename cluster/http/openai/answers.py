"""Answers a chat or text completion request, whole or as a stream."""

import asyncio
from collections.abc import AsyncIterator

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.adapters.catalog import Target
from cluster.http.gate import as_api_error, caller_of
from cluster.http.openai.chat import ChatWriter
from cluster.http.openai.completions import CompletionWriter
from cluster.http.replies import EventStream, json_response
from cluster.pipeline.choice import Delta
from cluster.pipeline.generation import Generation
from cownose.requests import ChatRequest, CompletionRequest
from cownose.responses import Usage

_MAX_INLINE_ITEMS = 256
"""Of logprobs or chunks. Writing more would hold up other streams, so a thread does it."""

_Request = ChatRequest | CompletionRequest
_Writer = ChatWriter | CompletionWriter


async def answer(target: Target, request: _Request, scope: Scope, receive: Receive, send: Send) -> None:
    model = target.model
    with await model.generate(request, caller_of(scope), target.adapter) as generation:
        writer = (
            ChatWriter(request, model, generation)
            if isinstance(request, ChatRequest)
            else CompletionWriter(request, model, generation)
        )
        headers = {"x-engine-id": generation.engine_id}
        response: Response
        if request.stream:
            response = EventStream(_frames(request, generation, writer, scope), headers)
        else:
            response = json_response(await _whole(request, generation, writer), headers=headers)
        await response(scope, receive, send)


def _repeats_prompt(request: _Request) -> bool:
    """Whether the answer has an item for each prompt token, which can make even its first chunk long."""
    return request.prompt_logprobs is not None or (isinstance(request, CompletionRequest) and bool(request.echo))


async def _whole(request: _Request, generation: Generation, writer: _Writer) -> object:
    deltas = await generation.collect()
    if _repeats_prompt(request) or sum(len(delta.logprobs) for delta in deltas) > _MAX_INLINE_ITEMS:
        return await asyncio.to_thread(writer.whole, deltas)
    return writer.whole(deltas)


async def _frames(request: _Request, generation: Generation, writer: _Writer, scope: Scope) -> AsyncIterator[bytes]:
    """Yield everything that has arrived as one write."""
    options = request.stream_options or {}
    include_usage = options.get("include_usage")
    continuous_usage = include_usage and options.get("continuous_usage_stats")
    max_inline_deltas = 0 if _repeats_prompt(request) else _MAX_INLINE_ITEMS
    try:
        while True:
            deltas = await generation.receive()
            usage = generation.usage() if continuous_usage else None
            if len(deltas) > max_inline_deltas:
                frames = await asyncio.to_thread(_chunks, writer, deltas, usage)
            else:
                frames = _chunks(writer, deltas, usage)
            if generation.is_finished:
                break
            if frames:
                yield frames
        if include_usage:
            frames += _frame(writer.usage_chunk())
    except Exception as error:
        frames = _frame(as_api_error(error, scope).response())
    yield frames + b"data: [DONE]\n\n"


def _chunks(writer: _Writer, deltas: list[Delta], usage: Usage | None) -> bytes:
    frames = []
    for delta in deltas:
        if chunk := writer.chunk(delta):
            chunk.usage = usage
            frames.append(_frame(chunk))
    return b"".join(frames)


def _frame(event: object) -> bytes:
    return b"data: %b\n\n" % encode(event)
