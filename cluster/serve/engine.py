"""The `Engine` deployment: a replica holds one engine, and serves it over ZMQ from a thread of its own."""

import asyncio
import logging
import math
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import msgspec
import ray
from ray import serve

from cluster.routing.link import EngineAddress
from cluster.serve.operator_modules import allow_operator_modules
from engine_core.config import EngineConfig
from workers.host import usable_cores

if TYPE_CHECKING:
    from engine_core.server import EngineServer

logger = logging.getLogger(__name__)


class Engine:
    _running: Future[None] | None = None

    async def __init__(self, config: EngineConfig, num_models: int) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        host = ray.util.get_node_ip_address()
        allow_operator_modules(config)
        config = _with_share_of_cores(config, context.world_size * num_models)

        # One thread both builds and steps the engine: Numba and OpenMP keep their settings for each thread.
        thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._server = await asyncio.wrap_future(thread.submit(_build_server, config, host))
        self._running = thread.submit(self._run)
        self._address = EngineAddress(
            id=context.replica_id.unique_id, node=host, pid=os.getpid(), endpoint=self._server.endpoint
        )

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve hands this to the routers. It holds the link's keys, and so relies on Ray's own authentication."""
        metadata: dict[str, Any] = msgspec.to_builtins(self._address)
        return metadata

    async def check_health(self) -> None:
        if self._server.is_stalled:
            raise RuntimeError("The engine is stuck in a step.")

    async def __del__(self) -> None:
        """Serve has told the routers to send no more. Let the requests that are here finish."""
        if self._running is not None and not self._server.is_stalled:
            self._server.drain()
            await asyncio.wrap_future(self._running)

    def _run(self) -> None:
        try:
            self._server.run()
        except BaseException:
            # Serve replaces a dead replica at its next check, but a sick one only after three.
            logger.exception("The engine failed, and will be replaced.")
            os._exit(1)


def _build_server(config: EngineConfig, host: str) -> "EngineServer":
    # Imported late, so that the launcher, Serve's controller and the routers never load torch.
    from engine_core.server import EngineServer
    from workers.build import build_engine

    return EngineServer(build_engine(config), host)


def _with_share_of_cores(config: EngineConfig, num_engines: int) -> EngineConfig:
    """Serve spreads replicas evenly over the nodes. Those that share one must not all compute on all its cores."""
    num_neighbours = math.ceil(num_engines / sum(node["Alive"] for node in ray.nodes()))
    if config.threads is not None or num_neighbours <= 1:
        return config
    return msgspec.structs.replace(config, threads=max(1, usable_cores() // num_neighbours))
