"""The waiting queue: best priority first, then the tenant served least, then streams, then order of arrival."""

from collections import Counter
from collections.abc import Iterator
from math import inf
from typing import Any

from sortedcontainers import SortedDict

from engine_core.request import Request


class WaitingQueue:
    """Each operation is logarithmic in the requests, and at worst linear in the tenants at one priority."""

    def __init__(self) -> None:
        self._requests = SortedDict()
        """By `_key`."""
        self.num_tokens = 0
        self.num_bytes = 0
        self.totals = SortedDict()
        """The requests and the tokens at each priority."""
        self._bytes_of = Counter[tuple[float, str]]()
        self._num_waiting = Counter[str]()
        self._tokens_served = Counter[str]()
        self._level = 0
        """What the tenant last served had had by then. Idle tenants are lifted to it, so they save up no credit."""

    def __len__(self) -> int:
        return len(self._requests)

    def push(self, request: Request) -> None:
        tenant = request.spec.tenant
        if not self._num_waiting[tenant]:
            self._tokens_served[tenant] = max(self._tokens_served[tenant], self._level)
        self._count(request, 1)
        self._requests[_key(request)] = request

    def remove(self, request: Request) -> None:
        del self._requests[_key(request)]
        self._count(request, -1)

    def num_tokens_ahead(self, priority: float) -> int:
        """Of the requests at this priority or a better one. Linear in those priorities."""
        return sum(self.totals[key][1] for key in self.totals.irange(maximum=priority))

    def serve(self, request: Request) -> None:
        """Remove a request whose turn has come."""
        self.remove(request)
        self._level = self._tokens_served[request.spec.tenant]

    def charge(self, tenant: str, num_tokens: int) -> None:
        self._tokens_served[tenant] += num_tokens

    def best(self) -> Request | None:
        if not self._requests:
            return None
        firsts = (self._at(run.start) for run in self._tenant_runs(self._at(0).spec.priority))
        return min(firsts, key=lambda request: (self._tokens_served[request.spec.tenant], request.rank))

    def worst(self, by_size: bool) -> tuple[tuple[Any, ...], Request]:
        """The one to shed, after a key by which to compare it with another queue's. The queue must not be empty.

        At the worst priority, it is the latest from the tenant that has the most requests or bytes there. One that has
        streamed is taken only if all at that priority have.
        """
        priority, candidates = self._at(-1).spec.priority, []
        for run in self._tenant_runs(priority):
            last = self._at(run[-1])
            share = self._bytes_of[priority, last.spec.tenant] if by_size else len(run)
            candidates.append(((priority, not last.has_streamed, share, last.rank), last))
        return max(candidates)

    def _count(self, request: Request, sign: int) -> None:
        priority, tenant = key = request.spec.priority, request.spec.tenant
        num_tokens, num_bytes = sign * len(request.token_ids), sign * request.num_bytes
        self._num_waiting[tenant] += sign
        self.num_tokens += num_tokens
        self.num_bytes += num_bytes
        self._bytes_of[key] += num_bytes
        if not self._bytes_of[key]:
            del self._bytes_of[key]
        count, tokens = self.totals.get(priority, (0, 0))
        if count + sign:
            self.totals[priority] = count + sign, tokens + num_tokens
        else:
            del self.totals[priority]

    def _at(self, index: int) -> Request:
        request: Request = self._requests.peekitem(index)[1]
        return request

    def _tenant_runs(self, priority: float) -> Iterator[range]:
        """The indexes of each tenant's requests at one priority."""
        start = self._requests.bisect_left((priority,))
        while start < len(self._requests) and (spec := self._at(start).spec).priority == priority:
            stop = self._requests.bisect_left((priority, spec.tenant, inf))
            yield range(start, stop)
            start = stop


def _key(request: Request) -> tuple[float, str, bool, int]:
    priority, arrival = request.rank
    return priority, request.spec.tenant, not request.has_streamed, arrival
