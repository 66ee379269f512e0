"""Each input at its usual size and at ten times that."""

from collections.abc import Callable
from functools import partial

from benchmarks.features.harness import PROSE, Bench, chats, fresh_salt, run, serve
from cluster.bench.sender import Post
from tests.e2e.servers import Server


def _messages(count: int) -> list[Post]:
    turns = [{"role": ("user", "assistant")[i % 2], "content": " ".join(PROSE[5 * i :][:5])} for i in range(count + 1)]
    return chats(1, 8, messages=turns, cache_salt=fresh_salt())


def _schema(count: int) -> list[Post]:
    fields = {f"field_{fresh_salt()}": {"type": "string"} for _ in range(count)}
    return chats(1, 32, structured_outputs={"json": {"type": "object", "properties": fields, "required": list(fields)}})


_INPUTS: dict[str, tuple[int, Callable[[int], list[Post]]]] = {
    "clients": (32, lambda count: chats(count, 8, messages=[{"role": "user", "content": "Hello"}])),
    "queued requests": (300, lambda count: chats(count, 1, messages=[{"role": "user", "content": "Hello"}])),
    "output tokens": (100, lambda count: chats(1, count)),
    "stop strings": (4, lambda count: chats(8, 32, stop=[f"the end {i}" for i in range(count)])),
    "messages": (20, _messages),
    "schema fields": (20, _schema),
}


def ten_times(bench: Bench) -> None:
    with serve("--no-speculation") as server:
        run(server, _schema(1), 1)  # The first grammar loads its library.
        for name, (usual, make) in _INPUTS.items():
            before = _megabytes(server)
            bench.compare(
                f"Scale, {name}: seconds", {str(n): partial(_seconds, server, make, n) for n in (usual, 10 * usual)}
            )
            print(
                f"  The server's memory, with the KV blocks touched, went from {before} MB to {_megabytes(server)} MB."
            )


def _seconds(server: Server, make: Callable[[int], list[Post]], size: int) -> float:
    return run(server, posts := make(size), len(posts)).seconds


def _megabytes(server: Server) -> int:
    return sum(process.memory_full_info().pss for process in server.processes()) // 10**6
