"""Lays out what `cownose top` shows. Every string from the server goes in as `Text`, which is never markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from cluster.cli.terminal import one_line
from cluster.cli.top_readings import Reading, Series, Window

_BARS = "▁▂▃▄▅▆▇█"
_TIMES = {"First token": "time_to_first_token_seconds", "Gap": "inter_token_seconds", "Queue": "queue_seconds"}
_EVENTS = {"preemptions": "preempted", "replays": "replayed", "sheds": "shed", "missed_deadlines": "timed out"}


def view(last: Reading, window: Window, throughputs: Sequence[float], problem: str | None) -> Group:
    engines = last.engines
    ready = sum(engine.state == "ready" for engine in engines)
    running, waiting = sum(engine.running for engine in engines), sum(engine.waiting for engine in engines)
    output, prompt, finished = map(window.rate, ("generated_tokens", "prompt_tokens", "finished_requests"))
    cached = _share(window.increase("cached_tokens"), window.increase("prompt_tokens"))
    rows = {
        "Engines": f"{ready} of {len(engines)} ready",
        "Requests": f"{running:,} running, {waiting:,} waiting, {_number(finished, 1)} ended/s",
        "Tokens/s": f"{_number(output)} output, {_number(prompt)} prompt ({cached} cached)",
        "": _sparkline(throughputs),
        **{label: _percentiles(window, histogram) for label, histogram in _TIMES.items()},
        "In all": ", ".join(f"{_total(last, counter):,.0f} {word}" for counter, word in _EVENTS.items()),
    }
    summary = Table.grid(padding=(0, 2))
    for label, value in rows.items():
        if value:
            summary.add_row(Text(label, "bold"), Text(value, no_wrap=True))
    warning = [Text(one_line(problem), "bold red")] if problem else []
    return Group(*warning, summary, "", _engine_table(last, window))


def _engine_table(last: Reading, window: Window) -> Table:
    has_gpus = any(series.name == "gpu_utilization_ratio" for series in last.values)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for heading in "Engine", "Model", "Node", "State":
        table.add_column(heading)
    for heading in "Run", "Wait", "KV", "Tok/s", *(("GPU", "Mem") if has_gpus else ()):
        table.add_column(heading, justify="right", no_wrap=True)
    for engine in sorted(last.engines, key=lambda engine: (engine.model, engine.id)):
        names = engine.id, engine.model.rstrip("/").rpartition("/")[2], engine.node, engine.state
        cells = [*map(one_line, names), f"{engine.running:,}", f"{engine.waiting:,}"]
        cells += (
            _share(engine.kv_blocks_used, engine.kv_blocks_total),
            _number(window.rate("generated_tokens", engine.id)),
        )
        if has_gpus:
            busy, used, capacity = (
                last.values.get(Series(f"gpu_{name}", engine.id))
                for name in ("utilization_ratio", "memory_used_bytes", "memory_capacity_bytes")
            )
            cells += _share(busy, 1), _share(used, capacity)
        table.add_row(*(Text(cell, no_wrap=True) for cell in cells), style="" if engine.state == "ready" else "yellow")
    return table


def _percentiles(window: Window, histogram: str) -> str:
    median, tail = window.quantile(histogram, 0.5), window.quantile(histogram, 0.99)
    return "-" if median is None or tail is None else f"p50 {1000 * median:,.0f} ms, p99 {1000 * tail:,.0f} ms"


def _total(reading: Reading, counter: str) -> float:
    return sum(value for series, value in reading.values.items() if series.name == f"{counter}_total")


def _sparkline(values: Sequence[float]) -> str:
    peak = max(values, default=0) or 1
    return "".join(_BARS[round(value / peak * (len(_BARS) - 1))] for value in values)


def _share(part: float | None, whole: float | None) -> str:
    return f"{part / whole:.0%}" if part is not None and whole else "-"


def _number(value: float | None, digits: int = 0) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"
