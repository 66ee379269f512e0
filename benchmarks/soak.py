"""Overload, disconnects and engine kills, for a long time: `python -m benchmarks.soak MINUTES`.

This process is a router's pool. The engines are real processes behind real sockets, around a fake model whose tokens
can be worked out beforehand. It exits with 1 if a stream was wrong or lost, or if anything leaked.
"""

import argparse
import asyncio
import itertools
import logging
import multiprocessing
import os
import random
import statistics
import sys
import threading
import time
from collections import Counter
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import psutil

from cluster.routing.link import EngineAddress
from cluster.routing.pool import EnginePool
from engine_core.messages import NewRequest
from engine_core.server import EngineServer
from tests.engine_core.fakes import FakeExecutor, expected_tokens, fake_engine, new_request

NUM_ENGINES, NUM_ROWS, STEP_SECONDS, MEAN_OUTPUT_TOKENS = 3, 8, 0.02, 40
ARRIVALS_PER_SECOND = 10 * NUM_ENGINES * NUM_ROWS / STEP_SECONDS / MEAN_OUTPUT_TOKENS
PRIORITIES, PRIORITY_SHARES = (-1, 0, 1), (0.03, 0.27, 0.7)
KILL_SECONDS = 10
NUM_SAMPLES = 12
MAX_GROWTH_MB = 10


def serve(parent: Connection) -> None:
    executor = FakeExecutor(step_seconds=STEP_SECONDS)
    engine = fake_engine(executor, max_num_seqs=NUM_ROWS, kv_cache_tokens=4096, max_waiting_requests=64)
    server = EngineServer(engine, "127.0.0.1")
    parent.send(server.endpoint)
    threading.Thread(target=lambda: (parent.poll(None), server.stop()), daemon=True).start()  # When the parent ends.
    server.run()


