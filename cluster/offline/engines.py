"""One engine on a thread of this process, as the pipeline sees it."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from queue import SimpleQueue

from cluster.routing.interface import NoEngineError
from cluster.routing.submission import BufferedSubmission
from cownose.responses import EngineStatus
from engine_core.engine import Engine
from engine_core.messages import EngineInfo, EngineLoad, Failure, NewRequest, RequestOutput
from engine_core.stats import EngineStats
from engine_core.wire import HEARTBEAT_SECONDS, ProtocolError, pack_request, unpack_request

logger = logging.getLogger(__name__)

_ID = "local"
_ROUTER = b"local"


class LocalEngines:
    """Implements `Engines` on `loop`. One thread builds and steps the engine: Numba's settings are per thread."""

    def __init__(self, model: str, build: Callable[[], Engine], loop: asyncio.AbstractEventLoop) -> None:
        self._model = model
        self._loop = loop
        self._info: Future[EngineInfo] = Future()
        self._load = EngineLoad()
        self._stats_due_at = 0.0
        self._stats = EngineStats()
        """The engine's own, which its thread changes. Readers need no moment at which all of it agrees."""
        self._ending: str | None = None
        self._submissions: dict[str, BufferedSubmission] = {}
        self._inbox: SimpleQueue[tuple[list[NewRequest], list[str]]] = SimpleQueue()
        """Requests to add, and the ids of requests to abort."""
        self._thread = threading.Thread(target=self._run, args=(build,), name="cownose-engine", daemon=True)

    def start(self) -> None:
        """Wait for the build, on any thread but the loop's, and raise what it raised."""
        self._thread.start()
        self._info.result()

    def close(self) -> None:
        """For any thread but the loop's. A build cannot be cut short, so one in progress is left to close itself."""
        self._ending = "The model was closed."
        self._inbox.put(([], []))
        if self._info.done():
            self._thread.join()

    @property
    def is_ready(self) -> bool:
        return self._ending is None

    async def info(self) -> EngineInfo:
        if self._ending:
            raise NoEngineError(self._ending)
        return self._info.result()

    async def submit(self, requests: Sequence[NewRequest]) -> BufferedSubmission:
        await self.info()
        submission = BufferedSubmission((request.id for request in requests), self._abort)
        submission.engine_id = _ID
        try:
            # An engine relies on the bounds that decoding checks.
            checked = [unpack_request(pack_request(request)) for request in requests]
        except ProtocolError as error:
            for request in requests:
                submission.deliver(_failed(request.id, Failure("invalid", f"The engine cannot read this: {error}")))
        else:
            self._submissions.update((request.id, submission) for request in requests)
            self._inbox.put((checked, []))
        return submission

    def statuses(self) -> list[EngineStatus]:
        if self._ending:
            return []
        status = EngineStatus(
            id=_ID,
            model=self._model,
            node=_ID,
            pid=os.getpid(),
            state="ready",
            running=self._load.running,
            waiting=self._load.waiting,
            kv_blocks_used=self._load.kv_blocks_used,
            kv_blocks_total=self._info.result().kv_blocks_total,
        )
        return [status]

    def stats(self) -> Mapping[str, EngineStats]:
        return {_ID: self._stats}

    def _abort(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._submissions.pop(request_id, None)
        self._inbox.put(([], request_ids))

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if submission := self._submissions.get(output.request_id):  # Else it was aborted meanwhile.
                if output.finish_reason is not None:
                    del self._submissions[output.request_id]
                submission.deliver(output)

    def _fail_all(self, reason: str) -> None:
        while self._submissions:
            request_id, submission = self._submissions.popitem()
            submission.deliver(_failed(request_id, Failure("internal", reason)))

    def _run(self, build: Callable[[], Engine]) -> None:
        try:
            engine = build()
        except BaseException as error:
            self._info.set_exception(error)
            return
        self._info.set_result(engine.info)
        with closing(engine):
            try:
                while not self._ending:
                    self._turn(engine)
            except Exception as error:
                logger.exception("The engine failed.")
                self._ending = f"The engine failed: {error!r}"
                self._on_loop(self._fail_all, self._ending)

    def _turn(self, engine: Engine) -> None:
        """Take what has arrived, waiting for it if there is no work, and then take a step."""
        arrivals = [self._inbox.get() for _ in range(self._inbox.qsize() or int(not engine.has_work))]
        for requests, aborted_ids in arrivals:
            for request in requests:
                engine.add(request, _ROUTER)
            for request_id in aborted_ids:
                engine.abort(request_id)
        outputs = engine.step() if engine.has_work else engine.take_outputs()
        engine.take_block_events()  # They are for routers, and would pile up.
        self._load = engine.load()
        if not engine.has_work or time.monotonic() >= self._stats_due_at:
            self._stats, self._stats_due_at = engine.stats(), time.monotonic() + HEARTBEAT_SECONDS
        if outputs:
            self._on_loop(self._deliver, outputs[_ROUTER])

    def _on_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop closes first, and its calls with it.
            self._loop.call_soon_threadsafe(callback, *arguments)


def _failed(request_id: str, failure: Failure) -> RequestOutput:
    return RequestOutput(request_id, finish_reason="error", failure=failure)
