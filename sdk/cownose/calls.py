"""What both clients share, free of I/O: building a call, reading its answer, and deciding on a retry."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar
from urllib.parse import quote, urlencode

import httpx
import msgspec

from cownose import errors
from cownose.requests import (
    AdapterRequest,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    StreamOptions,
    TokenizeRequest,
)
from cownose.responses import (
    ChatChunk,
    ChatCompletion,
    ClusterStatus,
    Completion,
    Detokenization,
    Embeddings,
    ErrorDetail,
    ErrorResponse,
    Listing,
    Model,
    ProcessorInfo,
    Ranking,
    Tokenization,
    TokenizerInfo,
)

P = ParamSpec("P")
T = TypeVar("T")
Owner = TypeVar("Owner")
Request = TypeVar("Request")

_MAX_DELAY_SECONDS = 30.0
_BY_STATUS: dict[int, type[errors.APIError]] = {
    400: errors.BadRequestError,
    401: errors.AuthenticationError,
    404: errors.NotFoundError,
    413: errors.TooLargeError,
    429: errors.OverloadedError,
    503: errors.UnavailableError,
}


def takes_fields_of(
    request_type: Callable[P, Request],
) -> Callable[[Callable[[Owner, Request], T]], Callable[Concatenate[Owner, P], T]]:
    """Turn a method that takes a request into one that takes its fields, so that they are declared only once."""

    def decorate(method: Callable[[Owner, Request], T]) -> Callable[Concatenate[Owner, P], T]:
        def with_fields(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return method(self, request_type(*args, **kwargs))

        with_fields.__name__, with_fields.__doc__ = method.__name__, method.__doc__
        return with_fields

    return decorate


def http_settings(url: str, api_key: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an httpx client."""
    headers = httpx.Headers(options.get("headers"))
    if api_key:
        headers["authorization"] = f"Bearer {api_key}"
    return {
        "base_url": url.rstrip("/").removesuffix("/v1"),
        "timeout": httpx.Timeout(600, connect=10),
        # Each stream holds a connection, so a limit here would queue requests that the server has room for.
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=100),
        **options,
        "headers": headers,
    }


@dataclass(frozen=True)
class Call(Generic[T]):
    path: str
    answer_type: type[T]
    """Of the body, or of each event in a stream."""
    body: bytes | None = None
    deletes: bool = False

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        if self.body is None:
            return http.build_request("DELETE" if self.deletes else "GET", self.path)
        return http.build_request("POST", self.path, content=self.body, headers={"content-type": "application/json"})

    def decode(self, data: bytes) -> T:
        try:
            return msgspec.json.decode(data, type=self.answer_type)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise errors.TransportError(f"The answer to {self.path} makes no sense: {error}") from error


MODELS = Call("/v1/models", Listing[Model])
LOGITS_PROCESSORS = Call("/v1/logits_processors", Listing[ProcessorInfo])
CLUSTER = Call("/cluster", ClusterStatus)


def chat(request: ChatRequest) -> Call[ChatCompletion]:
    return Call("/v1/chat/completions", ChatCompletion, _body(request, stream=False))


def stream_chat(request: ChatRequest) -> Call[ChatChunk]:
    """It always asks for usage, which the final completion needs."""
    options: StreamOptions = {**(request.stream_options or {}), "include_usage": True}
    request = msgspec.structs.replace(request, stream_options=options)
    return Call("/v1/chat/completions", ChatChunk, _body(request, stream=True))


def asks_for_usage(request: ChatRequest) -> bool:
    return bool(request.stream_options and request.stream_options.get("include_usage"))


def tokenize(request: TokenizeRequest) -> Call[Tokenization]:
    return Call("/tokenize", Tokenization, msgspec.json.encode(request))


def detokenize(tokens: Sequence[int], model: str | None) -> Call[Detokenization]:
    return Call("/detokenize", Detokenization, msgspec.json.encode(DetokenizeRequest(tokens, model)))


def tokenizer_info(model: str | None) -> Call[TokenizerInfo]:
    return Call(f"/tokenizer_info?{urlencode({'model': model or ''})}", TokenizerInfo)


def complete(request: CompletionRequest, *, stream: bool) -> Call[Completion]:
    return Call("/v1/completions", Completion, _body(request, stream=stream))


def embed(request: EmbeddingRequest) -> Call[Embeddings]:
    """In base64 unless told otherwise, which is a quarter of the size."""
    request = msgspec.structs.replace(request, encoding_format=request.encoding_format or "base64")
    return Call("/v1/embeddings", Embeddings, _encode(request))


