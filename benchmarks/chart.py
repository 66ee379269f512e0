"""Draws docs/performance.png from the table below it in docs/performance.md: `python -m benchmarks.chart`."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
SERVERS = {"Cownose": "#0b6e99", "vLLM": "#e0a030", "OpenVINO GenAI": "#8a8f98", "llama.cpp": "#b9bec6"}


def read_table() -> list[dict[str, str]]:
    lines = itertools.dropwhile(lambda line: not line.startswith("| SmolLM2 |"), PAGE.read_text().splitlines())
    table = itertools.takewhile(lambda line: line.startswith("|"), lines)
    header, _, *rows = ([cell.strip(" *`") for cell in line.strip("|").split("|")] for line in table)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows, figure = read_table(), Figure(figsize=(11, 4.6), layout="constrained")
    for axes, row in zip(figure.subplots(2, len(rows) // 2).flat, rows, strict=True):
        names = [name for name in SERVERS if row[name]]
        bars = axes.barh(names, [float(row[name]) for name in names], color=[SERVERS[name] for name in names])
        axes.bar_label(bars, padding=2)
        axes.set(title=f"{row['SmolLM2']}, {row['Workload']}", xticks=[], ylim=(len(SERVERS) - 0.5, -0.5))
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Output tokens per second, on two Zen 3 cores")
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    main()
