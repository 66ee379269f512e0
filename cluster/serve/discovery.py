"""Keeps a router's pool in step with the engines that Serve's controller runs, and asks for one when there is none."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from cluster.config import ServerConfig
from cluster.routing.link import EngineAddress
from cluster.serve.replaceable_pool import ReplaceablePool


class Announcement(Struct, frozen=True):
    """An engine replica's metadata."""

    source: tuple[str, str | None]
    """The model and revision that it loaded."""
    address: EngineAddress


class ModelDeployments(NamedTuple):
    """What a router is told of one served model."""

    config: ServerConfig
    engines: list[DeploymentHandle[Any]]
    """One for each role."""


# Serve itself constructs the `ReplicaWatcher`, and can pass it nothing but JSON. The two meet here, by deployment.
_subscribers: dict[str, Callable[[list[Announcement]], object]] = {}


def publish(deployment: str, metadata: list[dict[str, Any]]) -> None:
    if subscriber := _subscribers.get(deployment):
        subscriber(msgspec.convert(metadata, list[Announcement]))


class Discovery:
    """Create it on the router's loop. It works for as long as it is kept."""

    def __init__(self, model: ModelDeployments) -> None:
        config, engines = model
        self.pool = ReplaceablePool.for_config(config, self._wake)
        self._source = (config.model, config.revision)
        self._running: dict[str, list[Announcement]] = {}
        self._wake_calls: dict[str, asyncio.Task[None]] = {}
        loop = asyncio.get_running_loop()
        for name in (handle.deployment_name for handle in engines):
            _subscribers[name] = partial(loop.call_soon_threadsafe, partial(self._update, name))
        # A handle starts to follow its replicas when it is first used.
        self._handles = {handle.deployment_name: handle.options() for handle in engines}

    async def wait_for_own_model(self) -> None:
        """Wait while only another model's engines run. Serve then leaves the traffic to that model's routers."""
        while self.pool.is_replaced:
            await asyncio.sleep(0.1)

    def _update(self, deployment: str, running: list[Announcement]) -> None:
        self._running[deployment] = running
        # In a rolling update, a deployment may hold engines of a model whose tokenizer is not this router's.
        engines = [each for announcements in self._running.values() for each in announcements]
        own = [each.address for each in engines if each.source == self._source]
        self.pool.update(own)
        self.pool.set_replaced(bool(engines) and not own)

    def _wake(self) -> None:
        """Serve starts a replica of a deployment that is scaled to zero only while a call waits for one."""
        for name, handle in self._handles.items():
            if not self._running.get(name) and (name not in self._wake_calls or self._wake_calls[name].done()):
                self._wake_calls[name] = asyncio.create_task(_call(handle))


async def _call(engines: DeploymentHandle[Any]) -> None:
    with suppress(RayError, RayServeException):  # Requests do not depend on the answer, and time out by themselves.
        await engines.wake.remote()
