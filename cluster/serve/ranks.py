"""The tensor-parallel ranks above 0: child actors of an engine replica, in its placement group. They die with it."""

import asyncio
from importlib import import_module
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.serve.gpus import hide_other_gpus
from engine_core.config import EngineConfig
from engine_core.errors import StartupError
from engine_core.wire import HEARTBEAT_SECONDS, PEER_TIMEOUT_SECONDS

if TYPE_CHECKING:
    from workers.parallel.group import Invitation


def bundles(size: int, *, on_gpus: bool) -> list[dict[str, float]]:
    """One for each rank. A bundle must reserve something, so on the CPU it takes a trifle."""
    return [{"GPU": 1} if on_gpus else {"CPU": 0.001} for _ in range(size)]


class Rank:
    def __init__(self) -> None:
        hide_other_gpus()
        import_module("workers.build")  # It takes seconds, which rank 0 is spending on the same.

    def follow(self, config: EngineConfig, invitation: "Invitation", rank: int) -> None:
        from workers.build import follow

        follow(config, invitation, rank, ray.util.get_node_ip_address())

    def ping(self) -> None:
        pass


class Ranks:
    def __init__(self, size: int) -> None:
        group = ray.util.get_current_placement_group()
        if group is None or group.bundle_count < size:
            raise StartupError(f"A tensor_parallel_size of {size} needs as many `placement_group_bundles`.")
        actor: Any = ray.remote(Rank)
        self._actors = [
            actor.options(
                num_cpus=0,
                num_gpus=group.bundle_specs[rank].get("GPU", 0),
                max_concurrency=2,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            ).remote()
            for rank in range(1, size)
        ]

    async def follow(self, config: EngineConfig, invitation: "Invitation") -> None:
        """Have the ranks join rank 0, and wait until it dismisses them. Raises what stops one from starting."""
        calls = [actor.follow.remote(config, invitation, rank) for rank, actor in enumerate(self._actors, 1)]
        try:
            await asyncio.gather(*calls)
        except RayTaskError as error:
            raise error.cause from None

    async def wait_until_lost(self) -> str:
        """Return why. The ranks' own links show a dead process, but the kernel answers for a frozen one."""
        while True:
            for rank, actor in enumerate(self._actors, 1):
                try:
                    await asyncio.wait_for(actor.ping.remote(), PEER_TIMEOUT_SECONDS)
                except (TimeoutError, RayActorError):
                    return f"Tensor-parallel rank {rank} does not answer."
            await asyncio.sleep(HEARTBEAT_SECONDS)
