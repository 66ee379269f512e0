"""Chat streams, which give typed events and then the whole completion."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Self

from cownose.errors import TransportError
from cownose.responses import (
    AssistantMessage,
    ChatChoice,
    ChatChunk,
    ChatChunkChoice,
    ChatCompletion,
    ChatLogprobs,
    FunctionCall,
    ToolCall,
)


class ChatStream:
    def __init__(self, chunks: Iterator[ChatChunk], *, shows_usage: bool) -> None:
        self._chunks = chunks
        self._shows_usage = shows_usage
        self._seen: list[ChatChunk] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ChatChunk:
        for chunk in self._chunks:
            self._seen.append(chunk)
            if chunk.choices or self._shows_usage:
                return chunk
        raise StopIteration

    def final(self) -> ChatCompletion:
        """Read the rest, and return what `chat` would have."""
        self._seen.extend(self._chunks)
        return _completion(self._seen)


class AsyncChatStream:
    def __init__(self, chunks: AsyncIterator[ChatChunk], *, shows_usage: bool) -> None:
        self._chunks = chunks
        self._shows_usage = shows_usage
        self._seen: list[ChatChunk] = []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatChunk:
        async for chunk in self._chunks:
            self._seen.append(chunk)
            if chunk.choices or self._shows_usage:
                return chunk
        raise StopAsyncIteration

    async def final(self) -> ChatCompletion:
        """Read the rest, and return what `chat` would have."""
        self._seen += [chunk async for chunk in self._chunks]
        return _completion(self._seen)


def _completion(chunks: list[ChatChunk]) -> ChatCompletion:
    if not chunks or chunks[-1].choices or (usage := chunks[-1].usage) is None:
        raise TransportError("The stream was closed before its end.")
    pieces = defaultdict(list)
    for chunk in chunks:
        for piece in chunk.choices:
            pieces[piece.index].append(piece)
    first, choices = chunks[0], [_choice(pieces[index]) for index in sorted(pieces)]
    return ChatCompletion(
        first.id, first.created, first.model, choices, usage, first.prompt_token_ids, first.prompt_logprobs
    )


def _choice(pieces: list[ChatChunkChoice]) -> ChatChoice:
    calls: list[ToolCall] = []
    for piece in pieces:
        for call in piece.delta.tool_calls or ():
            if call.id and call.function.name:
                calls.append(ToolCall(call.id, FunctionCall(call.function.name, "")))
            calls[call.index].function.arguments += call.function.arguments
    text = "".join(piece.delta.content or "" for piece in pieces)
    reasoning = "".join(piece.delta.reasoning or "" for piece in pieces) or None
    last = pieces[-1]
    logprobs = [entry for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
    return ChatChoice(
        last.index,
        AssistantMessage("assistant", text or (None if calls else ""), calls or None, reasoning, reasoning),
        last.finish_reason,
        None if last.logprobs is None else ChatLogprobs(logprobs),
        None if last.token_ids is None else [id_ for piece in pieces for id_ in piece.token_ids or ()],
    )
