"""The team of threads that runs the CPU kernels."""

from contextlib import closing
from typing import NamedTuple

import numpy as np
import pytest

from workers.ops.cpu.compiler import native
from workers.ops.cpu.threads import Program, Stage, Team
from workers.ops.cpu.views import View


class Step(NamedTuple):
    out: View
    before: View
    count: View


@native
def add_one_more_than_the_mirror(job, task):
    job.out[task] += job.before[job.count[0] - 1 - task] + 1


def chain(num_stages, count):
    """Row i ends as all i, if each task runs once, and only after the whole stage before it."""
    rows = np.zeros((num_stages + 1, 40), np.int64)
    jobs = [Step(rows[index + 1], rows[index], count) for index in range(num_stages)]
    return rows, Program([Stage(add_one_more_than_the_mirror, job, count) for job in jobs])


@pytest.mark.parametrize("num_threads", [1, 2, 5])
def test_each_task_runs_once_and_stages_run_in_order(num_threads):
    rows, program = chain(300, count := np.zeros(1, np.int32))
    with closing(Team(num_threads)) as team:
        for size in [*range(41), *range(41)]:
            rows[:], count[0] = 0, size
            team.run(program)
            assert (rows == np.arange(301)[:, None] * (np.arange(40) < size)).all()


def test_threads_that_never_come_hold_no_one_up():
    rows, program = chain(3, np.array([40], np.int32))
    program.join(program.new_run(8))
    assert (rows[-1] == 3).all()
