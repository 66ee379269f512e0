"""Shows summaries as a table, which for usual figures fits in 80 columns."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from cluster.bench.summary import Spread, Summary


def summary_table(summaries: Sequence[Summary]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for heading in "Load", "OK", "Failed", "Req/s", "Output\ntok/s", "", "First\ntoken ms", "Gap\nms", "Latency\nms":
        table.add_column(heading, justify="left" if heading == "Load" else "right", overflow="fold")
    for each in summaries:
        counts = str(each.load), str(each.succeeded), str(sum(each.errors.values()))
        rates = f"{each.requests_per_second:.2f}", f"{each.output_tokens_per_second:,.1f}"
        spreads = map(_percentiles, (each.first_token_ms, each.gap_ms, each.latency_ms))
        table.add_row(*counts, *rates, "p50\np90\np99", *spreads, end_section=each is not summaries[-1])
    return table


def _percentiles(spread: Spread | None) -> str:
    return "\n".join(f"{value:,.1f}" for value in (spread.p50, spread.p90, spread.p99)) if spread else "-"
