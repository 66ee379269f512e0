"""What the request pipeline needs from the engines of one model, wherever they run."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from cownose.responses import EngineStatus
from engine_core.messages import EngineInfo, NewRequest, RequestOutput
from engine_core.stats import EngineStats


class NoEngineError(Exception):
    """No engine can take the request now."""


class Submission(Protocol):
    """The requests of one call, in flight. Each ends in exactly one output with a finish reason, unless aborted."""

    @property
    def engine_id(self) -> str:
        """The engine first chosen."""

    async def receive(self) -> list[RequestOutput]:
        """Wait for outputs and return all that have arrived, in order. Cancelling it loses none."""

    def abort(self, request_id: str) -> None:
        """End one request. No more of its outputs are received."""

    def close(self) -> None:
        """Abort all requests that have not ended. Safe to call twice."""


class Engines(Protocol):
    @property
    def is_ready(self) -> bool:
        """Whether a request would be served now."""

    async def info(self) -> EngineInfo:
        """The limits that requests must keep to. Raises `NoEngineError` if no engine is up in time."""

    async def submit(self, requests: Sequence[NewRequest]) -> Submission:
        """Send the requests of one call. Raises `NoEngineError` if no engine is up in time."""

    def statuses(self) -> list[EngineStatus]: ...

    def stats(self) -> Mapping[str, EngineStats]:
        """The latest from each engine, by its id."""
