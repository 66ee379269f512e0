"""Sends a batch's requests, many at once, and tells a line's own failure from the server's."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import httpx
import msgspec
from msgspec import Raw, Struct

from cluster.offline.batch_input import BatchError, BatchInput, Item, Problem
from cluster.offline.batch_output import BatchOutput, Response
from cownose.calls import api_error

_PASSING_STATUSES = {408, 429, 502, 503, 504}
_MAX_SERVER_ERRORS = 3
"""Then a line that a working server keeps failing on is itself to blame."""
_MAX_DELAY_SECONDS = 5.0


class BatchRun:
    """A worker whose line has failed for `patience` seconds, in which no other was answered, stops with no record."""

    def __init__(
        self, source: BatchInput, output: BatchOutput, connect: Callable[[], httpx.AsyncClient], patience: float
    ) -> None:
        self._pending: Iterator[Item] = (item for item in source.items() if not output.has(item))
        self._output = output
        self._connect = connect
        self._patience = patience
        self._answered_at = 0.0
        self._given_up: str | None = None
        self.trouble: str | None = None
        """Why requests are being repeated, until one is answered."""
        self.output_tokens = 0

    async def run(self, concurrency: int) -> None:
        """Raises `BatchError` if any line is left without a record."""
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(concurrency, self._output.num_lines - self._output.num_done)):
                    workers.create_task(self._work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if self._given_up:
            raise BatchError(f"The server answered nothing for {self._patience:g} s ({self._given_up}).")

    async def _work(self) -> None:
        # A client for each worker: one pool would scan all its connections at each request.
        async with self._connect() as http:
            for item in self._pending:
                if item.problem:
                    self._output.write(item, None, item.problem)
                    await asyncio.sleep(0)
                elif (response := await self._send(http, item)) is not None:
                    self._record(item, response)
                else:
                    return

    async def _send(self, http: httpx.AsyncClient, item: Item) -> httpx.Response | None:
        failing_since, delay, server_errors = None, 0.1, 0
        while True:
            try:
                response = await http.post(item.path, content=item.body, headers={"content-type": "application/json"})
                if response.status_code == 401 or response.is_redirect:
                    raise BatchError(f"The server refused the batch: {api_error(response)}")
                if response.status_code not in _PASSING_STATUSES:
                    server_errors += response.is_server_error and await self._is_working(http)
                    if not response.is_server_error or server_errors >= _MAX_SERVER_ERRORS:
                        return response
                self.trouble = str(api_error(response)).rstrip(".")
            except httpx.HTTPError as error:
                self.trouble = (str(error) or type(error).__name__).rstrip(".")
            failing_since = max(failing_since or time.monotonic(), self._answered_at)
            if time.monotonic() - failing_since > self._patience:
                self._given_up = self.trouble
                return None
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(2 * delay, _MAX_DELAY_SECONDS)

    async def _is_working(self, http: httpx.AsyncClient) -> bool:
        """A server can be healthy by its own account and still fail every request."""
        return self._output.num_done > self._output.num_failed and not (await http.get("/health")).is_server_error

    def _record(self, item: Item, response: httpx.Response) -> None:
        self._answered_at, self.trouble = time.monotonic(), None
        problem = None
        if not response.is_success:
            error = api_error(response)
            problem = Problem(error.code or error.type, error.message)
        try:
            body = msgspec.json.format(response.content.decode(), indent=-1).encode()  # On one line.
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            body = msgspec.json.encode(response.text)
            problem = problem or Problem("invalid_response", "The answer is not JSON.")
        request_id = response.headers.get("x-request-id", item.line.id)
        self._output.write(item, Response(response.status_code, request_id, Raw(body)), problem)
        with suppress(msgspec.DecodeError):
            usage = msgspec.json.decode(body, type=_Counted).usage
            self.output_tokens += usage.completion_tokens or usage.output_tokens


class _Usage(Struct):
    completion_tokens: int = 0
    output_tokens: int = 0


class _Counted(Struct):
    usage: _Usage
