"""The routing policies at any size, in virtual time: `python -m benchmarks.routing_simulation [ENGINES ...]`.

The dispatcher, the index, the policy, the engines' schedulers and their caches are the real ones. The model is a
timer, frames take a fixed time, and no blocks are pulled from peers.
"""

import argparse
import heapq
import itertools
from collections.abc import Callable
from functools import partial

from benchmarks.routing_fakes import Prompts, TimedExecutor, timed_engine
from cluster.config import RoutingPolicy
from cluster.routing.dispatcher import Dispatcher
from cluster.routing.flight import Call
from cluster.routing.link import EngineAddress
from cluster.routing.placement import Placer
from cluster.routing.pool import TICK_SECONDS
from cluster.routing.view import EngineView
from cownose.sampling import SamplingParams
from engine_core.config import EngineConfig
from engine_core.messages import BlockEvents, Endpoint, NewRequest, RequestOutput
from engine_core.wire import Report, Resync, Submit, ToEngine, Withdraw, unpack_request

# About an 8B model on a large GPU, but with a small pool, so that 512 engines fit in memory.
STEP_SECONDS, TOKEN_SECONDS, FRAME_SECONDS = 0.008, 0.0001, 0.0005
POOL_TOKENS = 32768
PREFIX_TOKENS, TAIL_TOKENS, OUTPUT_TOKENS = 2048, 32, 16
CLIENTS_PER_ENGINE = 6
PREFIXES_PER_ENGINE = int(0.75 * POOL_TOKENS / PREFIX_TOKENS)


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def run_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.now, _, action = heapq.heappop(self._due)
            action()


class SimulatedEngine:
    """Does what `EngineServer` does: it reads frames between steps, and reports after each."""

    def __init__(self, name: str, clock: Clock, dispatcher: Dispatcher) -> None:
        self._clock, self._dispatcher = clock, dispatcher
        self._inbox: list[ToEngine] = []
        self._is_stepping = False
        self._step_seconds = 0.0
        executor = TimedExecutor(STEP_SECONDS, TOKEN_SECONDS, partial(setattr, self, "_step_seconds"))
        self._engine = timed_engine(EngineConfig(model="timed", kv_cache_tokens=POOL_TOKENS), executor)
        endpoint = Endpoint(address=name, server_key="", client_key="", client_secret="")
        address = EngineAddress(id=name, node="", pid=0, endpoint=endpoint)
        self._view = EngineView(address, self._engine.info, self._engine.load(), self._send)
        dispatcher.add_engine(self._view, self._engine.block_snapshot())

    def _send(self, message: ToEngine) -> None:
        self._clock.later(FRAME_SECONDS, partial(self._arrive, message))

    def _arrive(self, message: ToEngine) -> None:
        self._inbox.append(message)
        if not self._is_stepping:
            self._turn()

    def _turn(self) -> None:
        engine, inbox, self._inbox = self._engine, self._inbox, []
        for message in inbox:
            if isinstance(message, Submit):
                for packed in message.requests.values():
                    engine.add(unpack_request(packed), b"")
            elif isinstance(message, Withdraw):
                for request_id in message.request_ids:
                    engine.withdraw(request_id, message.even_if_running)
            elif isinstance(message, Resync):
                self._report(0.0, {}, engine.block_snapshot())
        if inbox:
            self._report(0.0, engine.take_outputs(), None)
        self._is_stepping = engine.has_work
        if self._is_stepping:
            outputs = engine.step()
            self._report(self._step_seconds, outputs, engine.take_block_events())
            self._clock.later(self._step_seconds, self._turn)

    def _report(self, seconds: float, outputs: dict[bytes, list[RequestOutput]], blocks: BlockEvents | None) -> None:
        report = Report(outputs.get(b"", []), self._engine.load(), blocks)
        self._clock.later(seconds + FRAME_SECONDS, partial(self._dispatcher.report, self._view, report))


class Simulation:
    """Each client sends its next request when the last has ended."""

    def __init__(self, num_engines: int, policy: RoutingPolicy, prompts: Prompts) -> None:
        self._clock, self._prompts = Clock(), prompts
        self._dispatcher = Dispatcher(Placer(policy, kv_transfer=False), lambda: self._clock.now)
        self._ids = itertools.count()
        self._unseen = list(prompts.prefixes)
        self._num_finished = self._num_cached_tokens = 0
        for number in range(num_engines):
            SimulatedEngine(f"engine-{number}", self._clock, self._dispatcher)
        for _ in range(num_engines * CLIENTS_PER_ENGINE):
            self._submit()
        self._review()

    def run(self, num_requests: int) -> tuple[float, float]:
        """Return the requests a second, and the share of prompt tokens that were cached, over this many more."""
        started_at, self._num_finished, self._num_cached_tokens = self._clock.now, 0, 0
        self._clock.run_until(lambda: self._num_finished >= num_requests)
        num_tokens = self._num_finished * (PREFIX_TOKENS + TAIL_TOKENS)
        return self._num_finished / (self._clock.now - started_at), self._num_cached_tokens / num_tokens

    def _submit(self) -> None:
        prompt = [*self._unseen.pop(), 1] if self._unseen else self._prompts.next()
        sampling = SamplingParams(max_tokens=OUTPUT_TOKENS)
        request = NewRequest(id=str(next(self._ids)), prompt_token_ids=prompt, sampling=sampling)
        self._dispatcher.submit(Call(self._receive, self._clock.now), [request])

    def _receive(self, output: RequestOutput) -> None:
        self._num_cached_tokens += output.num_cached_tokens or 0
        if output.finish_reason:
            assert output.finish_reason == "length", output
            self._num_finished += 1
            self._clock.later(0.0, self._submit)

    def _review(self) -> None:
        self._dispatcher.review()
        self._clock.later(TICK_SECONDS, self._review)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", type=int, nargs="*", default=[2, 8, 64, 512])
    parser.add_argument("--only", choices=["shared", "unshared"], help="one workload")
    arguments = parser.parse_args()
    print("engines  prefixes   cache_aware req/s (cached)   round_robin req/s (cached)   ratio")
    for num_engines, workload in itertools.product(arguments.engines, ("shared", "unshared")):
        if arguments.only not in (None, workload):
            continue
        num_prefixes = num_engines * PREFIXES_PER_ENGINE * (workload == "shared")
        results = []
        for policy in ("cache_aware", "round_robin"):
            simulation = Simulation(num_engines, policy, Prompts(num_prefixes, PREFIX_TOKENS, TAIL_TOKENS))
            simulation.run(num_prefixes + max(300, num_engines * CLIENTS_PER_ENGINE))  # To warm the caches.
            results.append(simulation.run(max(2000, 2 * num_engines * CLIENTS_PER_ENGINE)))
        cells = "".join(f"{f'{rate:.1f} ({cached:.0%})':>29}" for rate, cached in results)
        print(f"{num_engines:7}  {workload:8}{cells}{results[0][0] / results[1][0]:8.2f}", flush=True)


if __name__ == "__main__":
    main()
