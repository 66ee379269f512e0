"""The one way to say "not ready yet": a request is parked until every future that it waits for is done."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from engine_core.request import Request, Status
from engine_core.waiting import WaitingQueue


class Gates:
    """A gate is named by the status of those that wait at it. Futures may be completed on any thread."""

    def __init__(self) -> None:
        self.parked = WaitingQueue()
        self._closed: dict[Request, dict[Status, Future[Any]]] = {}
        self._opened: SimpleQueue[Future[Any]] = SimpleQueue()
        self._waiters: dict[Future[Any], dict[Request, Status]] = {}
        """Requests can share a future. Its callback does not hold them, so one that ends is freed at once."""

    def park(self, request: Request, gates: dict[Status, Future[Any]]) -> None:
        self._closed[request] = gates
        request.status = next(iter(gates))
        self.parked.push(request)
        for gate, future in gates.items():
            if future not in self._waiters:
                self._waiters[future] = {}
                future.add_done_callback(self._opened.put)
            self._waiters[future][request] = gate

    def remove(self, request: Request) -> None:
        self.parked.remove(request)
        for future in self._closed.pop(request).values():
            self._waiters.get(future, {}).pop(request, None)

    def opened(self, timeout: float) -> Iterator[tuple[Request, Status, Future[Any]]]:
        """Each gate that has opened, after at most `timeout` for the first.

        A request that has passed its last gate comes with the status `WAITING`, and is still to be removed.
        """
        with suppress(Empty):
            while True:
                future, timeout = self._opened.get(timeout=timeout), 0
                for request, gate in self._waiters.pop(future).items():
                    if gates := self._closed.get(request):
                        del gates[gate]
                        request.status = next(iter(gates), Status.WAITING)
                        yield request, gate, future

    def __contains__(self, request: Request) -> bool:
        return request in self._closed

    def __bool__(self) -> bool:
        """Whether `opened` has anything to wait for."""
        return bool(self._waiters)
