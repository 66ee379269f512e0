"""Runs a recorded list of kernels on a team of threads, in one compiled call.

Each thread takes the next task that is left. So a thread that starts late or loses its core between tasks holds no one
up, and between runs all but the caller's sleep.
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

# A run's progress has one cache line for each stage, with these words, and then one that says whether it is over.
_TAKEN, _DONE = 0, 8
_PROGRESS_BYTES = 64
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


class Program:
    """Stages that run one after another."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self._call = Call(_work, _Job(np.array([stage.words for stage in stages], np.int64), len(stages)))

    def join(self, progress: NDArray[np.uint8]) -> None:
        """Work on a run until it is over. The call releases the GIL."""
        self._call.function(self._call.job_address, progress.ctypes.data)


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self._runs: SimpleQueue[tuple[Program, NDArray[np.uint8]] | None] = SimpleQueue()
        self._helpers = [Thread(target=self._help, name="cownose-kernels", daemon=True) for _ in range(size - 1)]
        for helper in self._helpers:
            helper.start()

    def run(self, program: Program, max_threads: int | None = None) -> None:
        # A helper may still be looking at the last run's progress, so each run has its own.
        progress = np.zeros((len(program.stages) + 1) * _PROGRESS_BYTES, np.uint8)
        for _ in range(min(self.size, max_threads or self.size) - 1):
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
def _work(job: _Job, progress: int) -> None:
    is_over = progress + job.num_stages * _PROGRESS_BYTES
    for index in range(job.num_stages):
        stage, line = job.stages[index], progress + index * _PROGRESS_BYTES
        num_tasks = (_peek(stage[2]) + stage[3] - 1) // stage[3] * stage[4]
        # Counts change between runs, so one is trusted only if the run is seen to be going on afterwards.
        if _peek(is_over):
            return
        if not num_tasks:
            continue
        done, task = 0, _fetch_add(line + _TAKEN, 1)
        while task < num_tasks:
            _call(stage[0], stage[1], task)
            done, task = done + 1, _fetch_add(line + _TAKEN, 1)
        _fetch_add(line + _DONE, done)
        spins = 0
        while _peek(line + _DONE) < num_tasks:
            spins += 1
            if spins < _SPINS:
                _pause()
            else:
                _usleep(1)  # The thread waited for may have lost its core. This offers it ours.
    _fetch_add(is_over, 1)
