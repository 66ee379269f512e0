"""Puts the deployments together. They are plain classes until here, and get only frozen settings."""

from typing import Any

import msgspec
from ray import serve
from ray.serve.config import RequestRouterConfig

from cluster.config import ServerConfig
from cluster.serve import controller
from cluster.serve.config_check import check_deployments, overrides_of
from cluster.serve.discovery import ModelDeployments
from cluster.serve.engine import Engine
from cluster.serve.gpus import check_enough_gpus, count_gpus, uses_gpus
from cluster.serve.ranks import bundles
from cluster.serve.replica_watcher import ReplicaWatcher
from cluster.serve.router import Router
from cluster.serve.settings import ApplicationArgs, RouterSettings, read_settings
from engine_core.errors import StartupError
from engine_core.wire import PEER_TIMEOUT_SECONDS

DRAIN_SECONDS = 300
"""How long a replica that is told to stop may go on with its streams."""

_COMMON: dict[str, Any] = {
    # Serve reserves a core for each replica by default, so that a small node would never fit a router and an engine.
    "ray_actor_options": {"num_cpus": 0},
    "graceful_shutdown_timeout_s": DRAIN_SECONDS,
    "graceful_shutdown_wait_loop_s": 0.1,
    "health_check_period_s": 2,  # Serve replaces a dead replica only at its next check.
    "logging_config": {"enable_access_log": False},
    "max_surge_percent": 25,  # In a rolling update, a new replica is up before an old one stops.
}


def build(args: dict[str, Any]) -> serve.Application:
    """Build the application from the `args` of a Serve config, and refuse a config that could never serve."""
    settings, num_gpus = read_settings(args, ApplicationArgs, "`args`"), count_gpus()
    on_gpus = uses_gpus(settings, num_gpus)
    if deployed := controller.deployed_application(args):
        overrides = overrides_of(deployed)
        check_deployments(settings, overrides, controller.http_host())
        if on_gpus:
            check_gpu_requests(settings, overrides, num_gpus)
    return bind(settings, RouterSettings(), on_gpus=on_gpus)


def check_gpu_requests(args: ApplicationArgs, overrides: dict[str, dict[str, Any]], num_gpus: float) -> None:
    together = largest = 0.0
    for config in args.models:
        name = args.deployment_name(config)
        options = overrides.get(name, {})
        if not (share := options.get("ray_actor_options", {"num_gpus": 1}).get("num_gpus")):
            raise StartupError(
                f"`ray_actor_options` of {name} replaces the defaults, and so takes its GPU away. "
                "Add `num_gpus: 1` there, or `device: cpu` to `args`."
            )
        replicas = (options.get("autoscaling_config") or {}).get("min_replicas", options.get("num_replicas"))
        each = share + config.tensor_parallel_size - 1
        together += each * (replicas if isinstance(replicas, int) else 1)
        largest = max(largest, each)  # One that is scaled to zero must still be able to start.
    if not args.wait_for_gpus:
        advice = "Ask for fewer, or if more will join, set `wait_for_gpus: true` in `args`."
        check_enough_gpus(max(together, largest), num_gpus, advice)


def bind(
    args: ApplicationArgs, router: RouterSettings, *, on_gpus: bool, replicas: int = 1, **options: Any
) -> serve.Application:
    """Build the application. `options` go to every deployment."""
    options = _COMMON | options

    def engines(config: ServerConfig) -> Any:
        return serve.deployment(
            name=args.deployment_name(config),
            num_replicas=replicas,
            request_router_config=RequestRouterConfig(request_router_class=ReplicaWatcher),  # type: ignore[arg-type]
            health_check_timeout_s=PEER_TIMEOUT_SECONDS,
            **options | _placement(config, on_gpus),
        )(Engine).bind(config)

    models = [ModelDeployments(roles[0], [engines(config) for config in roles]) for roles in args.by_name().values()]
    routers = serve.deployment(
        name="Router",
        user_config=msgspec.json.decode(msgspec.json.encode(router)),
        max_ongoing_requests=100_000,  # The engines' queues shed load by priority; a queue in Serve would not.
        **options,
    )(serve.ingress()(Router))
    application: serve.Application = routers.bind(models)
    return application


def _placement(config: ServerConfig, on_gpus: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if on_gpus:
        # With no spare GPU, a replacement that had to start first would wait for ever.
        options.update(ray_actor_options={"num_cpus": 0, "num_gpus": 1}, max_surge_percent=0)
    if config.tensor_parallel_size > 1:
        options.update(placement_group_bundles=bundles(config.tensor_parallel_size, on_gpus=on_gpus))
    return options
