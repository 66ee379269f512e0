"""`cownose serve`."""

import inspect
import sys
from typing import Annotated, Any

import msgspec
import typer

from cluster.cli import flags
from cluster.serve.launcher import launch
from cluster.serve.settings import RouterSettings
from engine_core.errors import StartupError


def serve(
    *,
    host: Annotated[str, typer.Option(metavar="TEXT", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="The port to listen on.")] = 8000,
    replicas: Annotated[int, typer.Option(metavar="N", min=1, help="How many engines to run.")] = 1,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", envvar="COWNOSE_API_KEY", help="A key that requests must carry. Repeat it for several."
        ),
    ] = None,
    **settings: Any,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    try:
        config = flags.read_config(settings)
        launch(config, host=host, port=port, replicas=replicas, api_keys=_checked_keys(api_key or []))
    except StartupError as error:
        print(f"cownose: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def _checked_keys(keys: list[str]) -> tuple[str, ...]:
    try:
        return tuple(msgspec.convert({"api_keys": keys}, RouterSettings).api_keys)
    except msgspec.ValidationError:
        raise StartupError("Invalid --api-key: Expected visible ASCII characters, at least one and no space.") from None


# Typer reads the signature. In it, one parameter for each setting takes the place of `**settings`.
_own = list(inspect.signature(serve).parameters.values())[:-1]
serve.__signature__ = inspect.Signature([*_own, *map(flags.parameter, flags.settings())])  # type: ignore[attr-defined]
