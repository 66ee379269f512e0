"""What the router costs: `python -m benchmarks.routing_overhead`.

It runs `cownose serve` as it is, with Ray Serve, HAProxy and the real tokenizer, but with a timed fake for the model.
Rates are for each second of CPU that the router's process used, since the client and the engine share the machine.
"""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from benchmarks.routing_fakes import TimedExecutor, timed_engine
from engine_core.config import EngineConfig
from engine_core.engine import Engine
from engine_core.executor import ChunkResult, StepPlan
from tests.e2e.servers import KEY, ROOT, Server

SECONDS = 4
STEP_SECONDS = 0.01

# Python imports `sitecustomize` in every process of the server, so the engine's finds this in place of the model.
_SITE = """
import sys, types
def build_engine(config, *args, **options):
    from benchmarks.routing_overhead import fake_engine
    return fake_engine(config)
sys.modules["workers.build"] = types.ModuleType("workers.build")
sys.modules["workers.build"].build_engine = build_engine
"""


class _PacedExecutor(TimedExecutor):
    """A step that starts a request takes no time, so all of the time to its first token is overhead."""

    def submit(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        self.step_seconds = 0.0 if plan.admissions else STEP_SECONDS
        return super().submit(plan)


def fake_engine(config: EngineConfig) -> Engine:
    return timed_engine(config, _PacedExecutor(0.0))


class Connection:
    """Streams chats over one connection, and parses next to nothing: an HTTP library costs more than the router."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.num_chunks = self.num_requests = 0
        self.first_token_seconds: list[float] = []

    async def chat(self, max_tokens: int) -> None:
        messages = [{"role": "user", "content": "Say something."}]
        body = json.dumps({"messages": messages, "max_tokens": max_tokens, "stream": True})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEY}\r\n"
        sent_at, tail, has_token = time.perf_counter(), b"", False
        self._writer.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        while not tail.endswith(b"\r\n0\r\n\r\n"):
            data = await self._reader.read(2**16)
            if not data or (not tail and not data.startswith(b"HTTP/1.1 200")):
                raise RuntimeError(f"The server answered {data!r}")
            count = data.count(b'"content":" the')
            if count and not has_token:
                has_token = True
                self.first_token_seconds.append(time.perf_counter() - sent_at)
            self.num_chunks += count
            tail = tail[-8:] + data
        self.num_requests += 1


@asynccontextmanager
async def load(port: int, count: int, max_tokens: int, pause: float = 0.0) -> AsyncIterator[list[Connection]]:
    async def repeat(chat: Callable[[int], Awaitable[None]]) -> None:
        while True:
            await chat(max_tokens)
            await asyncio.sleep(pause)

    streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(count)]
    connections = [Connection(*stream) for stream in streams]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(repeat(connection.chat)) for connection in connections]
        await asyncio.sleep(0.5)
        yield connections
        for task in tasks:
            task.cancel()
    for _, writer in streams:
        writer.close()


async def measure(server: Server) -> None:
    await asyncio.sleep(3)  # HAProxy is replaced once more after the start.
    processes = [(process, " ".join(process.cmdline())) for process in server.processes()]
    routers = [process for process, title in processes if "ServeReplica" in title and "Router" in title]
    proxies = [process for process, _ in processes if "haproxy" in process.name()]

    def cpu(group: list[psutil.Process]) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in group)

    async def rate(label: str, num_clients: int, max_tokens: int, count: Callable[[Connection], int]) -> None:
        async with load(server.port, num_clients, max_tokens) as connections:
            before = sum(map(count, connections)), cpu(routers), cpu(proxies)
            await asyncio.sleep(SECONDS)
            after = sum(map(count, connections)), cpu(routers), cpu(proxies)
        done, router, proxy = (end - start for start, end in zip(before, after, strict=True))
        print(
            f"{label}: {done / SECONDS:,.0f}/s seen, {done / router:,.0f}/s per router core "
            f"({router / done * 1e6:.0f} us each, and {proxy / done * 1e6:.0f} us in HAProxy)"
        )

    await rate("Chunks, 1 stream", 1, 2000, lambda connection: connection.num_chunks)
    await rate("Chunks, 256 streams", 256, 2000, lambda connection: connection.num_chunks)
    await rate("Short requests, 32 clients", 32, 1, lambda connection: connection.num_requests)
    async with load(server.port, 1, 1, pause=0.01) as (connection,):
        await asyncio.sleep(SECONDS)
    cuts = statistics.quantiles(connection.first_token_seconds, n=100)
    print(f"Time added to the first token: p50 {cuts[49] * 1e3:.2f} ms, p99 {cuts[98] * 1e3:.2f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(_SITE)
        flags = "--max-num-seqs", 256, "--kv-cache-tokens", 2**20
        with Server(*flags, env={"PYTHONPATH": f"{folder}:{ROOT}"}) as server:
            asyncio.run(measure(server.ready()))


if __name__ == "__main__":
    main()
