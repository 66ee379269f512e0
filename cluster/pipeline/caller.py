"""Who makes a call, and what follows from that for its engine requests."""

from collections.abc import Callable

from msgspec import Struct


class Caller(Struct, frozen=True):
    tenant: str = ""
    best_priority: float | None = None
    """As a request would give it. None is no limit."""
    is_admin: bool = False
    request_id: str = ""
    """The `x-request-id`, made safe to log. Clients can choose it, so it is only a label."""
    hold: Callable[[int], None] = lambda num_bytes: None
    """Counts bytes that the call keeps until it ends. Raises `OverloadedError`. Only for the event loop."""

    def engine_id_prefix(self, call_id: str) -> str:
        """An engine request's id is this and its index, so that what an engine logs leads to the client's request."""
        return f"{self.request_id}:{call_id[:16]}-"


LOCAL = Caller()
"""Code in the same process."""