def rerank(request: RerankRequest) -> Call[Ranking]:
    return Call("/v1/rerank", Ranking, _encode(request))


def load_adapter(name: str, source: str | PathLike[str], model: str | None) -> Call[Model]:
    return Call("/admin/adapters", Model, msgspec.json.encode(AdapterRequest(name, fspath(source), model)))


def unload_adapter(name: str) -> Call[Model]:
    return Call(f"/admin/adapters/{quote(name, safe='')}", Model, deletes=True)


def _body(request: ChatRequest | CompletionRequest, *, stream: bool) -> bytes:
    if request.stream and not stream:
        raise TypeError("To stream, call `stream_chat` or `stream_completion`.")
    return _encode(msgspec.structs.replace(request, stream=stream))


def _encode(request: ChatRequest | CompletionRequest | PoolingRequest) -> bytes:
    for name in request.__struct_fields__:
        # JSON would turn it into null, which means absent.
        if isinstance(value := getattr(request, name), float) and not math.isfinite(value):
            raise errors.BadRequestError(f"`{name}` must be finite.", name)
    return msgspec.json.encode(request)


def api_error(response: httpx.Response, frame: bytes | None = None) -> errors.APIError:
    """The error in a response whose body has been read, or in one frame of a stream."""
    body = response.content if frame is None else frame
    try:
        detail = msgspec.json.decode(body, type=ErrorResponse).error
    except (msgspec.DecodeError, UnicodeDecodeError):  # A proxy answered.
        detail = ErrorDetail(f"HTTP {response.status_code}: {body[:200].decode(errors='replace')}", "unknown")
    status = response.status_code
    if frame is not None:
        status = {errors.BadRequestError.type: 400, errors.OverloadedError.type: 429}.get(detail.type, 500)
    kind = _BY_STATUS.get(status, errors.ServerError if status >= 500 else errors.APIError)
    if detail.code == errors.ContextLengthError.code:
        kind = errors.ContextLengthError
    error = kind(detail.message, detail.param, code=detail.code, status=status)
    error.request_id = response.headers.get("x-request-id")
    if (seconds := response.headers.get("retry-after", "")).isdecimal():
        error.retry_after = int(seconds)
    return error


class Attempts:
    """Run each attempt under `attempt()`. If it swallows a failure, wait for `delay` seconds and try again."""

    def __init__(self, max_retries: int) -> None:
        self._retries_left = max_retries
        self._backoff = 0.25
        self.delay = 0.0

    def give_up_retrying(self) -> None:
        self._retries_left = 0

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            # After a read timeout the request may only be slow, and would be as slow again.
            if not self._may_retry(not isinstance(error, httpx.ReadTimeout | httpx.UnsupportedProtocol)):
                raise errors.TransportError(f"{type(error).__name__}: {error}") from error
        except errors.APIError as error:
            if not self._may_retry(error.status in (408, 429) or error.status >= 500, error.retry_after):
                raise

    def _may_retry(self, is_passing: bool, retry_after: float | None = None) -> bool:
        if not is_passing or self._retries_left <= 0:
            return False
        self._retries_left -= 1
        self.delay = min(_MAX_DELAY_SECONDS, (retry_after or 0) + random.uniform(0, self._backoff))
        self._backoff *= 2
        return True


class EventReader(Generic[T]):
    """Reads one response's server-sent events, from bytes that may be cut anywhere."""

    def __init__(self, call: Call[T], response: httpx.Response, attempts: Attempts) -> None:
        self._call = call
        self._response = response
        self._attempts = attempts
        self._unfinished = bytearray()
        self._is_done = False

    def feed(self, data: bytes) -> Iterator[T]:
        # Only a line feed ends a line: text may hold the other characters that `splitlines` breaks at.
        complete, newline, rest = data.rpartition(b"\n")
        if not newline:
            self._unfinished += data
            return
        lines, self._unfinished = (bytes(self._unfinished) + complete).split(b"\n"), bytearray(rest)
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            frame = line[5:].strip()
            if frame == b"[DONE]":
                self._is_done = True
            elif frame.startswith(b'{"error"'):
                raise api_error(self._response, frame)
            else:
                # A retry would repeat what the caller has seen.
                self._attempts.give_up_retrying()
                yield self._call.decode(frame)

    def finish(self) -> None:
        if not self._is_done:
            raise httpx.RemoteProtocolError("The stream ended early.")
