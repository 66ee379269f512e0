"""An httpx transport to an ASGI app on another thread's loop. Unlike httpx's own, it streams, and it can block."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue

import httpx
from starlette.types import ASGIApp, Message

_Put = Callable[[Message | None], object]
"""Takes each message that the app sends, and then None, however the app ended."""


class AppTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Serves any number of clients, on any threads and loops. Closing a client leaves it open."""

    def __init__(self, app: ASGIApp, loop: asyncio.AbstractEventLoop) -> None:
        self._app: ASGIApp | None = app
        self._loop = loop

    def disconnect(self) -> None:
        """Let go of the app, and refuse new requests."""
        self._app = None

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if asyncio._get_running_loop() is self._loop:
            raise RuntimeError("A blocking call here would wait for itself. Inside `map`, call `llm.aio`.")
        messages: SimpleQueue[Message | None] = SimpleQueue()
        hang_up = self._start(request, request.read(), messages.put)
        try:
            return _response(messages.get(), _BlockingBody(messages.get, hang_up))
        except BaseException:
            hang_up()
            raise

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        messages: asyncio.Queue[Message | None] = asyncio.Queue()
        own_loop = asyncio.get_running_loop()

        def put(message: Message | None) -> None:
            with suppress(RuntimeError):  # The caller's loop has closed.
                own_loop.call_soon_threadsafe(messages.put_nowait, message)

        hang_up = self._start(request, await request.aread(), put)
        try:
            return _response(await messages.get(), _AsyncBody(messages.get, hang_up))
        except BaseException:
            hang_up()
            raise

    def _start(self, request: httpx.Request, body: bytes, put: _Put) -> Callable[[], object]:
        """Return a function that cancels the app's handler, which aborts its requests."""
        if self._app is None:
            raise httpx.ConnectError("The model was closed.")
        call = asyncio.run_coroutine_threadsafe(_call(self._app, request, body, put), self._loop)
        call.add_done_callback(lambda _: put(None))
        return call.cancel


async def _call(app: ASGIApp, request: httpx.Request, body: bytes, put: _Put) -> None:
    unread: asyncio.Queue[Message] = asyncio.Queue()
    unread.put_nowait({"type": "http.request", "body": body})

    async def send(message: Message) -> None:
        put(message)

    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.url.scheme,
        "path": request.url.path,
        "query_string": request.url.query,
        "headers": [(name.lower(), value) for name, value in request.headers.raw],
    }
    await app(scope, unread.get, send)


def _response(start: Message | None, body: httpx.SyncByteStream | httpx.AsyncByteStream) -> httpx.Response:
    start = _checked(start)
    return httpx.Response(start["status"], headers=start.get("headers"), stream=body)


def _checked(message: Message | None) -> Message:
    if message is None:
        raise httpx.ReadError("The answer was cut short: the model was closed, or failed.")
    return message


class _BlockingBody(httpx.SyncByteStream):
    def __init__(self, get: Callable[[], Message | None], hang_up: Callable[[], object]) -> None:
        self._get, self._hang_up = get, hang_up

    def __iter__(self) -> Iterator[bytes]:
        while (message := _checked(self._get())).get("more_body"):
            yield message["body"]
        yield message.get("body", b"")

    def close(self) -> None:
        self._hang_up()


class _AsyncBody(httpx.AsyncByteStream):
    def __init__(self, get: Callable[[], Awaitable[Message | None]], hang_up: Callable[[], object]) -> None:
        self._get, self._hang_up = get, hang_up

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (message := _checked(await self._get())).get("more_body"):
            yield message["body"]
        yield message.get("body", b"")

    async def aclose(self) -> None:
        self._hang_up()
