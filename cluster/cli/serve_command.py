"""`cownose serve`, and the flags that describe a server, which `cownose config` shares."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
import typer

from cluster.cli import flags
from cluster.http.policy import ApiKey
from cluster.serve.launcher import launch
from cluster.serve.settings import DeviceChoice, RouterSettings
from engine_core.errors import StartupError

Host = Annotated[str, typer.Option(metavar="TEXT", help="The address to listen on.")]
Port = Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="The port to listen on.")]
Device = Annotated[DeviceChoice, typer.Option(help="What the engines compute on. auto: GPUs, if Ray finds any.")]
ApiKeys = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TEXT", envvar="COWNOSE_API_KEY", help="A key that requests must carry. Repeat it for several."
    ),
]
AdminKeys = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TEXT", envvar="COWNOSE_ADMIN_KEY", help="A key that also opens /admin/. Repeat it for several."
    ),
]
AllowNoApiKey = Annotated[
    bool, typer.Option("--allow-no-api-key", help="Listen beyond loopback even though requests need no key.")
]


def serve(
    *,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    replicas: Annotated[int, typer.Option(metavar="N", min=1, help="How many engines to run.")] = 1,
    device: Device = "auto",
    api_key: ApiKeys = None,
    admin_key: AdminKeys = None,
    allow_no_api_key: AllowNoApiKey = False,
    **settings: Any,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    with one_line_errors():
        config, router = flags.read_config(settings), router_settings(api_key, admin_key, allow_no_api_key)
        if config.role != "both":
            raise StartupError("Invalid --role: Prefill and decode engines are two deployments of a Serve config.")
        launch(config, router, host=host, port=port, replicas=replicas, device=device)


flags.add_setting_flags(serve)


def router_settings(api_keys: list[str] | None, admin_keys: list[str] | None, allow_no_api_key: bool) -> RouterSettings:
    return RouterSettings(
        api_keys=_checked_keys("--api-key", api_keys),
        admin_keys=_checked_keys("--admin-key", admin_keys),
        allow_no_api_key=allow_no_api_key,
    )


def _checked_keys(flag: str, keys: list[str] | None) -> frozenset[str]:
    try:
        return msgspec.convert(keys or [], frozenset[ApiKey])
    except msgspec.ValidationError:
        raise StartupError(f"Invalid {flag}: Expected visible ASCII characters, at least one and no space.") from None


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        print(f"cownose: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
