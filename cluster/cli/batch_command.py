"""`cownose batch`."""

import asyncio
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import httpx
import typer

from cluster.cli import flags
from cluster.cli.remote import ApiKey, OptionalUrl, allow_many_connections, failing_in_one_line
from cluster.cli.terminal import INTERRUPTED, SOME_FAILED, fail, one_line, say
from cluster.config import ServerConfig
from cluster.offline.batch import BatchRun
from cluster.offline.batch_input import BatchError, open_input
from cluster.offline.batch_output import BatchOutput, open_output
from cluster.offline.server import URL, LocalServer
from cluster.serve.operator_modules import allow_operator_modules
from cownose import Client, NotFoundError
from cownose.calls import http_settings
from engine_core.errors import StartupError

_PER_ENGINE = 256
_LOG_SECONDS = 10
_RESUME = "Run the same command to go on."
_ENGINE_FLAGS = [setting for setting in flags.settings() if setting.name != "model"]


class _Connection(NamedTuple):
    new_client: Callable[[], httpx.AsyncClient]
    concurrency: int


class _Target(NamedTuple):
    models: set[str]
    connection: AbstractContextManager[_Connection]
    """Entered only if there is work, since it may load a model."""


def batch(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests, in OpenAI's batch format.")],
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.jsonl", help="Resumed if it exists.")],
    url: OptionalUrl = None,
    api_key: ApiKey = None,
    model: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Load this model here, in place of calling --url.")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Requests in flight. Unset: enough to fill the engines.")
    ] = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to keep trying while the server is down or full.")
    ] = 120,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Drop the output's error records, and run their lines again.")
    ] = False,
    **settings: Any,
) -> None:
    """Run a file of requests, on a model loaded here or on a server."""
    if (url is None) == (model is None):
        fail("Give one of --model, to load a model here, and --url, to call a server.")
    for setting in _ENGINE_FLAGS if url else ():
        if settings[setting.name] != flags.parameter(setting).default:
            fail(f"{setting.flag} sets up a model that is loaded here. It cannot go with --url.")
    with failing_in_one_line(url or URL):
        if output.exists() and output.samefile(source):
            fail(f"The output {output} is the input. Choose another.")
        try:
            with open_input(source) as lines:
                target = _remote(url, api_key) if url else _local(flags.read_config({"model": model, **settings}))
                with open_output(output, lines, target.models, retry_failed=retry_failed) as records:
                    if records.num_done < records.num_lines:
                        with target.connection as (new_client, enough):
                            _run(BatchRun(lines, records, new_client, wait), records, concurrency or enough)
        except (BatchError, StartupError) as error:
            fail(str(error))
    done = f"{output} has all {records.num_lines} lines."
    if records.num_failed:
        fail(f"{done} {records.num_failed} failed: see `error`. --retry-failed runs them again.", SOME_FAILED)
    say(done)


def _remote(url: str, api_key: str | None) -> _Target:
    allow_many_connections()
    num_engines = 1
    with Client(url, api_key=api_key, timeout=30) as client:
        models = {model.id for model in client.models()}
        with suppress(NotFoundError):  # A gateway may pass only /v1.
            num_engines = max(1, len(client.cluster().engines))
    # An answer comes only when it is whole, which behind a long queue takes a long time.
    options = {"timeout": httpx.Timeout(3600, connect=10), "verify": httpx.create_ssl_context()}
    new_client = partial(httpx.AsyncClient, **http_settings(url, api_key, options))
    return _Target(models, nullcontext(_Connection(new_client, _PER_ENGINE * num_engines)))


def _local(config: ServerConfig) -> _Target:
    @contextmanager
    def load() -> Iterator[_Connection]:
        say(f"Loading {config.model}")
        allow_operator_modules(config)
        with closing(LocalServer(config)) as server:
            new_client = partial(httpx.AsyncClient, base_url=URL, transport=server.transport, trust_env=False)
            yield _Connection(new_client, server.concurrency)

    return _Target({config.name, *config.loras}, load())


def _run(run: BatchRun, records: BatchOutput, concurrency: int) -> None:
    async def run_with_progress() -> None:
        progress = asyncio.create_task(_show_progress(run, records))
        try:
            await run.run(concurrency)
        finally:
            progress.cancel()
            await asyncio.wait([progress])

    try:
        asyncio.run(run_with_progress())
    except BatchError as error:
        fail(f"{error} {records.num_done} of {records.num_lines} lines are done. {_RESUME}")
    except KeyboardInterrupt:
        fail(f"Interrupted. {records.num_done} of {records.num_lines} lines are done. {_RESUME}", INTERRUPTED)


async def _show_progress(run: BatchRun, records: BatchOutput) -> None:
    """A bar on a terminal, and elsewhere a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    started_at = time.monotonic()

    def status() -> str:
        speed = f"{run.output_tokens / (time.monotonic() - started_at):,.0f} output tokens/s"
        state = f"retrying: {one_line(run.trouble):.60}" if run.trouble else speed
        return f"{records.num_done:,}/{records.num_lines:,} lines, {records.num_failed:,} failed, {state}"

    while not sys.stderr.isatty():
        await asyncio.sleep(_LOG_SECONDS)
        say(status())
    columns = BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=records.num_lines, completed=records.num_done)
        while True:
            bar.update(task, completed=records.num_done, description=status(), refresh=True)
            await asyncio.sleep(0.25)


# Typer reads the signature. In it, one parameter for each setting takes the place of `**settings`.
_own = list(inspect.signature(batch).parameters.values())[:-1]
batch.__signature__ = inspect.Signature([*_own, *map(flags.parameter, _ENGINE_FLAGS)])  # type: ignore[attr-defined]
