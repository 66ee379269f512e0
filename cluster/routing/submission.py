"""Holds the outputs of one call until its handler reads them."""

import asyncio
from collections.abc import Callable, Iterable

from engine_core.messages import Failure, RequestOutput

MAX_UNREAD_OUTPUTS = 2**15
"""An engine never waits for a client. One that falls this far behind loses its call, which bounds the memory."""
_STOPPED_READING = Failure("invalid", "The client stopped reading the response.")


class BufferedSubmission:
    """Implements `Submission`. `cancel` is given the ids of unfinished requests, to abort wherever they run."""

    def __init__(self, request_ids: Iterable[str], cancel: Callable[[list[str]], None]) -> None:
        self.engine_id = ""
        self.is_closed = False
        self._unfinished = set(request_ids)
        self._cancel = cancel
        self._unread: list[RequestOutput] = []
        self._arrived: asyncio.Future[None] | None = None

    async def receive(self) -> list[RequestOutput]:
        while not self._unread:
            self._arrived = asyncio.get_running_loop().create_future()  # For each token, so not an `Event`.
            await self._arrived
        outputs, self._unread = self._unread, []
        return outputs

    def abort(self, request_id: str) -> None:
        self._unread = [output for output in self._unread if output.request_id != request_id]
        if request_id in self._unfinished:
            self._unfinished.remove(request_id)
            self._cancel([request_id])

    def close(self) -> None:
        self.is_closed = True
        if self._unfinished:
            request_ids, self._unfinished = list(self._unfinished), set()
            self._cancel(request_ids)

    def deliver(self, output: RequestOutput) -> None:
        self._append(output)
        if len(self._unread) >= MAX_UNREAD_OUTPUTS:
            request_ids = list(self._unfinished)
            self.close()
            for request_id in request_ids:
                self._append(RequestOutput(request_id, finish_reason="error", failure=_STOPPED_READING))

    def _append(self, output: RequestOutput) -> None:
        self._unread.append(output)
        if output.finish_reason is not None:
            self._unfinished.discard(output.request_id)
        if self._arrived and not self._arrived.done():
            self._arrived.set_result(None)
