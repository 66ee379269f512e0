"""The priority waiting queue: best priority first, then the tenant served least, then order of arrival."""

from collections import Counter
from collections.abc import Iterator
from math import inf

from sortedcontainers import SortedDict

from engine_core.request import Request


class WaitingQueue:
    """Each operation is logarithmic in the requests, and at worst linear in the tenants at one priority."""

    def __init__(self) -> None:
        self._requests = SortedDict()
        """By (priority, tenant, arrival)."""
        self.num_tokens = 0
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
        self._num_waiting[tenant] += 1
        self.num_tokens += len(request.token_ids)
        self._requests[_key(request)] = request

    def remove(self, request: Request) -> None:
        del self._requests[_key(request)]
        self._num_waiting[request.spec.tenant] -= 1
        self.num_tokens -= len(request.token_ids)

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

    def worst(self) -> Request | None:
        """The one to shed: at the worst priority, the latest from the tenant that has the most there."""
        if not self._requests:
            return None
        runs = self._tenant_runs(self._at(-1).spec.priority)
        return self._at(max(runs, key=lambda run: (len(run), self._at(run[-1]).rank))[-1])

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


def _key(request: Request) -> tuple[float, str, int]:
    priority, arrival = request.rank
    return priority, request.spec.tenant, arrival
