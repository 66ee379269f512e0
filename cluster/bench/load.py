"""Paces requests: a closed loop of clients, or arrivals at a rate. It knows nothing of what a request is."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from time import perf_counter
from typing import TypeVar

from msgspec import Struct

Request = TypeVar("Request")


class Load(Struct, frozen=True, omit_defaults=True):
    """Give `clients`, `rate` or both; with both, an arrival that finds every client busy waits for one."""

    clients: int | None = None
    rate: float | None = None
    """Requests a second, arriving independently of each other."""

    def __str__(self) -> str:
        clients = [f"{self.clients} client{'s' * (self.clients != 1)}"] if self.clients else []
        return ", ".join([f"{self.rate:g}/s", *clients] if self.rate else clients)


@dataclass(slots=True)
class Outcome:
    """What became of one request. Times are readings of `time.perf_counter`."""

    token_times: list[float] = field(default_factory=list)
    """When each event with output arrived. Empty if the answer was not streamed."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    started_at: float = 0.0
    """Set by `drive`, like `ended_at`. At a rate, it is when the request was due, so that no wait goes uncounted."""
    ended_at: float = 0.0


async def drive(
    send: Callable[[Request], Awaitable[Outcome]], requests: Iterable[Request], load: Load, seed: int = 0
) -> list[Outcome]:
    """Send every request, and return the outcomes in the order that they ended."""
    outcomes = []
    clients, arrivals = asyncio.Semaphore(load.clients or 2**62), random.Random(seed)

    async def time_one(request: Request, started_at: float) -> None:
        outcome = await send(request)
        outcome.started_at, outcome.ended_at = started_at, perf_counter()
        outcomes.append(outcome)
        clients.release()

    async with asyncio.TaskGroup() as tasks:
        due = perf_counter()
        for request in requests:
            if load.rate:
                await asyncio.sleep(due - perf_counter())
            await clients.acquire()
            tasks.create_task(time_one(request, due if load.rate else perf_counter()))
            if load.rate:
                due += arrivals.expovariate(load.rate)
    return outcomes
