"""The lines of the report."""

from typing import NamedTuple


class Line(NamedTuple):
    name: str
    result: str
    target: str = ""
    passed: bool | None = None
    """None for a figure that has no target."""


def at_most(name: str, value: float, limit: float) -> Line:
    return Line(name, f"{value:.3g}", f"at most {limit:.3g}", value <= limit)


def at_least(name: str, value: float, limit: float | None) -> Line:
    result = f"{value:,.2f}"
    return Line(name, result) if limit is None else Line(name, result, f"at least {limit:,g}", value >= limit)


def render(lines: list[Line]) -> str:
    verdicts = {True: "ok", False: "FAILED", None: ""}
    rows = [("Check", "Result", "Target", ""), *((*line[:3], verdicts[line.passed]) for line in lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