class Soak:
    def __init__(self) -> None:
        self.pool = EnginePool("fake")
        self.engines: dict[EngineAddress, tuple[BaseProcess, Connection]] = {}
        self.counts = Counter[str]()
        self.clients: set[asyncio.Task[None]] = set()
        self.stalls: list[float] = []
        """For each stream that outlived a kill, its longest pause between tokens."""
        self._killed_at = 0.0
        self._random = random.Random(0)
        self._names = itertools.count()

    async def start_engine(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        endpoint = await asyncio.to_thread(ours.recv)
        address = EngineAddress(id=f"e{next(self._names)}", node="127.0.0.1", pid=process.pid or 0, endpoint=endpoint)
        self.engines[address] = process, ours
        self.pool.update(self.engines)

    async def kill_engines(self, until: float) -> None:
        """The oldest is spared, so that one engine's memory can be followed from start to end."""
        while time.monotonic() + KILL_SECONDS < until:
            await asyncio.sleep(KILL_SECONDS)
            process, pipe = self.engines.pop(self._random.choice(list(self.engines)[1:]))
            process.kill()
            self._killed_at = time.monotonic()
            self.counts["kills"] += 1
            await asyncio.to_thread(process.join)
            process.close()
            pipe.close()
            await self.start_engine()

    async def send_load(self, until: float) -> None:
        due = time.monotonic()
        while (due := due + self._random.expovariate(ARRIVALS_PER_SECOND)) < until:
            await asyncio.sleep(due - time.monotonic())
            task = asyncio.create_task(self._client(self._request()))
            self.clients.add(task)
            task.add_done_callback(self.clients.discard)

    def _request(self) -> NewRequest:
        draw = self._random
        prompt = [draw.randrange(30)] * draw.choice((0, 64, 256)) + draw.choices(range(1000), k=draw.randint(1, 30))
        (priority,) = draw.choices(PRIORITIES, PRIORITY_SHARES)
        max_tokens = draw.randint(1, 2 * MEAN_OUTPUT_TOKENS)
        return new_request(prompt, max_tokens=max_tokens, priority=priority, seed=draw.getrandbits(32))

    async def _client(self, request: NewRequest) -> None:
        submission, token_ids, end = await self.pool.submit([request]), [], None
        token_at, stall = None, None
        try:
            async with asyncio.timeout(self._random.uniform(0, 2) if self._random.random() < 0.2 else None):
                while end is None:
                    for output in await submission.receive():
                        if output.token_ids:
                            if token_at and token_at < self._killed_at and request.priority == PRIORITIES[0]:
                                stall = time.monotonic() - token_at
                            token_ids += output.token_ids
                            token_at = time.monotonic()
                        end = output if output.finish_reason else None
        except TimeoutError:
            submission.close()
        self.stalls += [stall] if stall else []
        expected = expected_tokens(request) if token_ids or (end and end.finish_reason == "length") else []
        if token_ids != expected[: len(token_ids)] or (end and end.finish_reason == "length" and token_ids != expected):
            outcome = "WRONG"
        elif end is None:
            outcome = "disconnected"
        elif end.failure and end.failure.kind == "overloaded":
            outcome = "shed in mid-stream" if token_ids else "shed"
        else:
            outcome = "finished" if end.finish_reason == "length" else "LOST"
        self.counts[outcome] += 1
        self.counts[f"{outcome} at priority {request.priority:g}"] += 1

    def sample(self, label: str) -> tuple[float, float, int, int]:
        """Print and return the memory (MB) and the open descriptors of the router and of the oldest engine."""
        router, engine = psutil.Process(os.getpid()), psutil.Process(next(iter(self.engines)).pid)
        sample = router.memory_info().rss / 1e6, engine.memory_info().rss / 1e6, router.num_fds(), engine.num_fds()
        statuses = self.pool.statuses()
        print(
            "{:>7}  MB: router {:.1f}, engine {:.1f}  descriptors: router {}, engine {}".format(label, *sample),
            f" blocks {sum(status.kv_blocks_used for status in statuses)}  in flight {len(self.clients)}",
            f" finished {self.counts['finished']}  shed {self.counts['shed']}  kills {self.counts['kills']}",
            flush=True,
        )
        return sample


async def run(minutes: float) -> list[str]:
    """Return what went wrong."""
    soak = Soak()
    for _ in range(NUM_ENGINES):
        await soak.start_engine()
    await asyncio.sleep(1)
    first, samples, until = soak.sample("idle"), [], time.monotonic() + minutes * 60
    work = asyncio.gather(soak.send_load(until), soak.kill_engines(until))
    for number in range(1, NUM_SAMPLES + 1):
        await asyncio.sleep(minutes * 60 / NUM_SAMPLES)
        samples.append(soak.sample(f"{minutes * number / NUM_SAMPLES:.1f} min"))
    await work
    _, unfinished = await asyncio.wait(soak.clients, timeout=60)
    await asyncio.sleep(2)
    last, warm = soak.sample("idle"), samples[NUM_SAMPLES // 3]
    is_busy = any(status.running or status.waiting or status.kv_blocks_used for status in soak.pool.statuses())
    soak.pool.close()

    print(*(f"{name}: {count}" for name, count in sorted(soak.counts.items())), sep="\n")
    if soak.stalls:
        median, worst = statistics.median(soak.stalls), max(soak.stalls)
        print(f"Pause of {len(soak.stalls)} urgent streams at a kill: median {median:.3f} s, longest {worst:.3f} s")
    faults = {
        "streams had wrong tokens": soak.counts["WRONG"],
        "streams were lost": soak.counts["LOST"] or unfinished,
        "urgent requests were shed": soak.counts["shed at priority -1"],
        "idle engines hold requests or blocks": is_busy,
        "memory grew": max(last[0] - warm[0], last[1] - warm[1]) > MAX_GROWTH_MB,
        "descriptors leaked": last[2] > first[2] or last[3] > first[3],
    }
    return [fault for fault, is_found in faults.items() if is_found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float)
    logging.getLogger("cluster.routing").setLevel(logging.ERROR)
    if faults := asyncio.run(run(parser.parse_args().minutes)):
        sys.exit(f"Failed: {'; '.join(faults)}.")
    print("Passed.")


if __name__ == "__main__":
    main()
