"""`cownose top`."""

import sys
import time
from collections import deque
from contextlib import suppress
from typing import Annotated

import httpx
import typer

from cluster.cli.remote import DEFAULT_URL, ApiKey, Url, describe, failing_in_one_line
from cownose import CownoseError
from cownose.calls import http_settings

_WINDOW_SECONDS = 10
_HISTORY = 60


def top(
    *,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", min=0.1, max=3600, help="Between readings.")] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one view and exit, as in a pipe.")] = False,
) -> None:
    """Watch a server's engines, queues and throughput. Ctrl-C leaves."""
    from rich.console import Console
    from rich.live import Live

    from cluster.cli.top_readings import Window, take_reading
    from cluster.cli.top_view import view

    with failing_in_one_line(url), httpx.Client(**http_settings(url, api_key, {"timeout": 5})) as http:
        readings = deque([take_reading(http)], maxlen=1 + max(1, round(_WINDOW_SECONDS / interval)))
        if once or not sys.stdout.isatty():
            time.sleep(interval)
            last = take_reading(http)
            return Console().print(view(last, Window(readings[0], last), [], None))
        throughputs: deque[float] = deque(maxlen=_HISTORY)
        problem = None
        with suppress(KeyboardInterrupt), Live(screen=True, auto_refresh=False) as screen:
            while True:
                screen.update(view(readings[-1], Window(readings[0], readings[-1]), throughputs, problem), refresh=True)
                time.sleep(interval)
                try:
                    reading = take_reading(http)
                except CownoseError as error:
                    problem = f"Last seen {time.monotonic() - readings[-1].time:.0f} s ago. {describe(error, url)}"
                    continue
                if problem:
                    readings.clear()
                else:
                    throughputs.append(Window(readings[-1], reading).rate("generated_tokens") or 0)
                readings.append(reading)
                problem = None
