"""Runs a recorded list of kernels on a team of threads, in one compiled call.

Each thread has a share of successive tasks, since memory is fastest in long streams, and then takes what is left of the
others' shares. So a thread that starts late or loses its core between tasks holds no one up. Between runs, all but the
caller's sleep.
"""

import platform
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from workers.ops.cpu.compiler import Call, native
from workers.ops.cpu.vectors import call_llvm
from workers.ops.cpu.views import I32, I64, View, intrinsic

# A run's progress is rows of int32. The first has the words at these offsets, the second each stage's tasks done, and
# each further one each stage's tasks taken from one share.
_NUM_SHARES, _NUM_JOINED, _IS_OVER = 0, 4, 8
_LINE_WORDS = 16
_SPINS = 4000
_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


class Stage:
    """A kernel with `ceil(count[0] / per_task) * parts` tasks. An earlier stage may set `count`, once in a run."""

    def __init__(
        self, kernel: Callable[[Any, int], None], job: Any, count: NDArray[np.int32], per_task: int = 1, parts: int = 1
    ) -> None:
        self.call, self.count = Call(kernel, job), count
        self.words = (self.call.address, self.call.job_address, count.ctypes.data, per_task, parts)


class _Job(NamedTuple):
    stages: View
    num_stages: int
    row_bytes: int


class Program:
    """Stages that run one after another."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self._row_words = len(stages) + _LINE_WORDS
        words = np.array([stage.words for stage in stages], np.int64)
        self._call = Call(_work, _Job(words, len(stages), 4 * self._row_words))

    def new_run(self, num_threads: int) -> NDArray[np.int32]:
        """A helper may still be looking at the last run's progress, so each run has its own."""
        progress = np.zeros((2 + num_threads, self._row_words), np.int32)
        progress[0, _NUM_SHARES] = num_threads
        return progress

    def join(self, progress: NDArray[np.int32]) -> None:
        """Work on a run until it is over. The call releases the GIL."""
        self._call.function(self._call.job_address, progress.ctypes.data)


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self._runs: SimpleQueue[tuple[Program, NDArray[np.int32]] | None] = SimpleQueue()
        self._helpers = [Thread(target=self._help, name="cownose-kernels", daemon=True) for _ in range(size - 1)]
        for helper in self._helpers:
            helper.start()

    def run(self, program: Program, max_threads: int | None = None) -> None:
        num_threads = min(self.size, max_threads or self.size)
        progress = program.new_run(num_threads)
        for _ in range(num_threads - 1):
            self._runs.put((program, progress))
        program.join(progress)

    def close(self) -> None:
        for _ in self._helpers:
            self._runs.put(None)
        for helper in self._helpers:
            helper.join()

    def _help(self) -> None:
        for program, progress in iter(self._runs.get, None):
            program.join(progress)


@intrinsic
def _fetch_add(_typing: Any, place: Any, amount: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], I32.as_pointer()), args[1], "seq_cst")

    return types.int32(types.int64, types.int32), emit


@intrinsic
def _peek(_typing: Any, place: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], I32.as_pointer()), "seq_cst", 4)

    return types.int32(types.int64), emit


@intrinsic
def _pause(_typing: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        if platform.machine() == "x86_64":
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def _call(_typing: Any, function: Any, job: Any, task: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64, I64]).as_pointer()), args[1:])

    return types.void(types.int64, types.int64, types.int64), emit


@native
def share_start(num_tasks: int, share: int, num_shares: int) -> int:
    return (num_tasks * share + num_shares - 1) // num_shares


@native
def _work(job: _Job, progress: int) -> None:
    num_shares, own = _peek(progress + _NUM_SHARES), _fetch_add(progress + _NUM_JOINED, 1)
    for index in range(job.num_stages):
        stage, done = job.stages[index], progress + job.row_bytes + 4 * index
        num_tasks = (_peek(stage[2]) + stage[3] - 1) // stage[3] * stage[4]
        # Counts change between runs, so one is trusted only if the run is seen to be going on afterwards.
        if _peek(progress + _IS_OVER):
            return
        for turn in range(num_shares):
            if _peek(done) == num_tasks:
                break
            share = (own + turn) % num_shares
            start, stop = share_start(num_tasks, share, num_shares), share_start(num_tasks, share + 1, num_shares)
            taken, count = done + (1 + share) * job.row_bytes, 0
            task = start + _fetch_add(taken, 1) if start + _peek(taken) < stop else stop
            while task < stop:
                _call(stage[0], stage[1], task)
                count, task = count + 1, start + _fetch_add(taken, 1)
            if count:
                _fetch_add(done, count)
        _wait(done, num_tasks)
    _fetch_add(progress + _IS_OVER, 1)


@native
def _wait(counter: int, goal: int) -> None:
    spins = 0
    while _peek(counter) < goal:
        spins += 1
        if spins < _SPINS:
            _pause()
        else:
            _usleep(1)  # The thread waited for may have lost its core. This offers it ours.
