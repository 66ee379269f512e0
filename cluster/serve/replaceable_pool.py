"""A pool that stops waiting for engines once a rolling update has given their deployment to another model."""

import asyncio
from functools import cached_property

from cluster.routing.interface import NoEngineError
from cluster.routing.pool import EnginePool


class ReplaceablePool(EnginePool):
    is_replaced = False

    @cached_property
    def _waits(self) -> set[asyncio.Timeout]:
        return set()

    def set_replaced(self, is_replaced: bool) -> None:
        """While only another model's engines run, none will come for this router. A retry reaches a new router."""
        self.is_replaced = is_replaced
        for wait in self._waits:
            if is_replaced and not wait.expired():
                wait.reschedule(0)

    async def _wait_until_ready(self) -> None:
        wait = asyncio.timeout(0 if self.is_replaced else None)
        self._waits.add(wait)
        try:
            async with wait:
                await super()._wait_until_ready()
        except TimeoutError:
            raise NoEngineError("The model is being replaced. Try again.") from None
        finally:
            self._waits.discard(wait)
