"""Sends answers: JSON, errors and event streams, for only as long as the client listens."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.http.anthropic.errors import MESSAGES_PATH, messages_error
from cownose.errors import APIError

KEEP_ALIVE_SECONDS = 5.0


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: APIError, scope: Scope) -> Response:
    """In the envelope of the dialect that the request was made in."""
    body = messages_error(error) if scope["path"].startswith(MESSAGES_PATH) else error.response()
    headers = {} if error.retry_after is None else {"retry-after": f"{error.retry_after:g}"}
    return json_response(body, error.status, headers)


class UntilDisconnect(Response):
    """Runs a function that sends the answer, and cancels it when the client leaves. The body must have been read."""

    def __init__(self, answer: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A timeout that is set only at the disconnect tells this cancellation from any other.
        cancellation = asyncio.timeout(None)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            cancellation.reschedule(0)

        try:
            async with cancellation:
                watcher = asyncio.create_task(watch())
                try:
                    await self._answer(scope, receive, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not cancellation.expired():
                raise


class EventStream(Response):
    """Server-sent events. Each item of `frames` is one write; a comment is written when there has been none lately."""

    def __init__(self, frames: AsyncIterator[bytes], headers: Mapping[str, str]) -> None:
        self._frames = frames
        self._is_idle = True
        self.status_code, self.media_type = 200, "text/event-stream"
        self.init_headers({**headers, "cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        keep_alive = asyncio.create_task(self._keep_alive(send))
        try:
            async for frame in self._frames:
                self._is_idle = False
                await send({"type": "http.response.body", "body": frame, "more_body": True})
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": b""})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_idle:
                await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
            self._is_idle = True
