"""The executor: turns a step plan into a flat batch, runs the model, and has the sampler choose tokens."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine_core.executor import Chunk, ChunkResult, StepPlan
from engine_core.messages import NewRequest, TokenLogprobs
from sampling.sampler import Drawing, Sampler
from sampling.transfer import upload
from workers.batch import Carried
from workers.loading import LoadedModel
from workers.parallel.group import Leader

_SORT_STRIDE = 16


@dataclass(slots=True)
class _Row:
    request: NewRequest
    token_ids: list[int]
    """Those that the host has read. One more may be on the device."""
    block_ids: list[int] = field(default_factory=list)
    last_turn: int = 0
    """Its place among the sampling chunks of the last step in which it had one."""

    def scored_token_ids(self, chunk: Chunk) -> Sequence[int]:
        return self.request.prompt_token_ids[chunk.start + 1 : chunk.stop + 1] if chunk.scores_prompt else ()


class ModelRunner:
    def __init__(self, model: LoadedModel, sampler: Sampler, max_steps_in_flight: int, leader: Leader | None) -> None:
        self.max_steps_in_flight = max_steps_in_flight
        self.step_overhead = model.ops.step_overhead
        self._model = model
        self._batch = model.batch
        self._sampler = sampler
        self._leader = leader
        self._rows: dict[int, _Row] = {}
        self._drawing: Drawing | None = None
        """The latest step's."""

    def takes_drafts(self, request: NewRequest) -> bool:
        return self._sampler.takes_drafts(request)

    def prepare(self, request: NewRequest) -> Future[Any] | None:
        return self._sampler.prepare(request)

    def submit(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        self._update_rows(plan)
        # Rows with a common prefix go side by side, so that attention reads its blocks once for them all.
        chunks = sorted(plan.chunks, key=lambda chunk: self._rows[chunk.row].block_ids[::_SORT_STRIDE])
        self._fill_batch(chunks)
        if self._leader:
            self._leader.send(self._batch)
        logits = self._model.forward()
        self._batch.changed_rows.clear()

        sampling = [chunk for chunk in chunks if chunk.samples]
        drawing = self._drawing = self._sampler.start(logits, sampling)
        prompt_logprobs = self._score_prompts(logits, chunks)
        # By the time of the wait, a later plan may have given these rows' numbers to others.
        rows = [self._rows[chunk.row] for chunk in sampling]
        for turn, row in enumerate(rows):
            row.last_turn = turn

        def wait() -> list[ChunkResult]:
            results = {chunk.row: ChunkResult() for chunk in chunks if not chunk.samples}
            for chunk, row, result in zip(sampling, rows, drawing.finish(), strict=True):
                results[chunk.row] = result
                row.token_ids += result.token_ids
            for index, logprobs in prompt_logprobs.items():
                results[index].prompt_logprobs = logprobs
            return [results[chunk.row] for chunk in plan.chunks]

        return wait

    def read_blocks(self, block_ids: Sequence[int]) -> bytes:
        """Their keys and values in every layer, as the steps submitted so far leave them."""
        ids = self._checked(block_ids)
        parts = [cache.index_select(0, ids).flatten(1).view(torch.uint8) for cache in self._model.caches]
        return torch.cat(parts, dim=1).cpu().numpy().tobytes()

    def write_blocks(self, block_ids: Sequence[int], data: bytes) -> None:
        """Store what `read_blocks` gave under the same fingerprint, after the steps submitted so far.

        The bytes are in the order of the blocks, so a part of them fills a part of the blocks.
        """
        ids, caches = self._checked(block_ids), self._model.caches
        sizes = [cache[0].nbytes for cache in caches]
        if len(data) != len(ids) * sum(sizes):
            raise ValueError(f"{len(ids)} blocks take {len(ids) * sum(sizes)} bytes, and {len(data)} were given.")
        if not data:
            return
        blocks = upload(np.frombuffer(bytearray(data), np.uint8).reshape(len(ids), sum(sizes)), ids.device)
        for cache, part in zip(caches, torch.split(blocks, sizes, dim=1), strict=True):
            cache.index_copy_(0, ids, part.view(cache.dtype).view(-1, *cache.shape[1:]))

    def close(self) -> None:
        self._sampler.close()
        self._model.ops.close()
        if self._leader:
            self._leader.close()

    def _checked(self, block_ids: Sequence[int]) -> Tensor:
        if self._leader:
            raise ValueError("A tensor-parallel engine cannot transfer blocks.")
        if not all(0 <= block_id < self._model.num_blocks for block_id in block_ids):
            raise ValueError(f"A block id is outside the pool of {self._model.num_blocks}.")
        return upload(np.array(block_ids, np.int64), self._model.caches[0].device)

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
                self._batch.changed_rows.add(chunk.row)

    def _fill_batch(self, chunks: list[Chunk]) -> None:
        """The logits to sample from come first, and then those that score prompts."""
        token_ids: list[int] = []
        rows: list[int] = []
        positions: list[int] = []
        sampled: list[int] = []
        scored: list[int] = []
        unread: dict[int, _Row] = {}
        for chunk in chunks:
            row, first, num_drafts = self._rows[chunk.row], len(token_ids), len(chunk.draft_token_ids)
            token_ids += row.token_ids[chunk.start : chunk.stop]
            if chunk.stop > len(row.token_ids):
                unread[len(token_ids)] = row
                token_ids.append(0)
            token_ids += chunk.draft_token_ids
            rows += [chunk.row] * (len(token_ids) - first)
            positions += range(chunk.start, chunk.stop + num_drafts)
            if chunk.samples:
                sampled += range(len(token_ids) - 1 - num_drafts, len(token_ids))
            scored += range(first, first + len(row.scored_token_ids(chunk)))
        self._batch.fill(token_ids, rows, positions, sampled + scored)
        self._batch.carried = self._carry(unread) if unread else None

    def _carry(self, unread: dict[int, _Row]) -> Carried | None:
        """`unread` has the rows whose last token the step in flight draws, by its place among the inputs."""
        drawing = self._drawing
        assert drawing
        places = {target: drawing.place(row.last_turn) for target, row in unread.items()}
        sources = {target: place for target, place in places.items() if place is not None}
        if drawing.token_ids is None or not sources:
            return None
        return Carried(drawing.token_ids, list(sources.values()), list(sources))

    def _score_prompts(self, logits: Tensor, chunks: list[Chunk]) -> dict[int, list[TokenLogprobs]]:
        first, logprobs = sum(1 + len(chunk.draft_token_ids) for chunk in chunks if chunk.samples), {}
        for chunk in chunks:
            row = self._rows[chunk.row]
            if scored := row.scored_token_ids(chunk):
                count = row.request.sampling.prompt_logprobs or 0
                logprobs[chunk.row] = self._sampler.score_prompt(logits[first:], scored, count)
                first += len(scored)
        return logprobs
