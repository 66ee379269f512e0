"""Holds the outputs of one call until its handler reads them."""

import asyncio
from collections.abc import Callable, Iterable

from engine_core.messages import Failure, RequestOutput

MAX_UNREAD_OUTPUTS = 2**15
"""An engine never waits for a client. One that falls this far behind loses its call, which bounds the memory."""


class BufferedSubmission:
    """Implements `Submission`. `cancel` is given the ids of unfinished requests, to abort wherever they run."""

    def __init__(self, engine_id: str, request_ids: Iterable[str], cancel: Callable[[list[str]], None]) -> None:
        self.engine_id = engine_id
        self._unfinished = set(request_ids)
        self._cancel = cancel
        self._unread: list[RequestOutput] = []
        self._arrived = asyncio.Event()

    async def receive(self) -> list[RequestOutput]:
        while not self._unread:
            self._arrived.clear()
            await self._arrived.wait()
        outputs, self._unread = self._unread, []
        return outputs

    def abort(self, request_id: str) -> None:
        self._unread = [output for output in self._unread if output.request_id != request_id]
        if request_id in self._unfinished:
            self._unfinished.remove(request_id)
            self._cancel([request_id])

    def close(self) -> None:
        if self._unfinished:
            request_ids, self._unfinished = list(self._unfinished), set()
            self._cancel(request_ids)

    def deliver(self, output: RequestOutput) -> None:
        self._append(output)
        if len(self._unread) >= MAX_UNREAD_OUTPUTS:
            request_ids = list(self._unfinished)
            self.close()
            for request_id in request_ids:
                self.fail(request_id, Failure("invalid", "The client stopped reading the response."))

    def fail(self, request_id: str, failure: Failure) -> None:
        """End a request that no engine will end."""
        self._append(RequestOutput(request_id, finish_reason="error", failure=failure))

    def _append(self, output: RequestOutput) -> None:
        self._unread.append(output)
        if output.finish_reason is not None:
            self._unfinished.discard(output.request_id)
        self._arrived.set()
