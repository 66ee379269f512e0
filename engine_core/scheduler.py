"""Spends each step's token budget on the gaps between tokens known and tokens computed, best priority first."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil, inf

from engine_core.blocks import BlockPool, blocks_for
from engine_core.config import BLOCK_SIZE, EngineConfig
from engine_core.executor import Admission, Chunk, StepPlan
from engine_core.request import Request, Status
from engine_core.stats import EngineStats
from engine_core.trailing import TrailingCache, TrailingKind
from engine_core.waiting import WaitingQueue

_CROWD = 16


@dataclass(frozen=True, kw_only=True)
class ModelNeeds:
    """What a model asks of the scheduler beyond the blocks of full attention."""

    trailing_caches: tuple[tuple[TrailingKind, int], ...] = ()
    """Each kind, with the size of its pool."""
    whole_prompts: bool = False
    """Tokens see those after them, so a prompt cannot be split. The budget must hold the longest."""
    images_per_step: int = 1
    doubling_context: float = inf
    """The context at which a token takes twice the arithmetic of the first."""


@dataclass(slots=True)
class Step:
    budget: int
    """Tokens not spent yet."""
    image_budget: int
    plan: StepPlan = field(default_factory=StepPlan)
    requests: list[tuple[Request, int]] = field(default_factory=list)
    """For each chunk, its request and that request's preemptions so far: one more makes the chunk's result void."""
    num_prefill_tokens: int = 0
    """In chunks of more than one token."""


class Scheduler:
    """Requests take turns from best to worst, and victims come only from those whose turn is still to come.

    So nothing planned is ever undone, and a block can be offered to others as soon as its computation is planned.
    """

    def __init__(
        self, config: EngineConfig, pool: BlockPool, needs: ModelNeeds, stats: EngineStats, clock: Callable[[], float]
    ) -> None:
        self.waiting = WaitingQueue()
        self.running: dict[int, Request] = {}
        """By row."""
        self._config = config
        self._pool = pool
        self._needs = needs
        self._stats = stats
        self._clock = clock
        self._trailing = [TrailingCache(kind, size) for kind, size in needs.trailing_caches]
        self._keeps_drafts = not any(cache.is_recurrent for cache in self._trailing)
        self._free_rows = list(reversed(range(config.max_num_seqs)))
        self._released_rows: list[int] = []

    def schedule(self, solo: Request | None = None) -> Step | None:
        """Plan a step for the suspect `solo` alone, or else for those that are not suspects."""
        for cache in self._trailing:
            cache.begin_step()
        step = Step(self._config.max_num_batched_tokens, self._needs.images_per_step)
        behind = sorted(self.running.values(), key=_turn, reverse=True)
        newcomer = self.waiting.best()
        while step.budget:
            if newcomer and (not behind or newcomer.spec.priority < behind[-1].spec.priority):
                is_admitted = _takes_part(newcomer, solo) and self._admit(newcomer, behind, step)
                # No one passes a request that does not fit, or it could wait for ever.
                newcomer = self.waiting.best() if is_admitted else None
            elif behind:
                num_running = len(self.running)
                if _takes_part(request := behind.pop(), solo):
                    self._continue(request, behind, step)
                if len(self.running) < num_running:
                    newcomer = None  # Memory is short.
            else:
                break
        if not step.requests:
            return None
        self._add_drafts(step)
        for (request, _), chunk in zip(step.requests, step.plan.chunks, strict=True):
            chunk.new_block_ids = request.block_ids[request.num_sent_blocks :]
            request.num_sent_blocks = len(request.block_ids)
            if self._trailing:
                chunk.trailing_block_ids = [cache.take_unsent(request) for cache in self._trailing]
        step.plan.released_rows, self._released_rows = self._released_rows, []
        return step

    def settle(self, request: Request, num_accepted_drafts: int) -> None:
        """Take note of the tokens that a step has added to the request."""
        if self._keeps_drafts:
            request.num_computed_tokens += num_accepted_drafts
        self._publish_blocks(request)

    def release(self, request: Request) -> None:
        """Take back a running request's blocks and row. Steps run in order, so one in flight comes to no harm."""
        self._pool.release(request.block_ids)
        for cache in self._trailing:
            cache.release(request)
        del self.running[request.row]
        self._free_rows.append(request.row)
        self._released_rows.append(request.row)
        request.forget_progress()

    def _admit(self, request: Request, behind: list[Request], step: Step) -> bool:
        """Give a waiting request a row and blocks for all its tokens, preempting only if that makes it fit."""
        if not (self._free_rows or behind) or (self._needs.whole_prompts and len(request.token_ids) > step.budget):
            return False
        hashes = request.reusable_hashes
        hits = self._pool.find(hashes)
        request.num_known_blocks = len(hits)
        while not all(cache.can_resume(hashes, len(hits)) for cache in self._trailing):
            hits.pop()
        if any(cache.must_wait(hashes, len(hits)) for cache in self._trailing):
            return False
        num_new = blocks_for(len(request.token_ids)) - len(hits)
        victims = sorted(behind, key=lambda victim: victim.rank, reverse=True)
        rooms = enumerate(self._pool.room(hits, (victim.block_ids for victim in victims)))
        num_victims = next((count for count, room in rooms if room >= num_new and (count or self._free_rows)), None)
        if num_victims is None:
            return False
        self.waiting.serve(request)
        for victim in victims[:num_victims]:
            behind.remove(victim)
            self._preempt(victim)
        self._start(request, hits, step)
        return True

    def _start(self, request: Request, hits: list[int], step: Step) -> None:
        self._pool.share(hits)
        request.block_ids = hits + self._pool.take(blocks_for(len(request.token_ids)) - len(hits))
        for cache in self._trailing:
            cache.admit(request, len(hits))
        request.num_published_blocks = len(hits)
        request.num_computed_tokens = len(hits) * BLOCK_SIZE
        now = self._clock()
        if not request.has_started:
            self._stats.queue_time.observe(now - request.submitted_at)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = min(request.num_computed_tokens, len(request.spec.prompt_token_ids))
        request.row = self._free_rows.pop()
        request.status = Status.RUNNING
        request.record("scheduled", now)
        self.running[request.row] = request
        step.plan.admissions.append(Admission(request.row, request.spec, list(request.token_ids), request.prepared))
        self._add_chunk(request, step)

    def _continue(self, request: Request, behind: list[Request], step: Step) -> None:
        # Drafts follow the last token, so a request that is drafting lets its step in flight end first.
        is_held = request.num_placeholders and (request.draft_token_ids or not request.room)
        if is_held or not request.num_pending_tokens:
            return
        if request.num_computed_tokens + request.num_pending_tokens > len(request.block_ids) * BLOCK_SIZE:
            while not self._pool.num_free:
                victim = max([request, *behind], key=lambda victim: victim.rank)
                self._preempt(victim)
                if victim is request:
                    return
                behind.remove(victim)
            request.block_ids += self._pool.take(1)
        self._add_chunk(request, step)

    def _preempt(self, request: Request) -> None:
        self.release(request)
        request.status = Status.PREEMPTED
        request.num_preemptions += 1
        self._stats.preemptions += 1
        request.record("preempted", self._clock())
        self.waiting.push(request)

    def _add_chunk(self, request: Request, step: Step) -> None:
        start, pending = request.num_computed_tokens, request.num_pending_tokens
        # The more that wait for the step's end, the more of their true cost a prompt's later tokens count for.
        surcharge = min(1, start / self._needs.doubling_context) * min(1, len(step.requests) / _CROWD)
        cost = 1 + surcharge if pending > 1 else 1
        count = min(pending, ceil(step.budget / cost))
        step.budget = max(0, step.budget - ceil(count * cost))
        for image in request.spec.images:
            if image.offset < start + count and start < image.offset + image.length:
                if not step.image_budget:
                    count, step.budget = max(0, image.offset - start), 0
                    break
                step.image_budget -= 1
        if not count:
            return
        if count > 1:
            step.num_prefill_tokens += count
        samples = count == pending and request.room > 0
        step.plan.chunks.append(Chunk(request.row, start, start + count, (), samples, (), request.scores_prompt))
        step.requests.append((request, request.num_preemptions))
        for cache in self._trailing:
            cache.extend(request, start, start + count)
        request.num_computed_tokens += count
        request.num_placeholders += samples
        self.waiting.charge(request.spec.tenant, count)
        self._publish_blocks(request)

    def _publish_blocks(self, request: Request) -> None:
        """Offer the request's newly computed full blocks to the prefix cache."""
        hashes = request.hasher.hashes
        count = min(len(hashes), request.num_computed_tokens // BLOCK_SIZE)
        if count > request.num_published_blocks and self._config.enable_prefix_caching:
            indexes, request.num_published_blocks = range(request.num_published_blocks, count), count
            for index in indexes:
                self._pool.publish(request.block_ids[index], hashes[index])
            for cache in self._trailing:
                cache.publish(request, indexes)

    def _add_drafts(self, step: Step) -> None:
        """Drafts get only the budget and the blocks that no real token wanted."""
        for (request, _), chunk in zip(step.requests, step.plan.chunks, strict=True):
            if not request.draft_token_ids:
                continue
            slots = (len(request.block_ids) + self._pool.num_free) * BLOCK_SIZE - chunk.stop
            drafts = request.draft_token_ids[: min(step.budget, slots, request.room)]
            request.draft_token_ids = chunk.draft_token_ids = drafts
            request.block_ids += self._pool.take(blocks_for(chunk.stop + len(drafts)) - len(request.block_ids))
            for cache in self._trailing:
                if not cache.is_recurrent:
                    cache.extend(request, chunk.start, chunk.stop + len(drafts))
            step.budget -= len(drafts)


def _takes_part(request: Request, solo: Request | None) -> bool:
    return request is solo if solo else not request.spec.is_suspect


def _turn(request: Request) -> tuple[float, bool, int]:
    """Within a priority, requests that need one token go before those that could take the whole budget."""
    priority, arrival = request.rank
    return priority, request.num_pending_tokens > 1, arrival
