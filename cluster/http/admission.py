"""Bounds the requests and the bytes that one router holds."""

from collections import Counter

from cluster.http.policy import Policy
from cownose.errors import OverloadedError


class _Resource:
    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._total = 0
        self._by_tenant: Counter[str] = Counter()

    def take(self, tenant: str, amount: int, limit: int, *, is_shared: bool) -> None:
        """Among tenants, none may hold more than it leaves free, so that a flood leaves room for the others."""
        free = limit - self._total - amount
        if free < (self._by_tenant[tenant] if is_shared else 0):
            raise OverloadedError(f"This router holds too many {self._noun}{' of yours' * (free >= 0)}. Try again.")
        self._total += amount
        self._by_tenant[tenant] += amount

    def give_back(self, tenant: str, amount: int) -> None:
        self._total -= amount
        self._by_tenant[tenant] -= amount


class Admission:
    def __init__(self) -> None:
        self.requests = _Resource("requests")
        self.bytes = _Resource("bytes of requests")


class Holding:
    """What one request holds. Making it, and `add`, raise `OverloadedError`."""

    def __init__(self, admission: Admission, policy: Policy, tenant: str) -> None:
        admission.requests.take(tenant, 1, policy.max_held_requests, is_shared=bool(policy.tenants))
        self._admission = admission
        self._policy = policy
        self._tenant = tenant
        self._num_bytes = 0

    def add(self, num_bytes: int) -> None:
        policy = self._policy
        self._admission.bytes.take(self._tenant, num_bytes, policy.max_held_bytes, is_shared=bool(policy.tenants))
        self._num_bytes += num_bytes

    def close(self) -> None:
        self._admission.requests.give_back(self._tenant, 1)
        self._admission.bytes.give_back(self._tenant, self._num_bytes)
