"""`cownose bench`."""

import asyncio
import math
import os
import re
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import httpx
import msgspec
import typer

from cluster.bench.load import Load, Outcome, drive
from cluster.bench.summary import Summary, summarize
from cluster.cli.remote import DEFAULT_URL, ApiKey, Url, allow_many_connections, failing_in_one_line
from cluster.cli.terminal import INTERRUPTED, SOME_FAILED, fail, say
from cownose import TransportError
from cownose.calls import api_error, http_settings

if TYPE_CHECKING:
    from cluster.bench.sender import Post
    from cluster.bench.workload import Workload

_MAX_TOKENS = 2**22
_PLOT_SUFFIXES = ".png", ".svg", ".pdf"


def _option(metavar: str, help_: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help_, **limits)


def bench(
    *,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[str | None, _option("TEXT", "Unset: the first that the server lists.")] = None,
    clients: Annotated[str | None, _option("N,...", "Requests in flight. Unset: 8, or no limit with --rate.")] = None,
    rate: Annotated[str | None, _option("N,...", "Requests a second, arriving at random (Poisson).")] = None,
    requests: Annotated[int, _option("N", "How many to send at each load.", min=1)] = 64,
    prompt_tokens: Annotated[str, _option("N[-M]", "Each prompt's length, after any prefix.")] = "64-256",
    output_tokens: Annotated[str, _option("N[-M]", "Each output's length.")] = "64-128",
    prefix_tokens: Annotated[int, _option("N", "The length of a shared prefix.", min=0, max=_MAX_TOKENS)] = 0,
    prefixes: Annotated[int, _option("N", "How many different shared prefixes there are.", min=1)] = 1,
    api: Annotated[Literal["chat", "completions"], _option("chat|completions", "The route to call.")] = "chat",
    extra_body: Annotated[str, _option("JSON", "Fields for every request. A null removes one.")] = "{}",
    seed: Annotated[int | None, _option("N", "Fixes the prompts and arrivals. Unset: a new one.")] = None,
    timeout: Annotated[float, _option("SECONDS", "A request that takes longer has failed.", min=0.001)] = 600,
    json_path: Annotated[Path | None, _option("FILE", "Write the results as JSON; - prints them.", "--json")] = None,
    plot: Annotated[Path | None, _option("FILE", "Draw latency against throughput, as PNG, SVG or PDF.")] = None,
) -> None:
    """Measure any OpenAI-compatible server under load."""
    from cluster.bench.workload import Workload

    loads = _loads(clients, rate)
    seed = secrets.randbelow(10**6) if seed is None else seed
    _check_paths(json_path, plot)
    with failing_in_one_line(url):
        workload = Workload(
            prompt_tokens=_range("--prompt-tokens", prompt_tokens),
            output_tokens=_range("--output-tokens", output_tokens),
            prefix_tokens=prefix_tokens,
            prefixes=prefixes,
            chat=api == "chat",
            extra_body=_object(extra_body),
            model=model or _first_model(url, api_key),
        )
        allow_many_connections()
        summaries: list[Summary] = []
        try:
            asyncio.run(_sweep(url, api_key, timeout, workload, loads, requests, seed, summaries))
        except KeyboardInterrupt:
            say("Interrupted.")
        if summaries:
            _report(workload, seed, summaries, json_path, plot)
    if len(summaries) < len(loads):
        raise typer.Exit(INTERRUPTED)
    if errors := [(error, count) for each in summaries for error, count in each.errors.items()]:
        commonest, _ = max(errors, key=lambda entry: entry[1])
        fail(f"{sum(count for _, count in errors)} requests failed, most often with: {commonest}", SOME_FAILED)


def _loads(clients: str | None, rate: str | None) -> list[Load]:
    counts = _numbers("--clients", clients, int) if clients is not None else [8 if rate is None else None]
    rates = _numbers("--rate", rate, float) if rate is not None else [None]
    return [Load(count, each) for count in counts for each in rates]


def _numbers(flag: str, text: str, kind: type[float]) -> list[Any]:
    try:
        numbers = [kind(part) for part in text.split(",")]
    except ValueError:
        numbers = [0]
    if not all(0 < number < math.inf for number in numbers):
        fail(f"Invalid {flag}: Expected numbers above 0, such as 4 or 1,4,16.")
    return numbers


def _range(flag: str, text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    least, most = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 1 <= least <= most <= _MAX_TOKENS:
        fail(f"Invalid {flag}: Expected a length from 1 to {_MAX_TOKENS}, or a range such as 64-256.")
    return least, most


def _object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        fail(f"Invalid --extra-body: {error}.")


def _check_paths(json_path: Path | None, plot: Path | None) -> None:
    """Before the run, whose results would be lost."""
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        fail(f"Invalid --plot: Expected a name that ends in {', '.join(_PLOT_SUFFIXES)}.")
    for path in {json_path, plot} - {Path("-")}:
        if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            fail(f"Cannot write {path}: it is a folder, or its folder is missing or read-only.")


def _first_model(url: str, api_key: str | None) -> str:
    """Not through the SDK, which expects fields that other servers lack."""
    try:
        with httpx.Client(**http_settings(url, api_key, {"timeout": 30, "trust_env": False})) as http:
            response = http.get("/v1/models")
    except httpx.HTTPError as error:
        raise TransportError(f"{type(error).__name__}: {error}") from error
    if not response.is_success:
        raise api_error(response)
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        fail("The server lists no model. Give --model.")


async def _sweep(
    url: str,
    api_key: str | None,
    timeout: float,
    workload: "Workload",
    loads: list[Load],
    count: int,
    seed: int,
    summaries: list[Summary],
) -> None:
    """Adds to `summaries` as it goes, so that an interruption keeps the loads that were finished."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    from cluster.bench.sender import http_sender

    columns = "{task.description}", BarColumn(30), MofNCompleteColumn(), TimeElapsedColumn()
    console, is_hidden = Console(stderr=True), not sys.stderr.isatty()
    async with http_sender(url, api_key, timeout) as send:
        if error := (await send(workload.posts(1, seed, run=-1)[0])).error:
            fail(f"The first request failed: {error}")
        with Progress(*columns, console=console, transient=True, refresh_per_second=1, disable=is_hidden) as progress:

            async def send_and_count(post: "Post") -> Outcome:
                outcome = await send(post)
                progress.advance(progress.task_ids[-1])
                return outcome

            for run, load in enumerate(loads):
                progress.add_task(str(load), total=count)
                outcomes = await drive(send_and_count, workload.posts(count, seed, run), load, seed)
                summaries.append(summarize(load, outcomes))


def _report(workload: "Workload", seed: int, runs: list[Summary], json_path: Path | None, plot: Path | None) -> None:
    from rich.console import Console

    from cluster.bench.table import summary_table

    prints_json = str(json_path) == "-"
    console = Console(stderr=prints_json, markup=False, highlight=False, emoji=False)
    console.print(summary_table(runs))
    if count := sum(each.succeeded for each in runs):
        prompt, cached, output = (
            sum(getattr(each, f"{kind}_tokens") for each in runs) / count for kind in ("prompt", "cached", "output")
        )
        console.print(f"\nMean tokens: {prompt:.0f} prompt ({cached:.0f} cached), {output:.0f} output. Seed {seed}.")
    document = msgspec.json.format(msgspec.json.encode({"workload": workload, "seed": seed, "runs": runs})) + b"\n"
    if prints_json:
        typer.echo(document, nl=False)
    elif json_path:
        json_path.write_bytes(document)
    if plot:
        from cluster.bench.plot import save_plot

        save_plot(runs, workload.model, plot)
