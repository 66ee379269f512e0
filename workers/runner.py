"""The executor: turns a step plan into a flat batch, runs the model, and has the sampler choose tokens."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from engine_core.executor import Chunk, ChunkResult, StepPlan
from engine_core.messages import NewRequest
from sampling.sampler import Sampler
from workers.batch import Batch
from workers.ops.interface import Activations, Ops

_SORT_STRIDE = 16


@dataclass(slots=True)
class _Row:
    request: NewRequest
    token_ids: list[int]
    block_ids: list[int] = field(default_factory=list)

    def scored_token_ids(self, chunk: Chunk) -> Sequence[int]:
        return self.request.prompt_token_ids[chunk.start + 1 : chunk.stop + 1] if chunk.scores_prompt else ()


class ModelRunner:
    max_steps_in_flight = 1

    def __init__(self, forward: Callable[[Batch], Activations], ops: Ops, batch: Batch, sampler: Sampler) -> None:
        self.step_overhead = ops.step_overhead
        self._ops = ops
        self._batch = batch
        self._sampler = sampler
        self._forward = ops.capture(forward, batch)
        self._rows: dict[int, _Row] = {}

    def takes_drafts(self, request: NewRequest) -> bool:
        return self._sampler.takes_drafts(request)

    def prepare(self, request: NewRequest) -> Future[Any] | None:
        return self._sampler.prepare(request)

    def submit(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        self._update_rows(plan)
        # Rows with a common prefix go side by side, so that attention reads its blocks once for them all.
        chunks = sorted(plan.chunks, key=lambda chunk: self._rows[chunk.row].block_ids[::_SORT_STRIDE])
        self._fill_batch(chunks)
        results = self._sample(self._forward(), chunks)
        return lambda: [results[chunk.row] for chunk in plan.chunks]

    def close(self) -> None:
        self._sampler.close()
        self._ops.close()

    def _update_rows(self, plan: StepPlan) -> None:
        for index in plan.released_rows:
            del self._rows[index]
            self._sampler.release(index)
        for admission in plan.admissions:
            self._rows[admission.row] = _Row(admission.request, list(admission.token_ids))
            self._sampler.admit(admission)
        for chunk in plan.chunks:
            if chunk.new_block_ids:
                block_ids = self._rows[chunk.row].block_ids
                start = len(block_ids)
                block_ids += chunk.new_block_ids
                self._batch.block_tables[chunk.row, start : len(block_ids)] = chunk.new_block_ids

    def _fill_batch(self, chunks: list[Chunk]) -> None:
        """The logits to sample from come first, and then those that score prompts."""
        token_ids: list[int] = []
        rows: list[int] = []
        positions: list[int] = []
        sampled: list[int] = []
        scored: list[int] = []
        for chunk in chunks:
            row, first, num_drafts = self._rows[chunk.row], len(token_ids), len(chunk.draft_token_ids)
            token_ids += row.token_ids[chunk.start : chunk.stop]
            token_ids += chunk.draft_token_ids
            rows += [chunk.row] * (len(token_ids) - first)
            positions += range(chunk.start, chunk.stop + num_drafts)
            if chunk.samples:
                sampled += range(len(token_ids) - 1 - num_drafts, len(token_ids))
            scored += range(first, first + len(row.scored_token_ids(chunk)))
        self._batch.fill(token_ids, rows, positions, sampled + scored)

    def _sample(self, logits: Tensor, chunks: list[Chunk]) -> dict[int, ChunkResult]:
        sampling = [chunk for chunk in chunks if chunk.samples]
        results = {chunk.row: ChunkResult() for chunk in chunks if not chunk.samples}
        for chunk, result in zip(sampling, self._sampler.sample(logits, sampling), strict=True):
            results[chunk.row] = result
            self._rows[chunk.row].token_ids += result.token_ids
        first = sum(1 + len(chunk.draft_token_ids) for chunk in sampling)
        for chunk in chunks:
            row = self._rows[chunk.row]
            if scored := row.scored_token_ids(chunk):
                count = row.request.sampling.prompt_logprobs or 0
                results[chunk.row].prompt_logprobs = self._sampler.score_prompt(logits[first:], scored, count)
                first += len(scored)
        return results
