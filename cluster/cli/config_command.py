"""`cownose config`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from cluster.cli import flags
from cluster.cli.serve_command import (
    AdminKeys,
    AllowNoApiKey,
    ApiKeys,
    Device,
    Host,
    Port,
    one_line_errors,
    router_settings,
)
from cluster.config import ServerConfig
from cluster.serve.config_file import serve_config
from cluster.serve.settings import ApplicationArgs
from engine_core.errors import StartupError


def _check(path: Path | None) -> None:
    if path is not None:
        from cluster.serve.config_check import check_file  # It imports Ray, which takes a second.

        with one_line_errors():
            check_file(path)
        print(f"{path} is valid.")
        raise typer.Exit


def config(
    *,
    check: Annotated[
        Path | None,
        typer.Option(metavar="FILE", callback=_check, is_eager=True, help="Check this config, and print none."),
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    replicas: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many engines to run; with --max-replicas, the fewest.")
    ] = 1,
    max_replicas: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Scale the engines on their load, up to this many.")
    ] = None,
    device: Device = "auto",
    api_key: ApiKeys = None,
    admin_key: AdminKeys = None,
    allow_no_api_key: AllowNoApiKey = False,
    **settings: Any,
) -> None:
    """Print a Ray Serve config for a model, to give to `serve deploy`."""
    with one_line_errors():
        model = _with_absolute_paths(flags.read_config(settings))
        router = router_settings(api_key, admin_key, allow_no_api_key)
        if router.exposes(host):
            raise StartupError(
                f"Anyone who can reach {host} could use this server. Set --api-key, or pass --allow-no-api-key."
            )
        if replicas == 0 and max_replicas is None:
            raise StartupError("Invalid --replicas: 0 needs --max-replicas.")
        if max_replicas is not None and max_replicas < replicas:
            raise StartupError("Invalid --max-replicas: Expected at least --replicas.")
        # One role is of no use without the other.
        models = [model] if model.role == "both" else [replace(model, role="prefill"), replace(model, role="decode")]
        args = ApplicationArgs(models, device)
        print(serve_config(args, router, host=host, port=port, replicas=replicas, max_replicas=max_replicas), end="")


flags.add_setting_flags(config)


def _with_absolute_paths(model: ServerConfig) -> ServerConfig:
    """Replicas do not run in this directory."""
    if model.chat_template:
        model = replace(model, chat_template=_absolute(model.chat_template))
    model = replace(model, loras={name: _absolute(source) for name, source in model.loras.items()})
    if (folder := _absolute(model.model)) != model.model:
        model = replace(model, model=folder, served_model_name=model.name)
    return model


def _absolute(source: str) -> str:
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else source
