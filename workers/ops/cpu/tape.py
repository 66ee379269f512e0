"""A forward pass while it is being recorded: its stages, and the buffers between them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine_core.trailing import Window
from workers.batch import Batch, Tokens
from workers.ops.cpu import matmul, runs
from workers.ops.cpu.bundles import Bundles, find_bundles, new_bundles
from workers.ops.cpu.rowwise import TOKENS_PER_TASK
from workers.ops.cpu.storage import RowBuffers, Rows
from workers.ops.cpu.threads import Program, Stage, Team


class Tape:
    def __init__(self, team: Team, buffers: RowBuffers) -> None:
        self.buffers = buffers
        self._team = team
        self._stages: list[Stage] = []
        self._parts: list[Callable[[], None]] = []
        self._found: dict[tuple[int, ...], Any] = {}
        """Groupings of tokens, each found once in a step for all the layers."""
        self._last_product: matmul.Product | None = None

    def add(self, kernel: Any, job: Any, count: NDArray[np.int32], per_task: int = 1, parts: int = 1) -> None:
        self._stages.append(Stage(kernel, job, count, per_task, parts))

    def add_rowwise(self, kernel: Any, job: Any, out: Rows, parts: int = 1) -> Rows:
        self.add(kernel, job, out.count, TOKENS_PER_TASK, parts)
        return out

    def add_product(self, job: matmul.Product, count: NDArray[np.int32], per_task: int) -> None:
        if self._last_product:
            matmul.link(self._last_product, job, self._team.size)
        self._last_product = job
        self.add(matmul.multiply, job, count, per_task, job.panels.per_matrix)

    def add_single(self, kernel: Any, job: Any) -> None:
        self.add(kernel, job, np.ones(1, np.int32))

    def add_callback(self, x: Rows, change: Callable[[Tensor], None]) -> None:
        """It ends a compiled call, since it is Python's to make."""
        count, values = x.count, x.data[:, : x.width]

        def call() -> None:
            if count[0]:
                change(changed := values[: count[0]].contiguous())
                values[: count[0]] = changed

        self._end_program()
        self._parts.append(call)

    def finish(self) -> list[Callable[[], None]]:
        self._end_program()
        return self._parts

    def runs(self, tokens: Tokens, keys: NDArray[np.int32], max_tokens: int, ignored_key: int = -1) -> runs.Runs:
        if (job := self._found.get(key := (id(keys), max_tokens))) is None:
            bounds, count = np.zeros((len(keys), 2), np.int32), np.zeros(1, np.int32)
            job = self._found[key] = runs.Runs(bounds, count, keys, tokens.count, max_tokens, ignored_key)
            self.add_single(runs.find_runs, job)
        return job

    def bundles(self, tokens: Tokens, batch: Batch, kind: Window | None, window: int, max_tokens: int) -> Bundles:
        block_tables = batch.tables_of(kind)
        if (job := self._found.get(key := (id(tokens), id(block_tables), window, max_tokens))) is None:
            job = self._found[key] = new_bundles(tokens, block_tables, window, max_tokens, kind is None)
            self.add_single(find_bundles, job)
        return job

    def _end_program(self) -> None:
        team, program, self._stages = self._team, Program(self._stages), []
        self._parts.append(lambda: team.run(program))
