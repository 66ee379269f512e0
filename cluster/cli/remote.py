"""What the commands that call a server share: their flags, and how their errors are worded."""

import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import httpx
import typer

from cluster.cli.terminal import fail
from cownose import AuthenticationError, CownoseError, TransportError

DEFAULT_URL = "http://127.0.0.1:8000"


def _checked_url(url: str | None) -> str | None:
    if url is None:
        return None
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except (httpx.InvalidURL, UnicodeError) as error:
        fail(f"Invalid --url: {error}")
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        fail(f"Invalid --url: Expected an address such as {DEFAULT_URL}.")
    return str(parsed).rstrip("/").removesuffix("/v1")


def _checked_key(key: str | None) -> str | None:
    if key and not re.fullmatch("[!-~]+", key):
        fail("Invalid --api-key: Expected visible ASCII characters and no space.")
    return key


_URL = typer.Option(metavar="TEXT", callback=_checked_url, help="The server's address.")
_KEY = typer.Option(metavar="TEXT", envvar="COWNOSE_API_KEY", callback=_checked_key, help="The server's API key.")
Url = Annotated[str, _URL]
OptionalUrl = Annotated[str | None, _URL]
ApiKey = Annotated[str | None, _KEY]


def describe(error: CownoseError, url: str) -> str:
    shown = httpx.URL(url).copy_with(userinfo=b"")
    if isinstance(error, TransportError):
        return f"No usable answer from {shown}: {error}"
    if isinstance(error, AuthenticationError):
        return f"{shown} needs a valid API key. Give it with --api-key or COWNOSE_API_KEY."
    return f"{shown} answered: {error}"


@contextmanager
def failing_in_one_line(url: str) -> Iterator[None]:
    try:
        yield
    except CownoseError as error:
        fail(describe(error, url))
    except BrokenPipeError:  # Typer ends quietly, as a pipeline expects.
        raise
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")


def allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
