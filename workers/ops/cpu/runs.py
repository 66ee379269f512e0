"""Finds runs of adjacent tokens that have something in common, such as their row or their adapter."""

from typing import NamedTuple

from workers.ops.cpu.compiler import native
from workers.ops.cpu.views import View


class Runs(NamedTuple):
    bounds: View
    """[run, first token or the one after its last]"""
    num_runs: View
    keys: View
    num_tokens: View
    max_tokens: int
    ignored_key: int


@native
def find_runs(job: Runs, _task: int) -> None:
    count = first = 0
    for stop in range(1, job.num_tokens[0] + 1):
        if stop == job.num_tokens[0] or stop - first == job.max_tokens or job.keys[stop] != job.keys[first]:
            job.bounds[count, 0], job.bounds[count, 1] = first, stop
            count += job.keys[first] != job.ignored_key
            first = stop
    job.num_runs[0] = count
