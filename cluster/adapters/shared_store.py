"""A store in the key-value table of Ray's head node, which every router reaches and which outlives them all."""

from typing import Any

import msgspec

from cluster.adapters.store import Entry
from cownose.errors import UnavailableError

_TIMEOUT_SECONDS = 2.0


class SharedStore:
    """Each name is a key of its own, so that changes at two routers cannot undo each other."""

    lease_seconds = 0.5

    def __init__(self, client: Any, failure: type[Exception], application: str) -> None:
        """`client` is Ray's `GcsClient`, and `failure` what it raises."""
        self._client = client
        self._failure = failure
        self._options = {"namespace": f"cownose-adapters-{application}".encode(), "timeout": _TIMEOUT_SECONDS}

    async def read(self) -> dict[str, Entry]:
        keys = await self._call("keys", b"")
        values = await self._call("multi_get", keys) if keys else {}
        return {key.decode(): msgspec.msgpack.decode(value, type=Entry) for key, value in values.items()}

    async def write(self, name: str, entry: Entry | None) -> None:
        if entry:
            await self._call("put", name.encode(), msgspec.msgpack.encode(entry), overwrite=True)
        else:
            await self._call("del", name.encode(), del_by_prefix=False)

    async def _call(self, verb: str, *arguments: object, **options: bool) -> Any:
        try:
            return await getattr(self._client, f"async_internal_kv_{verb}")(*arguments, **options, **self._options)
        except self._failure as error:
            raise UnavailableError(f"Ray's head node did not answer: {error}") from None
