"""The `Router` deployment: the HTTP API, with a pool of engines for each model."""

import asyncio
import secrets
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from cluster.config import ServerConfig
from cluster.routing.pool import EnginePool
from cluster.serve import discovery
from cluster.serve.operator_modules import allow_operator_modules
from cluster.serve.settings import RouterSettings, read_settings


class Router:
    async def __init__(self, configs: list[ServerConfig], engines: list[DeploymentHandle[Any]]) -> None:  # type: ignore[misc]
        # Serve opens the replica's port before it calls `reconfigure`. Until then, no key fits.
        self._settings = RouterSettings(api_keys=frozenset([secrets.token_hex()]))
        self._pools = [EnginePool(config.name) for config in configs]
        self._subscriptions = [
            discovery.subscribe(handle, pool.update) for handle, pool in zip(engines, self._pools, strict=True)
        ]
        self._app = await asyncio.to_thread(self._build_app, configs)

    def _build_app(self, configs: list[ServerConfig]) -> ASGIApp:
        # Imported late, so that the launcher, Serve's controller and the engines never load the text pipeline.
        from cluster.http.app import create_app
        from cluster.pipeline.model import ServedModel

        for config in configs:
            allow_operator_modules(config)
        models = [ServedModel(config, pool) for config, pool in zip(configs, self._pools, strict=True)]
        return create_app(models, lambda: self._settings.api_keys)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        self._settings = read_settings(user_config, RouterSettings, "`user_config` of Router")

    async def __del__(self) -> None:
        """Serve calls this once the open responses have ended."""
        for pool in self._pools:
            pool.close()
