"""The engines of one model, as one router sees them: which are up, and where each request is."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cluster.routing.interface import EngineStatus, NoEngineError
from cluster.routing.link import EngineAddress, Link
from cluster.routing.policy import Candidate, least_loaded
from cluster.routing.submission import BufferedSubmission
from engine_core.messages import EngineInfo, Failure, NewRequest, RequestOutput
from engine_core.wire import STALL_SECONDS, ProtocolError

logger = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.5


class _Placement(NamedTuple):
    submission: BufferedSubmission
    link: Link


class EnginePool:
    """Implements `Engines`. Everything here runs on one asyncio loop."""

    def __init__(self, model: str, *, wait_seconds: float = 30.0, stall_seconds: float = STALL_SECONDS) -> None:
        self._model = model
        self._wait_seconds = wait_seconds
        self._stall_seconds = stall_seconds
        self._listed: dict[str, EngineAddress] = {}
        self._links: dict[str, Link] = {}
        """By engine id. An engine that is no longer listed is draining: it keeps its link until its requests end."""
        self._placements: dict[str, _Placement] = {}
        self._changed = asyncio.Event()

    def update(self, addresses: Iterable[EngineAddress]) -> None:
        """Set the engines that may be given new requests."""
        self._listed = {address.id: address for address in addresses}
        for link in list(self._links.values()):
            self._close_if_drained(link)
        for engine_id in self._listed:
            self._connect(engine_id)
        self._changed.set()

    def close(self) -> None:
        self._listed = {}
        for link in list(self._links.values()):
            link.close()
            self.link_lost(link, "the router is stopping")

    @property
    def is_ready(self) -> bool:
        return bool(self._ready())

    async def info(self) -> EngineInfo:
        # Engines size their context from the memory that they find, and a request must fit whichever it gets.
        return min((info for _, info in await self._wait_until_ready()), key=lambda info: info.max_model_len)

    async def submit(self, requests: Sequence[NewRequest]) -> BufferedSubmission:
        ready = await self._wait_until_ready()
        # A call's choices stay together, so that their prompt is computed once.
        link, _ = ready[least_loaded([Candidate(info, link.load) for link, info in ready])]
        submission = BufferedSubmission(link.address.id, (request.id for request in requests), self._abort)
        try:
            link.submit(requests)
        except ProtocolError as error:
            for request in requests:
                submission.fail(request.id, Failure("invalid", f"The request cannot be sent to an engine: {error}"))
        else:
            self._placements.update((request.id, _Placement(submission, link)) for request in requests)
        return submission

    def statuses(self) -> list[EngineStatus]:
        return [self._status(link) for link in self._links.values()]

    def link_ready(self, link: Link) -> None:
        self._changed.set()

    def link_outputs(self, link: Link, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            placement = self._placements.get(output.request_id)
            if placement is None:  # It was aborted while this output was on its way.
                continue
            if output.finish_reason is not None:
                del self._placements[output.request_id]
            placement.submission.deliver(output)
        self._close_if_drained(link)

    def link_lost(self, link: Link, reason: str) -> None:
        engine_id = link.address.id
        del self._links[engine_id]
        failure = Failure("internal", f"Engine {engine_id} was lost: {reason}.")
        for request_id in link.request_ids:
            self._placements.pop(request_id).submission.fail(request_id, failure)
        if engine_id in self._listed:
            logger.warning("%s It had %d requests.", failure.message, len(link.request_ids))
            asyncio.get_running_loop().call_later(_RECONNECT_SECONDS, self._connect, engine_id)

    def _connect(self, engine_id: str) -> None:
        if engine_id in self._listed and engine_id not in self._links:
            self._links[engine_id] = Link(self._listed[engine_id], self, self._stall_seconds)

    def _close_if_drained(self, link: Link) -> None:
        if link.address.id not in self._listed and not link.request_ids:
            link.close()
            self._links.pop(link.address.id, None)

    def _abort(self, request_ids: list[str]) -> None:
        by_link: defaultdict[Link, list[str]] = defaultdict(list)
        for request_id in request_ids:
            link = self._placements.pop(request_id).link
            if request_id in link.request_ids:  # Else its end is later in the frame that is being delivered.
                by_link[link].append(request_id)
        for link, own in by_link.items():
            link.abort(own)
            self._close_if_drained(link)

    def _ready(self) -> list[tuple[Link, EngineInfo]]:
        return [(link, link.info) for link in self._links.values() if link.info and link.address.id in self._listed]

    async def _wait_until_ready(self) -> list[tuple[Link, EngineInfo]]:
        if ready := self._ready():
            return ready
        try:
            async with asyncio.timeout(self._wait_seconds):
                while not (ready := self._ready()):
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise NoEngineError(f"No engine of {self._model} came up within {self._wait_seconds:g} s.") from None
        return ready

    def _status(self, link: Link) -> EngineStatus:
        address, load = link.address, link.load
        return EngineStatus(
            id=address.id,
            model=self._model,
            node=address.node,
            pid=address.pid,
            state="connecting" if link.info is None else "ready" if address.id in self._listed else "draining",
            running=load.running,
            waiting=load.waiting,
            kv_blocks_used=load.kv_blocks_used,
            kv_blocks_total=link.info.kv_blocks_total if link.info else 0,
        )
