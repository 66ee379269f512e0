import asyncio

import pytest

from cluster.config import ServerConfig
from cluster.routing.interface import NoEngineError
from cluster.serve.replaceable_pool import ReplaceablePool


def test_calls_wait_for_an_engine_only_until_another_model_has_taken_its_place():
    async def scenario():
        pool = ReplaceablePool.for_config(ServerConfig(model="old"), lambda: None)
        waiting = asyncio.create_task(pool.info())
        pool.set_replaced(False)
        await asyncio.sleep(0.01)
        assert not waiting.done()
        pool.set_replaced(True)
        for call in (waiting, pool.info()):
            with pytest.raises(NoEngineError, match="being replaced"):
                await call
        pool.close()

    asyncio.run(asyncio.wait_for(scenario(), 30))
