"""The executor: turns a step plan into a flat batch, runs the model, and has the sampler choose tokens."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine_core.executor import Admission, Chunk, ChunkResult, StepPlan
from engine_core.messages import Failure, NewRequest
from sampling.sampler import Drawing, Sampler
from sampling.transfer import upload
from workers.adapters import LoadedAdapter
from workers.batch import Carried
from workers.loading import LoadedModel
from workers.parallel.group import Leader
from workers.preparation import Prepared, prepare
from workers.warming import Warmer

_SORT_STRIDE = 16
_NOT_A_NUMBER = Failure("nan", "The vector holds a NaN or an infinity.")


@dataclass(slots=True)
class _Row:
    request: NewRequest
    token_ids: list[int]
    """Those that the host has read. One more may be on the device."""
    adapter: LoadedAdapter | None
    pooled: Tensor | float = 0.0
    """The sum of its vectors so far."""
    block_ids: list[int] = field(default_factory=list)
    last_turn: int = 0
    """Its place among the sampling chunks of the last step in which it had one."""

    def neighbourhood(self) -> tuple[int, list[int]]:
        """Sorts rows so that an adapter, or a prefix's blocks, are read once for all that share them."""
        return self.adapter.slot if self.adapter else 0, self.block_ids[::_SORT_STRIDE]


