"""Where the adapters that were loaded while serving are written down, for every router to read."""

from typing import Protocol

from msgspec import Struct

from engine_core.messages import Adapter


class Entry(Struct, frozen=True):
    model: str
    adapter: Adapter
    created: int


class Store(Protocol):
    @property
    def lease_seconds(self) -> float:
        """How long a router may go by what it has read. A change is complete only this long after it is written."""

    async def read(self) -> dict[str, Entry]:
        """By name. Raises `UnavailableError`."""

    async def write(self, name: str, entry: Entry | None) -> None:
        """None removes the name. Raises `UnavailableError`."""


class LocalStore:
    """For a router that is the only one."""

    lease_seconds = 0.0

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}

    async def read(self) -> dict[str, Entry]:
        return dict(self._entries)

    async def write(self, name: str, entry: Entry | None) -> None:
        if entry:
            self._entries[name] = entry
        else:
            self._entries.pop(name, None)
