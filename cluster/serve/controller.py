"""What Serve's controller knows and has no public call for. Each call blocks."""

from typing import Any

import ray
from ray.serve.context import _get_global_client
from ray.serve.schema import DeploymentDetails, ServeApplicationSchema, ServeInstanceDetails


def http_host() -> str:
    host: str = _ask("get_http_config").host
    return host


def deployed_application(args: dict[str, Any]) -> ServeApplicationSchema | None:
    """The application with these `args` in the config that is being deployed, if they come from a config."""
    # Looking for the controller would start a Ray, if this process had none.
    if not ray.is_initialized() or _get_global_client(raise_if_no_controller_running=False) is None:
        return None
    return next((each for each in _ask("get_app_configs").values() if each.args == args), None)


def deployments(application: str) -> list[DeploymentDetails]:
    details = ServeInstanceDetails(**_ask("get_serve_instance_details"))
    return list(details.applications[application].deployments.values())


def _ask(method: str) -> Any:
    client: Any = _get_global_client()
    return ray.get(getattr(client._controller, method).remote())
