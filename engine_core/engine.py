"""An engine: takes requests, runs steps, and reports what happened to each request. It does no I/O of its own."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain, count
from queue import Empty, SimpleQueue
from typing import Any

from engine_core.blocks import BlockPool
from engine_core.config import EngineConfig
from engine_core.drafting import Drafter
from engine_core.executor import Chunk, ChunkResult, Executor
from engine_core.messages import EngineInfo, EngineLoad, Failure, NewRequest, RequestOutput
from engine_core.request import FINISH_REASONS, Request, Status
from engine_core.scheduler import ModelNeeds, Scheduler, Step
from engine_core.waiting import WaitingQueue

_GATE_WAIT_S = 0.002


class Engine:
    """Not thread-safe. Every request that is added gets exactly one output with a finish reason."""

    def __init__(
        self,
        config: EngineConfig,
        info: EngineInfo,
        executor: Executor,
        drafter: Drafter | None,
        needs: ModelNeeds | None = None,
    ) -> None:
        self.info = info
        self._config = config
        self._executor = executor
        self._drafter = drafter
        self._pool = BlockPool(info.kv_blocks_total)
        self._scheduler = Scheduler(config, self._pool, needs or ModelNeeds())
        self._requests: dict[str, Request] = {}
        self._arrivals = count()
        self._parked = WaitingQueue()
        self._opened_gates: SimpleQueue[tuple[Request, Future[Any]]] = SimpleQueue()
        self._in_flight: deque[tuple[Step, Callable[[], list[ChunkResult]]]] = deque()
        self._outputs: dict[Request, RequestOutput] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight)

    def add(self, spec: NewRequest, router: bytes) -> None:
        """Queue a request, whose outputs go to `router`. It replaces an earlier one with its id."""
        self.abort(spec.id)
        request = Request(spec, router, next(self._arrivals), self.info.fingerprint, self.info.max_model_len)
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

    def step(self) -> dict[bytes, list[RequestOutput]]:
        """Plan a step and start it. Then wait for the oldest one, unless there is room for another in flight."""
        if self._parked:
            self._pass_gates()
        if planned := self._scheduler.schedule():
            self._in_flight.append((planned, self._executor.submit(planned.plan)))
        if self._in_flight and (not planned or len(self._in_flight) >= self._executor.max_steps_in_flight):
            step, wait = self._in_flight.popleft()
            for (request, preemptions), chunk, result in zip(step.requests, step.plan.chunks, wait(), strict=True):
                if request.status is Status.RUNNING and request.num_preemptions == preemptions:
                    self._apply(request, chunk, result)
        return self.take_outputs()

    def take_outputs(self) -> dict[bytes, list[RequestOutput]]:
        """All that has not been reported yet, by router."""
        by_router: dict[bytes, list[RequestOutput]] = {}
        for request, output in self._outputs.items():
            if request.events:
                output.events, request.events = request.events, []
            by_router.setdefault(request.router, []).append(output)
        self._outputs.clear()
        return by_router

    def load(self) -> EngineLoad:
        running = self._scheduler.running.values()
        waiting = self._scheduler.waiting
        return EngineLoad(
            running=len(running),
            waiting=len(waiting) + len(self._parked),
            kv_blocks_used=self._pool.size - self._pool.num_free,
            pending_tokens=sum(request.num_pending_tokens for request in running) + waiting.num_tokens,
        )

    def close(self) -> None:
        self._executor.close()

    def _enqueue(self, request: Request) -> None:
        self._requests[request.spec.id] = request
        if gate := self._executor.prepare(request.spec):
            request.status = Status.WAITING_FOR_GRAMMAR
            self._parked.push(request)
            gate.add_done_callback(lambda gate: self._opened_gates.put((request, gate)))
        else:
            self._scheduler.waiting.push(request)
            self._accept(request)
        if len(self._scheduler.waiting) + len(self._parked) > self._config.max_waiting_requests:
            candidates = filter(None, (self._scheduler.waiting.worst(), self._parked.worst()))
            worst = max(candidates, key=lambda candidate: candidate.rank)
            self._end(worst, Status.FAILED, Failure("overloaded", "The server's queue is full. Try again shortly."))

    def _accept(self, request: Request) -> None:
        request.record("queued")
        self._output(request)

    def _pass_gates(self) -> None:
        """Queue the parked requests that are ready. With nothing else to do, wait a moment for one."""
        timeout = _GATE_WAIT_S if len(self._parked) == len(self._requests) else 0
        with suppress(Empty):
            while True:
                request, gate = self._opened_gates.get(timeout=timeout)
                timeout = 0
                if request.status is not Status.WAITING_FOR_GRAMMAR:
                    continue
                if error := gate.exception():
                    failure = Failure("invalid" if isinstance(error, ValueError) else "internal", str(error))
                    self._end(request, Status.FAILED, failure)
                    continue
                self._parked.remove(request)
                request.status, request.prepared = Status.WAITING, gate.result()
                self._scheduler.waiting.push(request)
                self._accept(request)

    def _apply(self, request: Request, chunk: Chunk, result: ChunkResult) -> None:
        request.prompt_logprobs += result.prompt_logprobs
        if chunk.stop < len(request.token_ids) and not result.failure:
            return
        output = self._output(request)
        if not request.is_prompt_reported:
            request.is_prompt_reported = True
            output.num_cached_tokens, output.prompt_logprobs = request.num_cached_tokens, request.prompt_logprobs

        taken, ending = request.append(result.token_ids)
        output.token_ids += result.token_ids[:taken]
        output.logprobs += result.logprobs[:taken]
        request.num_placeholders -= chunk.samples
        accepted = sum(map(int.__eq__, chunk.draft_token_ids, result.token_ids[:taken]))
        output.num_accepted_drafts += accepted
        output.num_rejected_drafts += len(chunk.draft_token_ids) - accepted
        self._scheduler.settle(request, accepted)

        if result.grammar_ended and taken == len(result.token_ids):
            self._end(request, Status.STOPPED)
        elif ending:
            self._end(request, ending)
        elif result.failure:
            self._end(request, Status.FAILED, result.failure)
        elif not chunk.samples:
            output.vector = result.vector
            self._end(request, Status.STOPPED if request.spec.pooling else Status.LENGTH_CAPPED)
        elif self._executor.takes_drafts(request.spec):
            request.draft_token_ids = result.forced_token_ids
            if self._drafter and not result.forced_token_ids:
                # A draft pays when its chance beats the cost of one more token over the mean cost of a token.
                rows = len(self._scheduler.running)
                request.draft_token_ids = self._drafter.propose(request, rows / (rows + self._executor.step_overhead))

    def _output(self, request: Request) -> RequestOutput:
        if (output := self._outputs.get(request)) is None:
            output = self._outputs[request] = RequestOutput(request.spec.id)
        return output

    def _end(self, request: Request, status: Status, failure: Failure | None = None) -> None:
        """The one place where a request ends and gives back what it held."""
        if self._requests.pop(request.spec.id, None):
            if request.status is Status.RUNNING:
                self._scheduler.release(request)
            elif request.status is Status.WAITING_FOR_GRAMMAR:
                self._parked.remove(request)
            else:
                self._scheduler.waiting.remove(request)
        if self._drafter:
            self._drafter.forget(request)
        request.status = status
        output = self._output(request)
        output.finish_reason, output.failure = FINISH_REASONS[status], failure
