"""The asyncio client. It only moves bytes; `calls` has the logic."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from os import PathLike
from typing import Any, Self, TypeVar

import httpx

from cownose import calls, schemas
from cownose.calls import Attempts, Call, EventReader, takes_fields_of
from cownose.requests import ChatRequest, CompletionRequest, EmbeddingRequest, Message, RerankRequest, TokenizeRequest
from cownose.responses import (
    ChatCompletion,
    ClusterStatus,
    Completion,
    Embeddings,
    Model,
    ProcessorInfo,
    Ranking,
    TokenizerInfo,
)
from cownose.streams import AsyncChatStream

T = TypeVar("T")


class AsyncClient:
    """`Client` for asyncio. Cancelling a call aborts its request."""

    def __init__(
        self, url: str = "http://127.0.0.1:8000", *, api_key: str | None = None, max_retries: int = 2, **options: Any
    ) -> None:
        self._http = httpx.AsyncClient(**calls.http_settings(url, api_key, options))
        self._max_retries = max_retries

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    @takes_fields_of(ChatRequest)
    async def chat(self, request: ChatRequest) -> ChatCompletion:
        return await self._fetch(calls.chat(request))

    @takes_fields_of(ChatRequest)
    def stream_chat(self, request: ChatRequest) -> AbstractAsyncContextManager[AsyncChatStream]:
        return self._chat_stream(request)

    async def parse(self, type_: type[T], messages: Sequence[Message], **fields: Any) -> T:
        completion = await self.chat(messages, response_format=schemas.response_format(type_), **fields)
        return schemas.parse_answer(completion, type_)

    @takes_fields_of(CompletionRequest)
    async def complete(self, request: CompletionRequest) -> Completion:
        return await self._fetch(calls.complete(request, stream=False))

    @takes_fields_of(CompletionRequest)
    def stream_completion(self, request: CompletionRequest) -> AbstractAsyncContextManager[AsyncIterator[Completion]]:
        return self._stream(calls.complete(request, stream=True))

    @takes_fields_of(EmbeddingRequest)
    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        return await self._fetch(calls.embed(request))

    @takes_fields_of(RerankRequest)
    async def rerank(self, request: RerankRequest) -> Ranking:
        return await self._fetch(calls.rerank(request))

    @takes_fields_of(TokenizeRequest)
    async def tokenize(self, request: TokenizeRequest) -> list[int]:
        return (await self._fetch(calls.tokenize(request))).tokens

    async def detokenize(self, tokens: Sequence[int], *, model: str | None = None) -> str:
        return (await self._fetch(calls.detokenize(tokens, model))).prompt

    async def tokenizer_info(self, *, model: str | None = None) -> TokenizerInfo:
        return await self._fetch(calls.tokenizer_info(model))

    async def models(self) -> list[Model]:
        return (await self._fetch(calls.MODELS)).data

    async def load_adapter(self, name: str, source: str | PathLike[str], *, model: str | None = None) -> Model:
        return await self._fetch(calls.load_adapter(name, source, model))

    async def unload_adapter(self, name: str) -> Model:
        return await self._fetch(calls.unload_adapter(name))

    async def logits_processors(self) -> list[ProcessorInfo]:
        return (await self._fetch(calls.LOGITS_PROCESSORS)).data

    async def cluster(self) -> ClusterStatus:
        return await self._fetch(calls.CLUSTER)

    async def _fetch(self, call: Call[T]) -> T:
        return call.decode((await self._send(call, Attempts(self._max_retries), stream=False)).content)

    async def _send(self, call: Call[T], attempts: Attempts, *, stream: bool) -> httpx.Response:
        while True:
            if attempts.delay:
                await asyncio.sleep(attempts.delay)
            with attempts.attempt():
                response = await self._http.send(call.request(self._http), stream=stream)
                if response.is_success:
                    return response
                await response.aread()
                raise calls.api_error(response)

    @asynccontextmanager
    async def _stream(self, call: Call[T]) -> AsyncIterator[AsyncIterator[T]]:
        attempts = Attempts(self._max_retries)
        response = await self._send(call, attempts, stream=True)
        async with aclosing(response), aclosing(self._events(call, response, attempts)) as events:
            yield events

    @asynccontextmanager
    async def _chat_stream(self, request: ChatRequest) -> AsyncIterator[AsyncChatStream]:
        async with self._stream(calls.stream_chat(request)) as chunks:
            yield AsyncChatStream(chunks, shows_usage=calls.asks_for_usage(request))

    async def _events(self, call: Call[T], response: httpx.Response, attempts: Attempts) -> AsyncGenerator[T]:
        while True:
            with attempts.attempt():
                async with aclosing(response):
                    reader = EventReader(call, response, attempts)
                    async for data in response.aiter_bytes():
                        for event in reader.feed(data):
                            yield event
                    reader.finish()
                    return
            response = await self._send(call, attempts, stream=True)
