"""Answers a chat or text completion request, whole or as a stream."""

import asyncio
from collections.abc import AsyncIterator

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.http.gate import as_api_error
from cluster.http.openai.chat import ChatWriter
from cluster.http.openai.completions import CompletionWriter
from cluster.http.replies import EventStream, json_response
from cluster.pipeline.generation import Generation
from cluster.pipeline.model import ServedModel
from cownose.requests import ChatRequest, CompletionRequest, StreamOptions

_MAX_INLINE_LOGPROBS = 256
"""Writing more than these would hold up other streams, so a thread does it."""
_DONE = b"data: [DONE]\n\n"


async def answer(
    model: ServedModel, request: ChatRequest | CompletionRequest, scope: Scope, receive: Receive, send: Send
) -> None:
    with await model.generate(request) as generation:
        writer = (
            ChatWriter(request, model, generation)
            if isinstance(request, ChatRequest)
            else CompletionWriter(request, model, generation)
        )
        headers = {"x-engine-id": generation.engine_id}
        response: Response
        if request.stream:
            response = EventStream(_frames(generation, writer, request.stream_options or {}), headers)
        else:
            response = json_response(await _whole(generation, writer), headers=headers)
        await response(scope, receive, send)


async def _whole(generation: Generation, writer: ChatWriter | CompletionWriter) -> object:
    deltas = await generation.collect()
    num_logprobs = sum(len(delta.logprobs) + len(generation.choices[delta.index].prompt_logprobs) for delta in deltas)
    if num_logprobs > _MAX_INLINE_LOGPROBS:
        return await asyncio.to_thread(writer.whole, deltas)
    return writer.whole(deltas)


async def _frames(
    generation: Generation, writer: ChatWriter | CompletionWriter, options: StreamOptions
) -> AsyncIterator[bytes]:
    """Yield everything that has arrived as one write."""
    include_usage = options.get("include_usage")
    continuous_usage = include_usage and options.get("continuous_usage_stats")
    try:
        while True:
            deltas = await generation.receive()
            usage = generation.usage() if continuous_usage else None
            frames = []
            for delta in deltas:
                if chunk := writer.chunk(delta):
                    chunk.usage = usage
                    frames.append(b"data: %b\n\n" % encode(chunk))
            if generation.is_finished:
                break
            if frames:
                yield b"".join(frames)
        if include_usage:
            frames.append(b"data: %b\n\n" % encode(writer.usage_chunk()))
    except Exception as error:
        frames = [b"data: %b\n\n" % encode(as_api_error(error, generation.id).response())]
    yield b"".join([*frames, _DONE])
