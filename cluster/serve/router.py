"""The `Router` deployment: the HTTP API, with a pool of engines for each model."""

import asyncio
import logging
import secrets
from typing import Any

from ray import serve
from ray.exceptions import RpcError
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from starlette.types import ASGIApp

from cluster.adapters.shared_store import SharedStore
from cluster.config import ServerConfig
from cluster.serve.controller import http_host
from cluster.serve.discovery import Discovery, ModelDeployments
from cluster.serve.gpus import hide_other_gpus
from cluster.serve.operator_modules import allow_operator_modules
from cluster.serve.settings import RouterSettings, read_router_settings
from cownose.errors import UnavailableError

logger = logging.getLogger(__name__)


class Router:
    async def __init__(self, models: list[ModelDeployments]) -> None:  # type: ignore[misc]
        hide_other_gpus()
        # Serve opens the replica's port before it calls `reconfigure`. Until then, no key fits.
        self._settings = RouterSettings(api_keys=frozenset([secrets.token_hex()]))
        self._discoveries = [Discovery(model) for model in models]
        self._pools = [discovery.pool for discovery in self._discoveries]
        self._host = await asyncio.to_thread(http_host)
        await asyncio.to_thread(self._build_app, [model.config for model in models])
        for discovery in self._discoveries:
            await discovery.wait_for_own_model()
        try:
            await self._catalog.check_loras()
        except UnavailableError as error:
            logger.warning("The models' `loras` will be checked only when requests name them. %s", error.message)

    def _build_app(self, configs: list[ServerConfig]) -> None:
        # Imported late, so that the launcher, Serve's controller and the engines never load the text pipeline.
        from cluster.adapters.catalog import Catalog
        from cluster.http.app import create_app
        from cluster.pipeline.model import ServedModel

        for config in configs:
            allow_operator_modules(config)
        models = [ServedModel(config, pool) for config, pool in zip(configs, self._pools, strict=True)]
        store = SharedStore(internal_kv_get_gcs_client(), RpcError, serve.get_replica_context().app_name)
        self._catalog = Catalog(models, store)
        self._app = create_app(models, lambda: self._settings.api_keys, lambda: self._settings, self._catalog)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        self._settings = read_router_settings(user_config, self._host)
        await self._catalog.configure(self._settings.loras)

    async def __del__(self) -> None:
        """Serve calls this once the open responses have ended."""
        for pool in self._pools:
            pool.close()
