"""The engines of one model, as one router sees them: it keeps a link to each, and gives up those that hang."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from cluster.config import RoutingPolicy, ServerConfig
from cluster.routing.dispatcher import Dispatcher
from cluster.routing.flight import Call
from cluster.routing.interface import NoEngineError
from cluster.routing.link import EngineAddress, Link
from cluster.routing.placement import Placer
from cluster.routing.submission import BufferedSubmission
from cluster.routing.view import EngineView
from cownose.responses import EngineStatus
from engine_core.messages import EngineInfo, EngineLoad, NewRequest
from engine_core.stats import EngineStats
from engine_core.wire import STALL_SECONDS, Draining, Report, Solo, ToRouter, Welcome

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.1
MAX_WAITING_CALLS = 4096
"""For a first engine. The engines' own queues bound all other waiting."""
_LONE_TICK_SECONDS = 1.0
"""With one engine there is nothing to move, and waking the loop costs as much as a token."""
_MAX_LATE_SECONDS = 0.4
"""A later tick shows that the router itself was held up, and that time is not counted against an engine."""
_RECONNECT_SECONDS = 0.5
_DEMAND_SECONDS = 1.0
_WAIT_SECONDS, _START_SECONDS = 60.0, 600.0
_SAME_WEIGHTS_SECONDS = 30.0
"""How long a stream waits for its weights while only others are up. After an update, they never come."""
_SLOW_STEP_FACTOR = 8
_REQUESTS_PER_TURN = 128
"""Of one call. Then the loop's other tasks get a turn."""


