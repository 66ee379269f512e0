"""Finds the mistakes in a Serve config that Serve would pass over, or wait on for ever."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from cluster.serve.config_file import IMPORT_PATH, POLICY
from cluster.serve.settings import ApplicationArgs, read_router_settings, read_settings
from cluster.serve.spelling import suggest
from engine_core.errors import StartupError


def check_file(path: Path) -> None:
    """Check a Serve config, or the one inside a KubeRay RayService. Raises `StartupError`."""
    try:
        document = yaml.safe_load(path.read_bytes())
        if isinstance(document, dict) and document.get("kind") == "RayService":
            document = yaml.safe_load((document.get("spec") or {}).get("serveConfigV2", ""))
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict):
        raise StartupError(f"{path} holds no Serve config.")
    config = _validated(document, ServeDeploySchema, "$")
    ours = [each for each in config.applications if each.import_path == IMPORT_PATH]
    if not ours:
        raise StartupError(f"No application in {path} has `import_path: {IMPORT_PATH}`.")
    for application in ours:
        args = read_settings(application.args, ApplicationArgs, "`args`")
        check_deployments(args, overrides_of(application), config.http_options.host)


def overrides_of(application: ServeApplicationSchema) -> dict[str, dict[str, Any]]:
    """What the config sets under `deployments`, by name."""
    return {each.name: each.model_dump(exclude_unset=True) for each in application.deployments}


def check_deployments(args: ApplicationArgs, overrides: dict[str, dict[str, Any]], host: str) -> None:
    names = ["Router", *map(args.deployment_name, args.models)]
    for name, options in overrides.items():
        if name not in names:
            raise StartupError(f"There is no deployment {name}. These `args` make {', '.join(names)}.")
        scaling = options.get("autoscaling_config") or {}
        _refuse_unknown_keys(scaling, AutoscalingConfig, f"{name}.autoscaling_config")
        if name != "Router" and (scaling or options.get("num_replicas") == "auto") and "policy" not in scaling:
            raise StartupError(
                f"Serve's own autoscaling would see no requests at {name}. "
                f"Add `policy: {{policy_function: {POLICY}}}` to its `autoscaling_config`."
            )
    read_router_settings(overrides.get("Router", {}).get("user_config", {}), host)


def _validated(value: dict[str, Any], schema: type[ServeDeploySchema], place: str) -> ServeDeploySchema:
    _refuse_unknown_keys(value, schema, place)
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"Invalid `{'.'.join(map(str, [place, *first['loc']]))}`: {first['msg']}.") from None


def _refuse_unknown_keys(value: Any, schema: type[BaseModel], place: str) -> None:
    """Ray's own schemas drop them without a word."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            _refuse_unknown_keys(item, schema, f"{place}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in schema.model_fields:
                raise StartupError(f"Unknown key `{key}` at `{place}`.{suggest(str(key), schema.model_fields)}")
            for inner in _schemas_in(schema.model_fields[key].annotation):
                _refuse_unknown_keys(item, inner, f"{place}.{key}")


def _schemas_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _schemas_in(argument)
