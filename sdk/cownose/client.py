"""The blocking client. It only moves bytes; `calls` has the logic."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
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
from cownose.streams import ChatStream

T = TypeVar("T")


class Client:
    """Calls a Cownose server. `options`, such as `timeout`, `headers` and `verify`, go to `httpx.Client`."""

    def __init__(
        self, url: str = "http://127.0.0.1:8000", *, api_key: str | None = None, max_retries: int = 2, **options: Any
    ) -> None:
        self._http = httpx.Client(**calls.http_settings(url, api_key, options))
        self._max_retries = max_retries

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    @takes_fields_of(ChatRequest)
    def chat(self, request: ChatRequest) -> ChatCompletion:
        """Answer `messages`. Takes the fields of `ChatRequest`."""
        return self._fetch(calls.chat(request))

    @takes_fields_of(ChatRequest)
    def stream_chat(self, request: ChatRequest) -> AbstractContextManager[ChatStream]:
        """Like `chat`, as a context manager that gives the events. Leaving it aborts the request."""
        return self._chat_stream(request)

    def parse(self, type_: type[T], messages: Sequence[Message], **fields: Any) -> T:
        """Like `chat`, with the answer held to a msgspec or pydantic type, and returned as one."""
        completion = self.chat(messages, response_format=schemas.response_format(type_), **fields)
        return schemas.parse_answer(completion, type_)

    @takes_fields_of(CompletionRequest)
    def complete(self, request: CompletionRequest) -> Completion:
        """Continue `prompt`. Takes the fields of `CompletionRequest`."""
        return self._fetch(calls.complete(request, stream=False))

    @takes_fields_of(CompletionRequest)
    def stream_completion(self, request: CompletionRequest) -> AbstractContextManager[Iterator[Completion]]:
        """Like `complete`, as a context manager that gives the events. Leaving it aborts the request."""
        return self._stream(calls.complete(request, stream=True))

    @takes_fields_of(EmbeddingRequest)
    def embed(self, request: EmbeddingRequest) -> Embeddings:
        """Embed `input`. Takes the fields of `EmbeddingRequest`."""
        return self._fetch(calls.embed(request))

    @takes_fields_of(RerankRequest)
    def rerank(self, request: RerankRequest) -> Ranking:
        """Order `documents` by how well they answer `query`. Takes the fields of `RerankRequest`."""
        return self._fetch(calls.rerank(request))

    @takes_fields_of(TokenizeRequest)
    def tokenize(self, request: TokenizeRequest) -> list[int]:
        """The token ids of `prompt`, or of `messages`. Takes the fields of `TokenizeRequest`."""
        return (self._fetch(calls.tokenize(request))).tokens

    def detokenize(self, tokens: Sequence[int], *, model: str | None = None) -> str:
        return (self._fetch(calls.detokenize(tokens, model))).prompt

    def tokenizer_info(self, *, model: str | None = None) -> TokenizerInfo:
        return self._fetch(calls.tokenizer_info(model))

    def models(self) -> list[Model]:
        return self._fetch(calls.MODELS).data

    def load_adapter(self, name: str, source: str | PathLike[str], *, model: str | None = None) -> Model:
        """Serve the adapter at `source`, a folder on the server or a Hub name, as `name`. Needs an admin key."""
        return self._fetch(calls.load_adapter(name, source, model))

    def unload_adapter(self, name: str) -> Model:
        return self._fetch(calls.unload_adapter(name))

    def logits_processors(self) -> list[ProcessorInfo]:
        return self._fetch(calls.LOGITS_PROCESSORS).data

    def cluster(self) -> ClusterStatus:
        return self._fetch(calls.CLUSTER)

    def _fetch(self, call: Call[T]) -> T:
        return call.decode(self._send(call, Attempts(self._max_retries), stream=False).content)

    def _send(self, call: Call[T], attempts: Attempts, *, stream: bool) -> httpx.Response:
        while True:
            if attempts.delay:
                time.sleep(attempts.delay)
            with attempts.attempt():
                response = self._http.send(call.request(self._http), stream=stream)
                if response.is_success:
                    return response
                response.read()
                raise calls.api_error(response)

    @contextmanager
    def _stream(self, call: Call[T]) -> Iterator[Iterator[T]]:
        attempts = Attempts(self._max_retries)
        response = self._send(call, attempts, stream=True)
        with closing(response), closing(self._events(call, response, attempts)) as events:
            yield events

    @contextmanager
    def _chat_stream(self, request: ChatRequest) -> Iterator[ChatStream]:
        with self._stream(calls.stream_chat(request)) as chunks:
            yield ChatStream(chunks, shows_usage=calls.asks_for_usage(request))

    def _events(self, call: Call[T], response: httpx.Response, attempts: Attempts) -> Generator[T]:
        while True:
            with attempts.attempt(), closing(response):
                reader = EventReader(call, response, attempts)
                for data in response.iter_bytes():
                    yield from reader.feed(data)
                return reader.finish()
            response = self._send(call, attempts, stream=True)
