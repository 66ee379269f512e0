"""The `Engine` deployment: a replica holds one engine, and serves it over ZMQ from a thread of its own."""

import asyncio
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
import ray
from ray import serve

from cluster.routing.link import EngineAddress
from cluster.serve.autoscaling import LOAD
from cluster.serve.cores import share_of_cores
from cluster.serve.discovery import Announcement
from cluster.serve.gpus import hide_other_gpus
from cluster.serve.imports import import_for_good
from cluster.serve.operator_modules import allow_operator_modules
from cluster.serve.ranks import Ranks
from engine_core.config import EngineConfig

if TYPE_CHECKING:
    from engine_core.server import EngineServer
    from workers.parallel.group import Leader

logger = logging.getLogger(__name__)


class Engine:
    _running: Future[None] | None = None

    async def __init__(self, config: EngineConfig) -> None:  # type: ignore[misc]
        hide_other_gpus()
        allow_operator_modules(config)
        self._host = ray.util.get_node_ip_address()
        ranks = Ranks(config.tensor_parallel_size) if config.tensor_parallel_size > 1 else None

        # One thread both builds and steps the engine: Numba and OpenMP keep their settings for each thread.
        thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._in_thread = partial(asyncio.get_running_loop().run_in_executor, thread)
        # Imported late, so that the launcher, Serve's controller and the routers never load torch. It also gives
        # Serve the time to place this replica's neighbours.
        await self._in_thread(import_for_good, "workers.build", "transformers.configuration_utils")
        config = msgspec.structs.replace(config, threads=config.threads or await self._in_thread(share_of_cores))
        self._server = await (self._build_group(config, ranks) if ranks else self._in_thread(self._build, config, None))
        self._load = self._server.load
        self._running = thread.submit(self._run)
        if ranks:
            self._rank_watch = asyncio.create_task(self._watch(ranks))

        replica_id = serve.get_replica_context().replica_id.unique_id
        address = EngineAddress(id=replica_id, node=self._host, pid=os.getpid(), endpoint=self._server.endpoint)
        self._announcement = Announcement((config.model, config.revision), address)

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve hands this to the routers. It holds the link's keys, and so relies on Ray's own authentication."""
        metadata: dict[str, Any] = msgspec.to_builtins(self._announcement)
        return metadata

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Requests that came and went between two readings count as one, so that a used engine is never idle."""
        load, previous = self._server.load, self._load  # An engine makes a new one only when its requests change.
        self._load = load
        return {LOAD: max(load.running + load.waiting, int(load is not previous))}

    async def wake(self) -> None:
        """Routers call this, since a waiting call is what makes Serve scale up from zero."""

    async def check_health(self) -> None:
        if self._server.is_stalled:
            raise RuntimeError("The engine is stuck in a step.")

    async def __del__(self) -> None:
        """Serve has told the routers to send no more. The requests that are here move, or finish."""
        if self._running is not None and not self._server.is_stalled:
            self._server.drain()
            await asyncio.wrap_future(self._running)

    def _build(self, config: EngineConfig, leader: "Leader | None") -> "EngineServer":
        from engine_core.server import EngineServer
        from workers.build import build_engine
        from workers.device import choose_device

        if ray.get_gpu_ids() and not choose_device().is_gpu:
            logger.warning("Ray gave this engine a GPU, but torch cannot use it. The engine computes on the CPU.")
        return EngineServer(build_engine(config, leader), self._host)

    async def _build_group(self, config: EngineConfig, ranks: Ranks) -> "EngineServer":
        from workers.parallel.group import Leader

        leader = Leader(self._host, config.tensor_parallel_size, self._lose_rank)
        self._following = asyncio.create_task(ranks.follow(config, leader.invitation))
        building: asyncio.Future[Any] = self._in_thread(self._build, config, leader)
        await asyncio.wait([building, self._following], return_when=asyncio.FIRST_COMPLETED)
        if self._following.done():
            self._following.result()  # A rank's own error says more than the broken link that rank 0 would report.
        server: EngineServer = await building
        return server

    async def _watch(self, ranks: Ranks) -> None:
        self._lose_rank(await ranks.wait_until_lost())

    def _lose_rank(self, reason: str) -> None:
        if self._running is not None and not self._running.done():
            _quit(reason)

    def _run(self) -> None:
        try:
            self._server.run()
        except BaseException:
            _quit("The engine failed.", exc_info=True)


def _quit(reason: str, *, exc_info: bool = False) -> NoReturn:
    """Serve replaces a dead replica at its next check, but a sick one only after three. Routers notice at once."""
    logger.error("%s This replica will be replaced.", reason, exc_info=exc_info)
    os._exit(1)
