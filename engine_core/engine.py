"""An engine: takes requests, runs steps, and reports what happened to each request."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain, count
from math import inf
from time import monotonic
from typing import Any

from msgspec.structs import replace

from engine_core.blocks import BlockPool
from engine_core.config import EngineConfig
from engine_core.drafting import Drafter
from engine_core.executor import Chunk, ChunkResult, Executor
from engine_core.gates import Gates
from engine_core.load import priority_loads
from engine_core.messages import BlockEvents, EngineInfo, EngineLoad, Failure, NewRequest, RequestOutput
from engine_core.meter import Meter, ReadGpu
from engine_core.peers import Peers, ZmqPeers
from engine_core.request import FINISH_REASONS, Request, Status
from engine_core.scheduler import ModelNeeds, Scheduler, Step
from engine_core.stats import EngineStats
from engine_core.suspects import Turns
from engine_core.transfer import Exports, Pulls

logger = logging.getLogger(__name__)

_GATE_WAIT_S = 0.002
_SWEEP_SECONDS = 0.25
"""The least time between two looks at every deadline and lease."""
_QUEUE_FULL = Failure("overloaded", "The server's queue is full. Try again shortly.")
_WAITED_TOO_LONG = Failure("overloaded", "The request waited too long in the server's queue. Try again shortly.")


class Engine:
    """Not thread-safe. Every request that is added gets exactly one output with a finish reason."""

    def __init__(
        self,
        config: EngineConfig,
        info: EngineInfo,
        executor: Executor,
        drafter: Drafter | None,
        needs: ModelNeeds | None = None,
        *,
        read_gpu: ReadGpu | None = None,
        peers: Peers | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        needs = needs or ModelNeeds()
        can_transfer = config.enable_prefix_caching and not (needs.trailing_caches or needs.whole_prompts)
        self.info = info = replace(info, role=config.role, block_bytes=info.block_bytes if can_transfer else 0)
        self._config = config
        self._executor = executor
        self._drafter = drafter
        self._peers = peers or ZmqPeers()
        self._clock = clock
        self._meter = Meter(read_gpu)
        self._stats = stats = self._meter.stats
        self._pool = pool = BlockPool(info.kv_blocks_total)
        self._scheduler = Scheduler(config, pool, needs, stats, clock)
        self._waiting = self._scheduler.waiting
        self._gates = Gates()
        self._turns = Turns()
        self._pulls = Pulls(info, pool, executor, stats, self._waiting, self._peers, clock, config.kv_transfer_seconds)
        self.exports = Exports(info, pool, executor, stats)
        self._requests: dict[str, Request] = {}
        self._arrivals = count()
        self._in_flight: deque[tuple[Step, Callable[[], list[ChunkResult]], float]] = deque()
        self._outputs: dict[Request, RequestOutput] = {}
        self._sweep_at = inf
        self._load: EngineLoad | None = None
        """None once it is out of date."""

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight)

    @property
    def solo(self) -> Request | None:
        """The suspect that the next steps compute alone. A call of `step` that changes this starts no step."""
        return self._turns.solo

    def add(self, spec: NewRequest, router: bytes) -> None:
        """Queue a request, whose outputs go to `router`. It replaces an earlier one with its id."""
        self.abort(spec.id)
        request = Request(spec, router, next(self._arrivals), self.info, self._clock())
        self._stats.replays += spec.is_replay
        highest = max(chain(request.token_ids, spec.predicted_token_ids))
        if highest >= self.info.vocab_size:
            message = f"Token id {highest} is outside the vocabulary of {self.info.vocab_size}."
            self._end(request, Status.FAILED, Failure("invalid", message))
        elif request.room < min(1, request.max_tokens):
            self._end(request, Status.LENGTH_CAPPED if spec.output_token_ids else Status.IGNORED)
        else:
            self._enqueue(request)

    def abort(self, request_id: str) -> None:
        if request := self._requests.get(request_id):
            self._end(request, Status.ABORTED)

    def abort_router(self, router: bytes) -> None:
        for request in [request for request in self._requests.values() if request.router == router]:
            self._end(request, Status.ABORTED)

    def withdraw(self, request_id: str, even_if_running: bool = False) -> None:
        """Hand a request back to its router, which replays it elsewhere."""
        request = self._requests.get(request_id)
        if request and (even_if_running or request.status is not Status.RUNNING):
            self._end(request, Status.HANDED_BACK)

    def step(self) -> dict[bytes, list[RequestOutput]]:
        """Plan a step and start it. Then wait for the oldest one, unless there is room for another in flight."""
        self.expire()
        if self._gates:
            self._pass_gates()
        now = self._clock()
        planned = self._plan_turn() if self._turns.suspects or self._turns.solo else self._scheduler.schedule()
        if planned:
            self._in_flight.append((planned, self._executor.submit(planned.plan), now))
            if planned.num_prefill_tokens or planned.plan.admissions:
                self._load = None
        if self._in_flight and (not planned or len(self._in_flight) >= self._executor.max_steps_in_flight):
            step, wait, submitted_at = self._in_flight.popleft()
            results, now = wait(), self._clock()
            self._meter.count_step(step.num_prefill_tokens, submitted_at, now)
            for (request, preemptions), chunk, result in zip(step.requests, step.plan.chunks, results, strict=True):
                if request.status is Status.RUNNING and request.num_preemptions == preemptions:
                    self._apply(request, chunk, result, now)
        return self.take_outputs()

    def use_idle_time(self) -> bool:
        """Call this only while there is no work. See `Executor.use_idle_time`."""
        return self._executor.use_idle_time()

    def expire(self) -> None:
        """End the requests and leases whose time is up. `step` does this too."""
        if (now := self._clock()) < self._sweep_at:
            return
        self.exports.expire(now)
        for request in [request for request in self._requests.values() if self._deadline(request) <= now]:
            if request.has_started:
                self._stats.missed_deadlines += 1
                logger.warning("Request %r passed its deadline.", request.spec.id)
                self._end(request, Status.ABORTED)
            else:
                self._end(request, Status.FAILED, _WAITED_TOO_LONG)
        soonest = now if self.exports.leases else min(map(self._deadline, self._requests.values()), default=inf)
        self._sweep_at = max(soonest, now + _SWEEP_SECONDS)

    def take_outputs(self) -> dict[bytes, list[RequestOutput]]:
        """All that has not been reported yet, by router."""
        by_router: dict[bytes, list[RequestOutput]] = {}
        for request, output in self._outputs.items():
            if request.events:
                output.events, request.events = request.events, []
            by_router.setdefault(request.router, []).append(output)
        self._outputs.clear()
        return by_router

    def take_block_events(self) -> BlockEvents | None:
        return self._pool.take_events()

    def block_snapshot(self) -> BlockEvents:
        """The cache as the events taken so far describe it."""
        return self._pool.snapshot()

    def load(self) -> EngineLoad:
        """Most steps only add a token to each row, and then this is the same object as before."""
        load, running = self._load, self._scheduler.running
        used = self._pool.size - self._pool.num_free
        if load is None or load.kv_blocks_used != used or load.running != len(running):
            priorities = priority_loads(running.values(), (self._waiting, self._gates.parked))
            load = self._load = EngineLoad(
                running=len(running),
                waiting=len(self._requests) - len(running),
                kv_blocks_used=used,
                pending_tokens=sum(level.pending_tokens for level in priorities),
                priorities=priorities,
                prefill_tokens_per_second=self._meter.prefill_tokens_per_second.value,
                step_seconds=self._meter.step_seconds.value,
                pull_bytes_per_second=self._pulls.bytes_per_second.value,
            )
        return load

    def stats(self) -> EngineStats:
        """The live object, which later steps change."""
        stats, load = self._stats, self.load()
        stats.running, stats.waiting, stats.kv_blocks_used = load.running, load.waiting, load.kv_blocks_used
        stats.kv_blocks_leased, stats.kv_blocks_total = self._pool.num_reserved, self._pool.size
        self._meter.refresh_gpu()
        return stats

    def close(self) -> None:
        self._peers.close()
        self._meter.close()
        self._executor.close()

    def _enqueue(self, request: Request) -> None:
        self._requests[request.spec.id] = request
        self._load, self._sweep_at = None, min(self._sweep_at, self._deadline(request))
        if request.spec.is_suspect:
            self._turns.suspects.appendleft(request)
        gates: dict[Status, Future[Any]] = {}
        if preparing := self._executor.prepare(request.spec):
            gates[Status.WAITING_FOR_PREPARATION] = preparing
        if pulling := self._pulls.start(request):
            gates[Status.WAITING_FOR_REMOTE_KV] = pulling
        if gates:
            self._gates.park(request, gates)
        else:
            self._waiting.push(request)
        if not preparing:
            self._accept(request)
        self._shed()

    def _accept(self, request: Request) -> None:
        request.record("queued", self._clock())
        self._output(request)

    def _shed(self) -> None:
        """Bring the queue back within its bounds. It always has room for one request, however large."""
        queues = self._waiting, self._gates.parked
        while (length := len(queues[0]) + len(queues[1])) > 1:
            by_size = queues[0].num_bytes + queues[1].num_bytes > self._config.max_waiting_bytes
            if not by_size and length <= self._config.max_waiting_requests:
                return
            _, worst = max(queue.worst(by_size) for queue in queues if queue)
            self._end(worst, Status.FAILED, _QUEUE_FULL)

    def _deadline(self, request: Request) -> float:
        seconds = self._config.max_request_seconds
        return request.submitted_at + (seconds if request.has_started else min(seconds, self._config.max_queue_seconds))

    def _pass_gates(self) -> None:
        """Queue the parked requests that are ready. With nothing else to do, wait a moment for one."""
        if self._pulls.pieces:
            self._pulls.advance()
        is_idle = len(self._gates.parked) == len(self._requests) > 0
        for request, gate, future in self._gates.opened(_GATE_WAIT_S if is_idle else 0):
            if error := future.exception():
                message = str(error).encode(errors="replace").decode()  # It may quote a lone surrogate from a file.
                failure = Failure("invalid" if isinstance(error, ValueError) else "internal", message)
                self._end(request, Status.FAILED, failure)
                continue
            if gate is Status.WAITING_FOR_PREPARATION:
                request.prepared = future.result()
                self._accept(request)
            if request.status is Status.WAITING:
                self._gates.remove(request)
                self._waiting.push(request)

    def _plan_turn(self) -> Step | None:
        turns, newcomer = self._turns, self._waiting.best()
        if turns.is_over(newcomer):
            if not self._in_flight:
                turns.advance(newcomer, len(self._requests))
            return None
        planned = self._scheduler.schedule(turns.solo)
        turns.spend(planned is not None)
        return planned

    def _apply(self, request: Request, chunk: Chunk, result: ChunkResult, now: float) -> None:
        request.prompt_logprobs += result.prompt_logprobs
        if chunk.stop < len(request.token_ids) and not result.failure:
            return
        output = self._output(request)
        if not request.is_prompt_reported:
            request.is_prompt_reported = True
            output.num_cached_tokens, output.prompt_logprobs = request.num_cached_tokens, request.prompt_logprobs
            if result.token_ids or not result.failure:
                self._meter.count_prompt(request, now)

        taken, ending = request.append(result.token_ids)
        output.token_ids += result.token_ids[:taken]
        output.logprobs += result.logprobs[:taken]
        request.num_placeholders -= chunk.samples
        if taken:
            self._meter.count_tokens(request, taken, now)
        self._scheduler.settle(
            request, self._count_drafts(chunk, result, taken, output) if chunk.draft_token_ids else 0
        )

        if result.grammar_ended and taken == len(result.token_ids):
            self._end(request, Status.STOPPED)
        elif ending:
            self._end(request, ending)
        elif result.failure:
            self._end(request, Status.FAILED, result.failure)
        elif not chunk.samples:
            output.vector = result.vector
            self._end(request, Status.STOPPED if request.spec.pooling else Status.LENGTH_CAPPED)
        elif request.spec.kv_transfer and request.spec.kv_transfer.export:
            self.exports.lease(request.reusable_hashes, now + self._config.kv_transfer_seconds)
            self._sweep_at = min(self._sweep_at, now + _SWEEP_SECONDS)
            self._end(request, Status.HANDED_BACK)
        elif self._executor.takes_drafts(request.spec):
            request.draft_token_ids = result.forced_token_ids
            if self._drafter and not result.forced_token_ids:
                # A draft pays when its chance beats the cost of one more token over the mean cost of a token.
                rows = len(self._scheduler.running)
                request.draft_token_ids = self._drafter.propose(request, rows / (rows + self._executor.step_overhead))

    def _count_drafts(self, chunk: Chunk, result: ChunkResult, taken: int, output: RequestOutput) -> int:
        accepted = sum(map(int.__eq__, chunk.draft_token_ids, result.token_ids[:taken]))
        rejected = len(chunk.draft_token_ids) - accepted
        output.num_accepted_drafts += accepted
        output.num_rejected_drafts += rejected
        self._stats.accepted_drafts += accepted
        self._stats.rejected_drafts += rejected
        return accepted

    def _output(self, request: Request) -> RequestOutput:
        if (output := self._outputs.get(request)) is None:
            output = self._outputs[request] = RequestOutput(request.spec.id)
        return output

    def _end(self, request: Request, status: Status, failure: Failure | None = None) -> None:
        """The one place where a request ends and gives back what it held."""
        if self._requests.pop(request.spec.id, None):
            self._load = None
            if request.status is Status.RUNNING:
                self._scheduler.release(request)
            elif request in self._gates:
                self._gates.remove(request)
                self._pulls.forget(request)
            else:
                self._waiting.remove(request)
            if request.spec.is_suspect:
                self._turns.suspects.remove(request)
        if self._drafter:
            self._drafter.forget(request)
        request.status = status
        output = self._output(request)
        output.finish_reason, output.failure = FINISH_REASONS[status], failure
        output.handed_back = status is Status.HANDED_BACK
        self._meter.count_end(output)