class EnginePool:
    """Implements `Engines`. Everything here runs on one asyncio loop. A server makes one with `for_config`."""

    def __init__(
        self,
        model: str,
        *,
        policy: RoutingPolicy = "cache_aware",
        kv_transfer: bool = True,
        step_tokens: int = 512,
        on_demand: Callable[[], object] | None = None,
        wait_seconds: float = _WAIT_SECONDS,
        hang_seconds: float = 12.0,
        stall_seconds: float = STALL_SECONDS,
    ) -> None:
        """Requests wait `wait_seconds` with no engine up. Meanwhile `on_demand` is called, at once and each second."""
        self._model = model
        self._step_tokens = step_tokens
        self._on_demand = on_demand
        self._wait_seconds = wait_seconds
        self._hang_seconds = hang_seconds
        self._stall_seconds = stall_seconds
        self._dispatcher = Dispatcher(Placer(policy, kv_transfer), time.monotonic)
        self._engines = self._dispatcher.placer.engines
        """Those that have answered."""
        self._listed: dict[str, EngineAddress] = {}
        self._links: dict[str, Link] = {}
        """By engine id. An engine that is no longer listed is draining: it keeps its link until its requests end."""
        self._stopped: set[str] = set()
        """Drained, and still listed. A new link would keep such an engine from stopping."""
        self._patience: dict[str, float] = {}
        """For engines that were given up as hung. One that comes back was only slow, and gets longer."""
        self._changed = asyncio.Event()
        self._num_waiting_calls = 0
        self._demanded_at = -_DEMAND_SECONDS
        self._timer: asyncio.TimerHandle | None = None
        self._tick_due_at = 0.0

    @classmethod
    def for_config(cls, config: ServerConfig, on_demand: Callable[[], object] | None = None) -> Self:
        """With `on_demand`, requests wait long enough for an engine to start."""
        return cls(
            config.name,
            policy=config.routing_policy,
            kv_transfer=config.kv_transfer,
            step_tokens=config.max_num_batched_tokens,
            on_demand=on_demand,
            wait_seconds=_START_SECONDS if on_demand else _WAIT_SECONDS,
        )

    def update(self, addresses: Iterable[EngineAddress]) -> None:
        """Set the engines that may be given new requests, of all roles."""
        self._listed = {address.id: address for address in addresses}
        self._stopped &= self._listed.keys()
        self._patience = {id_: seconds for id_, seconds in self._patience.items() if id_ in self._listed}
        for engine in self._engines.values():
            engine.is_listed = engine.id in self._listed
        for link in list(self._links.values()):
            self._close_if_drained(link)
        for engine_id in self._listed:
            self._connect(engine_id)
        self._dispatcher.retry_stranded()
        self._changed.set()
        self._schedule_tick()

    def close(self) -> None:
        self._listed = {}
        if self._timer:
            self._timer.cancel()
        for engine in self._engines.values():
            engine.is_listed = False
        for link in list(self._links.values()):
            self._drop(link, "the router is stopping")
        for flight in list(self._dispatcher.stranded):
            self._dispatcher.fail(flight, "The router is stopping.")

    @property
    def is_ready(self) -> bool:
        return any(engine.is_open for engine in self._engines.values())

    async def info(self) -> EngineInfo:
        if not self.is_ready:
            await self._wait_until_ready()
        # Engines size their context from the memory that they find, and a request must fit whichever it gets.
        return min((e.info for e in self._engines.values() if e.is_open), key=lambda info: info.max_model_len)

    async def submit(self, requests: Sequence[NewRequest]) -> BufferedSubmission:
        if not self.is_ready:
            await self._wait_until_ready()
        submission = BufferedSubmission((request.id for request in requests), self._dispatcher.abort)
        call = Call(submission.deliver, time.monotonic())
        submission.engine_id = self._dispatcher.submit(call, requests[:_REQUESTS_PER_TURN])
        try:
            for start in range(_REQUESTS_PER_TURN, len(requests), _REQUESTS_PER_TURN):
                await asyncio.sleep(0)
                if not submission.is_closed:
                    self._dispatcher.submit(call, requests[start : start + _REQUESTS_PER_TURN])
        except asyncio.CancelledError:
            submission.close()
            raise
        return submission

    def statuses(self) -> list[EngineStatus]:
        return [self._status(link.address) for link in self._links.values()]

    def stats(self) -> Mapping[str, EngineStats]:
        return {engine.id: engine.stats for engine in self._engines.values() if engine.stats}

    def link_message(self, link: Link, message: ToRouter) -> None:
        engine = self._engines.get(link.address.id)
        if engine is None:
            if isinstance(message, Welcome):
                engine = EngineView(link.address, message.info, message.load, link.send)
                self._dispatcher.add_engine(engine, message.blocks)
                self._changed.set()
        elif isinstance(message, Report):
            self._dispatcher.report(engine, message)
            if not engine.is_open:
                self._close_if_drained(link)
        elif isinstance(message, Solo):
            engine.solo_request_id = message.request_id
        elif isinstance(message, Draining):
            engine.is_stopping = True
            self._stopped.add(engine.id)

    def link_lost(self, link: Link, reason: str) -> None:
        engine_id = link.address.id
        engine = self._engines.get(engine_id)
        if engine and (engine.is_open or engine.flights):
            logger.warning("Engine %s was lost: %s. It had %d requests.", engine_id, reason, len(engine.flights))
        elif engine is None and engine_id in self._listed:
            logger.warning("Cannot link to engine %s: %s.", engine_id, reason)
        self._drop(link, reason)
        self._schedule_tick()
        asyncio.get_running_loop().call_later(_RECONNECT_SECONDS, self._connect, engine_id)

    def _connect(self, engine_id: str) -> None:
        if engine_id in self._listed and engine_id not in self._links and engine_id not in self._stopped:
            self._links[engine_id] = Link(self._listed[engine_id], self)

    def _drop(self, link: Link, reason: str) -> None:
        link.close()
        del self._links[link.address.id]
        if engine := self._engines.get(link.address.id):
            self._dispatcher.remove_engine(engine, reason)

    def _close_if_drained(self, link: Link) -> None:
        engine = self._engines.get(link.address.id)
        if engine.is_drained if engine else link.address.id not in self._listed:
            self._drop(link, "it has drained")

    def _schedule_tick(self) -> None:
        """Unless one is due sooner."""
        seconds = _LONE_TICK_SECONDS if len(self._links) == 1 and self.is_ready else TICK_SECONDS
        if self._timer:
            if self._tick_due_at < time.monotonic() + seconds:
                return
            self._timer.cancel()
        self._tick_due_at = time.monotonic() + seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick, seconds)

    def _tick(self, seconds: float) -> None:
        now, self._timer = time.monotonic(), None
        seconds += min(now - self._tick_due_at, _MAX_LATE_SECONDS)
        self._schedule_tick()
        for link in list(self._links.values()):
            link.silent_seconds += seconds
            if link.silent_seconds > min(self._hang_seconds, self._stall_seconds) and self._is_hung(link):
                self._patience[link.address.id] = 2 * link.silent_seconds
                self.link_lost(link, f"it made no progress for {link.silent_seconds:.0f} s")
            else:
                self._close_if_drained(link)
        self._dispatcher.review()
        if self._dispatcher.stranded:
            self._expire_stranded(now)
        if self._num_waiting_calls or self._dispatcher.stranded:
            self._demand()

    def _is_hung(self, link: Link) -> bool:
        """A frozen process or a cut network shows in ZMQ's pings. This is for a live process with a stuck loop."""
        engine = self._engines.get(link.address.id)
        if link.silent_seconds > self._stall_seconds:
            return True
        if engine is None or link.silent_seconds < self._patience.get(engine.id, 0):
            return False
        # A wrong guess then costs a recompute. With nowhere else to go, it would only throw away a slow step.
        peers = (peer for peer in self._engines.values() if peer is not engine and peer.is_open)
        if not any(peer.info.weights_digest == engine.info.weights_digest for peer in peers):
            return False
        load, step_seconds = engine.load, engine.load.step_seconds
        if num_tokens := min(engine.num_pending_tokens, self._step_tokens):
            if not load.prefill_tokens_per_second:  # Its first steps may be compiling kernels.
                return False
            step_seconds += num_tokens / load.prefill_tokens_per_second
        return link.silent_seconds > _SLOW_STEP_FACTOR * step_seconds

    def _expire_stranded(self, now: float) -> None:
        if self.is_ready:
            limit, lack = min(self._wait_seconds, _SAME_WEIGHTS_SECONDS), "no engine with the same weights"
        else:
            limit, lack = self._wait_seconds, "no other"
        for flight in [flight for flight, since in self._dispatcher.stranded.items() if now - since > limit]:
            self._dispatcher.fail(flight, f"The request's engine was lost, and {lack} came up within {limit:g} s.")

    def _demand(self) -> None:
        now = time.monotonic()
        if self._on_demand and now - self._demanded_at >= _DEMAND_SECONDS and not self.is_ready:
            self._demanded_at = now
            self._on_demand()

    async def _wait_until_ready(self) -> None:
        if self._num_waiting_calls >= MAX_WAITING_CALLS:
            raise NoEngineError(f"No engine of {self._model} is up, and {MAX_WAITING_CALLS} calls wait for one.")
        self._schedule_tick()
        self._demand()
        self._num_waiting_calls += 1
        try:
            async with asyncio.timeout(self._wait_seconds):
                while not self.is_ready:
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise NoEngineError(f"No engine of {self._model} came up within {self._wait_seconds:g} s.") from None
        finally:
            self._num_waiting_calls -= 1

    def _status(self, address: EngineAddress) -> EngineStatus:
        engine = self._engines.get(address.id)
        load = engine.load if engine else EngineLoad()
        return EngineStatus(
            id=address.id,
            model=self._model,
            node=address.node,
            pid=address.pid,
            state="connecting" if engine is None else "ready" if engine.is_open else "draining",
            running=load.running,
            waiting=load.waiting + (len(engine.unreported) if engine else 0),
            kv_blocks_used=load.kv_blocks_used,
            kv_blocks_total=engine.info.kv_blocks_total if engine else 0,
        )
