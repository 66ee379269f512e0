"""Writes a Serve config. It does not import Ray."""

from typing import Any

import msgspec
import yaml

from cluster.config import ServerConfig
from cluster.serve.environment import SERVE_SETTINGS
from cluster.serve.settings import ApplicationArgs, RouterSettings

IMPORT_PATH = "cluster.app:build"
POLICY = "cluster.serve.autoscaling:by_load"

CONTROLLER_ENVIRONMENT = SERVE_SETTINGS | {
    # Once HAProxy 2.8 has spliced a request's body, it misses that the client has left, and the engine works on.
    # Serve has no setting for splicing, but copies this one into HAProxy's config. The first line is its default.
    "RAY_SERVE_HAPROXY_RETRY_ON": "conn-failure\n    no option splice-request",
}


def serve_config(
    args: ApplicationArgs, router: RouterSettings, *, host: str, port: int, replicas: int, max_replicas: int | None
) -> str:
    """With `max_replicas`, the engines scale on their load, from `replicas` up."""
    engines = [{"name": args.deployment_name(each), **_scaling(each, replicas, max_replicas)} for each in args.models]
    application = {
        "name": "cownose",
        "route_prefix": "/",
        "import_path": IMPORT_PATH,
        "runtime_env": {"env_vars": {"HF_HUB_DISABLE_TELEMETRY": "1"}},
        "args": _changed(args) | {"models": [_changed(each) for each in args.models]},
        "deployments": [
            {"name": "Router", "num_replicas": 1, "user_config": {"api_keys": []} | _changed(router)},
            *engines,
        ],
    }
    document = {
        "proxy_location": "HeadOnly",
        "http_options": {"host": host, "port": port},
        "controller_options": {"runtime_env": {"env_vars": CONTROLLER_ENVIRONMENT}},
        "applications": [application],
    }
    text: str = yaml.safe_dump(document, sort_keys=False, width=120)
    return text


def _scaling(config: ServerConfig, replicas: int, max_replicas: int | None) -> dict[str, Any]:
    if max_replicas is None:
        return {"num_replicas": replicas}
    return {
        "autoscaling_config": {
            "min_replicas": replicas,
            "max_replicas": max_replicas,
            "target_ongoing_requests": max(1, config.max_num_seqs // 2),  # Room to grow while an engine starts.
            "policy": {"policy_function": POLICY},
        }
    }


def _changed(settings: msgspec.Struct) -> dict[str, Any]:
    """The fields that differ from their defaults, as plain data."""
    changed = {}
    for field in msgspec.structs.fields(settings):
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if (value := getattr(settings, field.name)) != default:
            changed[field.name] = msgspec.json.decode(msgspec.json.encode(value, order="deterministic"))
    return changed
