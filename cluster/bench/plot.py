"""Draws latency against throughput, with a point for each load."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cluster.bench.summary import Summary

_PANELS = {"first_token_ms": "Time to first token", "gap_ms": "Gap between tokens", "latency_ms": "Whole request"}


def save_plot(summaries: Sequence[Summary], title: str, path: Path) -> None:
    """The path's suffix chooses the format."""
    figure = Figure(figsize=(13, 4.2), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (name, heading) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        _draw(axes, [each for each in summaries if getattr(each, name)], name)
        axes.set(title=heading, xlabel="Output tokens/s", ylabel="ms")
    figure.savefig(path)


def _draw(axes: Axes, summaries: list[Summary], name: str) -> None:
    throughputs = [each.output_tokens_per_second for each in summaries]
    medians, tails = ([getattr(getattr(each, name), rank) for each in summaries] for rank in ("p50", "p99"))
    axes.plot(throughputs, tails, "s--", color="#d55e00", label="p99", markersize=4)
    axes.plot(throughputs, medians, "o-", color="#0072b2", label="p50", markersize=5)
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for each, point in zip(summaries, zip(throughputs, tails, strict=True), strict=True):
        label = f"{each.load} ({sum(each.errors.values())} failed)" if each.errors else str(each.load)
        axes.annotate(label, point, xytext=(-4, 5), textcoords="offset points", ha="right", fontsize=8, bbox=backing)
    axes.set_xlim(0, 1.08 * max(throughputs, default=0) or 1)
    axes.set_ylim(0, 1.15 * max(tails, default=0) or 1)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
