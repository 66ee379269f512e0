"""Puts the deployments together. They are plain classes until here, and get only frozen settings."""

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from cluster.config import ServerConfig
from cluster.serve.engine import Engine
from cluster.serve.replica_watcher import ReplicaWatcher
from cluster.serve.router import Router
from cluster.serve.settings import ApplicationArgs, read_settings

DRAIN_SECONDS = 300
"""How long a replica that is told to stop may go on with its streams."""

_COMMON: dict[str, Any] = {
    # Serve reserves a core for each replica by default, so that a small node would never fit a router and an engine.
    "ray_actor_options": {"num_cpus": 0},
    "graceful_shutdown_timeout_s": DRAIN_SECONDS,
    "graceful_shutdown_wait_loop_s": 0.1,
    "health_check_period_s": 2,  # Serve replaces a dead replica only at its next check.
    "logging_config": {"enable_access_log": False},
}


def build(args: dict[str, Any]) -> serve.Application:
    """Build the application from the `args` of a Serve config."""
    return bind(read_settings(args, ApplicationArgs, "`args`").models)


def bind(
    models: list[ServerConfig], *, replicas: int = 1, api_keys: tuple[str, ...] = (), **options: Any
) -> serve.Application:
    """Build the application. `options` go to every deployment."""
    options = _COMMON | options
    engines = [
        serve.deployment(
            name="Engine" if len(models) == 1 else f"Engine-{config.name}",
            num_replicas=replicas,
            request_router_config=RequestRouterConfig(request_router_class=ReplicaWatcher),  # type: ignore[arg-type]
            **options,
        )(Engine).bind(config, len(models))
        for config in models
    ]
    router = serve.deployment(
        name="Router",
        user_config={"api_keys": list(api_keys)},
        max_ongoing_requests=100_000,  # The engines' queues shed load by priority; a queue in Serve would not.
        **options,
    )(serve.ingress()(Router))
    application: serve.Application = router.bind(models, engines)
    return application
