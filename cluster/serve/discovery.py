"""Tells a router which engines are running, as Serve's controller sees them."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec
from ray.serve.handle import DeploymentHandle

from cluster.routing.link import EngineAddress

Subscriber = Callable[[list[EngineAddress]], object]

# Serve itself constructs the `ReplicaWatcher`, and can pass it nothing but JSON. The two meet here, by deployment.
_subscribers: dict[str, Subscriber] = {}


def subscribe(engines: DeploymentHandle[Any], subscriber: Subscriber) -> DeploymentHandle[Any]:
    """Have `subscriber` called on this loop with each new set. That lasts while the returned handle is kept."""
    loop = asyncio.get_running_loop()
    _subscribers[engines.deployment_name] = lambda addresses: loop.call_soon_threadsafe(subscriber, addresses)
    return engines.options()  # A handle starts to follow its replicas when it is first used.


def publish(deployment: str, metadata: list[dict[str, Any]]) -> None:
    if subscriber := _subscribers.get(deployment):
        subscriber(msgspec.convert(metadata, list[EngineAddress]))