class ModelRunner:
    def __init__(self, model: LoadedModel, sampler: Sampler, max_steps_in_flight: int, leader: Leader | None) -> None:
        self.max_steps_in_flight = max_steps_in_flight
        self.step_overhead = model.ops.step_overhead
        self.model = model
        self._batch = model.batch
        self._sampler = sampler
        self._leader = leader
        self._rows: dict[int, _Row] = {}
        self._warmer = Warmer(model.caches)
        self._drawing: Drawing | None = None
        """The latest step's."""

    def takes_drafts(self, request: NewRequest) -> bool:
        return self._sampler.takes_drafts(request)

    def prepare(self, request: NewRequest) -> Future[Any] | None:
        return prepare(request, self.model, self._sampler)

    def submit(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        self._update_rows(plan)
        chunks = sorted(plan.chunks, key=lambda chunk: self._rows[chunk.row].neighbourhood())
        self._fill_batch(chunks)
        if self._leader:
            self._leader.send(self._batch)
        logits = self.model.forward()
        self._batch.changed_rows.clear()

        sampling = [chunk for chunk in chunks if chunk.samples]
        drawing = self._drawing = self._sampler.start(logits, sampling)
        results = self._read_unsampled(logits, chunks)
        # By the time of the wait, a later plan may have given these rows' numbers to others.
        rows = [self._rows[chunk.row] for chunk in sampling]
        for turn, row in enumerate(rows):
            row.last_turn = turn

        def wait() -> list[ChunkResult]:
            for chunk, row, result in zip(sampling, rows, drawing.finish(), strict=True):
                if chunk.scores_prompt:
                    scored = results[chunk.row]
                    result.prompt_logprobs, result.failure = scored.prompt_logprobs, scored.failure or result.failure
                results[chunk.row] = result
                row.token_ids += result.token_ids
            return [results[chunk.row] for chunk in plan.chunks]

        return wait

    def use_idle_time(self) -> bool:
        return self._warmer.touch_some()

    def read_blocks(self, block_ids: Sequence[int]) -> bytes:
        """Their keys and values in every layer, as the steps submitted so far leave them."""
        ids = self._checked(block_ids)
        parts = [cache.index_select(0, ids).flatten(1).view(torch.uint8) for cache in self.model.caches]
        return torch.cat(parts, dim=1).cpu().numpy().tobytes()

    def write_blocks(self, block_ids: Sequence[int], data: bytes) -> None:
        """Store what `read_blocks` gave under the same fingerprint, after the steps submitted so far.

        The bytes are in the order of the blocks, so a part of them fills a part of the blocks.
        """
        ids, caches = self._checked(block_ids), self.model.caches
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
        self.model.adapters.close()
        self.model.ops.close()
        if self._leader:
            self._leader.close()

    def _checked(self, block_ids: Sequence[int]) -> Tensor:
        if self._leader:
            raise ValueError("A tensor-parallel engine cannot transfer blocks.")
        if not all(0 <= block_id < self.model.num_blocks for block_id in block_ids):
            raise ValueError(f"A block id is outside the pool of {self.model.num_blocks}.")
        return upload(np.array(block_ids, np.int64), self.model.caches[0].device)

    def _update_rows(self, plan: StepPlan) -> None:
        for index in plan.released_rows:
            del self._rows[index]
            if not self.model.pooler:
                self._sampler.release(index)
        for admission in plan.admissions:
            grammar, adapter = admission.prepared or Prepared()
            self._rows[admission.row] = _Row(admission.request, list(admission.token_ids), adapter)
            if not self.model.pooler:
                self._sampler.admit(Admission(admission.row, admission.request, admission.token_ids, grammar))
        batch = self._batch
        for chunk in plan.chunks:
            if chunk.new_block_ids:
                block_ids = self._rows[chunk.row].block_ids
                start = len(block_ids)
                block_ids += chunk.new_block_ids
                self._warmer.num_used = max(self._warmer.num_used, max(chunk.new_block_ids) + 1)
                batch.block_tables[chunk.row, start : len(block_ids)] = chunk.new_block_ids
                batch.changed_rows.add(chunk.row)
            for tables, entries in zip(batch.trailing_tables.values(), chunk.trailing_block_ids, strict=True):
                if entries:
                    tables[chunk.row, list(entries)] = list(entries.values())
                    batch.changed_rows.add(chunk.row)

    def _fill_batch(self, chunks: list[Chunk]) -> None:
        """The outputs to sample from come first, and then those that score prompts or are pooled."""
        token_ids: list[int] = []
        rows: list[int] = []
        positions: list[int] = []
        sampled: list[int] = []
        others: list[int] = []
        firsts: list[int] = []
        unread: dict[int, _Row] = {}
        for chunk in chunks:
            row, first, num_drafts = self._rows[chunk.row], len(token_ids), len(chunk.draft_token_ids)
            firsts.append(first)
            token_ids += row.token_ids[chunk.start : chunk.stop]
            if chunk.stop > len(row.token_ids):
                unread[len(token_ids)] = row
                token_ids.append(0)
            token_ids += chunk.draft_token_ids
            rows += [chunk.row] * (len(token_ids) - first)
            positions += range(chunk.start, chunk.stop + num_drafts)
            if chunk.samples:
                sampled += range(len(token_ids) - 1 - num_drafts, len(token_ids))
            if wanted := self._unsampled_outputs(row, chunk):
                others += range(first + wanted.start - chunk.start, first + wanted.stop - chunk.start)
        self._fill_extras(chunks, [*firsts, len(token_ids)])
        self._batch.fill(token_ids, rows, positions, sampled + others)
        self._batch.carried = self._carry(unread) if unread else None

    def _unsampled_outputs(self, row: _Row, chunk: Chunk) -> range:
        """The positions whose vectors are pooled, or whose logits score the prompt's next token."""
        length = len(row.request.prompt_token_ids)
        if self.model.pooler:
            return self.model.pooler.positions(chunk.start, chunk.stop, length)
        return range(chunk.start, min(chunk.stop, length - 1) if chunk.scores_prompt else 0)

    def _fill_extras(self, chunks: list[Chunk], bounds: list[int]) -> None:
        """The inputs' arrays that only some models and requests use. Chunk i has the inputs from `bounds[i]` on."""
        batch, model, rows = self._batch, self.model, [self._rows[chunk.row] for chunk in chunks]
        batch.inputs.adapters.fill(0)
        for chunk, row, first, stop in zip(chunks, rows, bounds, bounds[1:], strict=False):
            if row.adapter:
                batch.inputs.adapters[first:stop] = row.adapter.slot
            if model.pooler or batch.trailing_tables:
                batch.ends.positions[first:stop] = chunk.stop - 1
            if pooling := row.request.pooling:
                batch.segments[first:stop] = 0
                batch.segments[first + (pooling.second_segment or stop) : stop] = 1
        if model.images:
            model.images.feed(batch, zip(bounds, chunks, (row.request for row in rows), strict=False))

    def _carry(self, unread: dict[int, _Row]) -> Carried | None:
        """`unread` has the rows whose last token the step in flight draws, by its place among the inputs."""
        drawing = self._drawing
        assert drawing
        places = {target: drawing.place(row.last_turn) for target, row in unread.items()}
        sources = {target: place for target, place in places.items() if place is not None}
        if drawing.token_ids is None or not sources:
            return None
        return Carried(drawing.token_ids, list(sources.values()), list(sources))

    def _read_unsampled(self, outputs: Tensor, chunks: list[Chunk]) -> dict[int, ChunkResult]:
        """By row, with prompt logprobs or a pooled vector."""
        first = sum(1 + len(chunk.draft_token_ids) for chunk in chunks if chunk.samples)
        results: dict[int, ChunkResult] = {}
        for chunk in chunks:
            if chunk.samples and not chunk.scores_prompt:
                continue
            row, result = self._rows[chunk.row], results.setdefault(chunk.row, ChunkResult())
            prompt, wanted = row.request.prompt_token_ids, self._unsampled_outputs(row, chunk)
            own, first = outputs[first : first + len(wanted)], first + len(wanted)
            if self.model.pooler is None:
                count = row.request.sampling.prompt_logprobs or 0
                following = prompt[wanted.start + 1 : wanted.start + 1 + len(wanted)]
                results[chunk.row] = self._sampler.score_prompt(own, following, count)
                continue
            row.pooled = own.sum(dim=0, dtype=torch.float32) + row.pooled
            if chunk.stop == len(prompt):
                result.vector = self.model.pooler.finish(row.pooled, len(prompt))
                result.failure = None if np.isfinite(np.frombuffer(result.vector, "<f4")).all() else _NOT_A_NUMBER
        return results
