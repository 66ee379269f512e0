"""Starts servers, puts loads on them, and compares cases."""

import asyncio
import io
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import msgspec

from cluster.bench.load import Load, drive
from cluster.bench.sender import Post, http_sender
from cluster.bench.summary import Summary, summarize
from cluster.bench.workload import Workload
from tests.e2e.servers import KEY, MODEL, Server

PROSE = " ".join(topics.values()).split()
"""The words of the Python reference, which ships with the interpreter."""
SAMPLED = {"temperature": 0.7, "top_p": 0.9}

_runs = itertools.count()


class Bench:
    def __init__(self, repeats: int) -> None:
        self.repeats = repeats

    def compare(self, title: str, cases: Mapping[str, Callable[[], float]]) -> None:
        """Print each case's figure, and its ratio to the first's. They take turns, since a machine's speed drifts."""
        rounds = [[case() for case in cases.values()] for _ in range(self.repeats)]
        print(f"\n{title}")
        for index, name in enumerate(cases):
            figure = statistics.median(each[index] for each in rounds)
            ratio = statistics.median(each[index] / each[0] for each in rounds)
            print(f"  {name:<44}{figure:>10.2f}{ratio:>8.2f}x", flush=True)


@contextmanager
def serve(*flags: object, model: str = MODEL, **options: Any) -> Iterator[Server]:
    with ExitStack() as stack:
        server = stack.enter_context(Server("--kv-cache-tokens", 65536, *flags, model=model, **options)).ready()
        yield server
        with redirect_stdout(io.StringIO()):  # Its output is of interest only after an error.
            stack.close()


def post(path: str, **body: Any) -> Post:
    return Post(path, msgspec.json.encode(body))


def chats(count: int, output_tokens: int = 64, model: str = MODEL, **fields: Any) -> list[Post]:
    """Streamed and sampled, with prompts of 32 to 96 words. Each call has the same lengths, and other words."""
    lengths = {"prompt_tokens": (32, 96), "output_tokens": (output_tokens, output_tokens)}
    return Workload(model=model, **lengths, extra_body=SAMPLED | fields).posts(count, 0, next(_runs))


def fresh_salt() -> str:
    """Keeps a request from the prefix cache, and from the drafts that earlier outputs would give."""
    return str(next(_runs))


def run(server: Server, posts: Sequence[Post], clients: int) -> Summary:
    async def send_all() -> Summary:
        async with http_sender(server.url, KEY) as send:
            return summarize(Load(clients), await drive(send, posts, Load(clients)))

    if (summary := asyncio.run(send_all())).errors:
        raise RuntimeError(f"Requests failed: {summary.errors}")
    return summary


def rate(server: Server, posts: Sequence[Post], clients: int) -> float:
    return run(server, posts, clients).output_tokens_per_second


def per_second(work: Callable[[], float]) -> float:
    """`work` returns how much it did."""
    start = perf_counter()
    return work() / (perf_counter() - start)
