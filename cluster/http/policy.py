"""Who may use a router, and how much it holds for them. It can change while serving."""

from functools import cached_property
from hashlib import sha256
from typing import Annotated

from msgspec import Meta, Struct

from cownose.requests import Priority

ApiKey = Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]
"""Visible ASCII with no spaces, which is what a header can carry."""
TenantName = Annotated[str, Meta(pattern=r"\A[\w.@-]{1,64}\Z")]


class Tenant(Struct, frozen=True, forbid_unknown_fields=True):
    api_keys: Annotated[frozenset[ApiKey], Meta(min_length=1)]
    best_priority: Priority | None = 0.0
    """A more urgent request is served at this priority. None is no limit."""


class Policy(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, dict=True):
    admin_keys: frozenset[ApiKey] = frozenset()
    tenants: dict[TenantName, Tenant] = {}
    max_held_requests: Annotated[int, Meta(ge=2)] = 16384
    """Above an engine's queue, so that it is the queue that sheds load, which it does by priority."""
    max_held_bytes: Annotated[int, Meta(ge=2**27)] = 2**30
    """Of bodies and images. The least allowed has room for one tenant's largest request."""

    def __post_init__(self) -> None:
        keys = [*self.admin_keys, *(key for tenant in self.tenants.values() for key in tenant.api_keys)]
        if len(set(keys)) < len(keys):
            raise ValueError("A tenant's key is also another tenant's, or is in `admin_keys`")

    def tenant_of(self, key: bytes) -> str | None:
        return self._tenant_by_digest.get(sha256(key).digest())

    @cached_property
    def _tenant_by_digest(self) -> dict[bytes, str]:
        """The time that a look-up by digest takes says nothing about a key."""
        return {sha256(key.encode()).digest(): name for name, each in self.tenants.items() for key in each.api_keys}
