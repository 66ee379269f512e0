from types import SimpleNamespace

import pytest
from rich.console import Console
from starlette.responses import Response

from cluster.cli.top_readings import Reading, Window, parse_metrics
from cluster.cli.top_view import view
from cluster.metrics import render
from cownose import EngineStatus
from engine_core.stats import EngineStats, GpuStats
from tests.cluster.cli.terminals import terminal


def reading(time, model="m", **stats):
    load = {"running": 3, "waiting": 4, "kv_blocks_used": 1, "kv_blocks_total": 4}
    engines = [EngineStatus(id=id_, model=model, node="node", pid=1, state="ready", **load) for id_ in stats]
    return Reading(time, engines, parse_metrics(render({model: SimpleNamespace(stats=lambda: stats)}).decode()))


def test_engines_that_come_and_go_make_no_spike():
    first = reading(0, stays=EngineStats(generated_tokens=100), goes=EngineStats(generated_tokens=900))
    window = Window(first, reading(2, stays=EngineStats(generated_tokens=160), comes=EngineStats(generated_tokens=500)))
    assert [window.rate("generated_tokens", engine) for engine in (None, "stays", "comes")] == [30, 30, 0]
    assert Window(first, first).rate("generated_tokens") is None


def test_percentiles_are_of_the_window_alone():
    stats = EngineStats()
    stats.queue_time.observe(100, 1000)
    first = reading(0, a=stats)
    stats.queue_time.observe(0.04, 10)
    window = Window(first, reading(1, a=stats))
    assert window.quantile("queue_seconds", 0.5) == pytest.approx(0.04)
    assert window.quantile("inter_token_seconds", 0.5) is None


def test_the_view_shows_the_load_and_takes_names_as_text():
    stats = EngineStats(generated_tokens=1234, prompt_tokens=200, cached_tokens=50, sheds=7, gpu=GpuStats(1, 2, 0.9))
    last = reading(1, "[red]\x1b[2J", a=stats)
    console = Console(width=80, color_system=None)
    with console.capture() as screen:
        console.print(view(last, Window(reading(0, a=EngineStats()), last), [0, 5], None))
    words = " ".join(screen.get().split())
    assert "1,234 output, 200 prompt (25% cached) ▁█" in words and "7 shed" in words
    assert "a [red]\\x1b[2J node ready 3 4 25% 1,234 90% 50%" in words


def test_it_outlasts_the_server(server):
    with terminal("top", "--url", server.url, "--interval", "0.1") as (process, type_):
        type_(b"", b"1 of 1 ready")
        server.fault = lambda path: Response("Gone", 502)
        type_(b"", b"Last seen")
        server.engines.running.add("one")
        server.fault = None
        type_(b"", b"1 running")
        type_(b"\x03", b"\x1b[?1049l")
        assert process.wait(30) == 0
