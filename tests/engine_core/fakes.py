"""A real engine on a fake executor, whose tokens come out right only if the scheduler's plans are right."""

import itertools
import struct
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from cownose.sampling import SamplingParams
from engine_core.config import BLOCK_SIZE, EngineConfig
from engine_core.drafting import SuffixDrafter
from engine_core.engine import Engine
from engine_core.executor import ChunkResult
from engine_core.hashing import split_hashes
from engine_core.messages import Endpoint, EngineInfo, KvTransfer, NewRequest, TokenLogprobs
from engine_core.scheduler import ModelNeeds
from engine_core.trailing import RecurrentState

VOCAB_SIZE = 49152
_ids = itertools.count()
BLOCK = struct.Struct(f"<{BLOCK_SIZE}q")


def mix(state, token_id):
    """What a slot holds: a digest of its token and all before it, as real keys and values do."""
    return hash((state, token_id))


def next_token(state, request, spread):
    return 100 + hash((state, request.sampling.seed, request.choice)) % spread


def expected_tokens(request, spread=1000):
    """What the fake model generates for a request, worked out with no engine."""
    state, tokens = 0, []
    for token_id in request.prompt_token_ids:
        state = mix(state, token_id)
    stops = {*request.sampling.stop_token_ids, *(() if request.sampling.ignore_eos else request.eos_token_ids)}
    while len(tokens) < request.sampling.max_tokens and not (tokens and tokens[-1] in stops):
        tokens.append(next_token(state, request, spread))
        state = mix(state, tokens[-1])
    return tokens


@dataclass
class Row:
    request: NewRequest
    token_ids: list
    block_ids: list = field(default_factory=list)
    trailing_tables: dict = field(default_factory=dict)


class FakeExecutor:
    step_overhead = 24.0

    def __init__(self, depth=1, spread=1000, step_seconds=0.0, trailing_kinds=()):
        self.max_steps_in_flight = depth
        self.spread = spread
        self.step_seconds = step_seconds
        self.trailing_kinds = trailing_kinds
        self.gates = {}
        self.rows = {}
        self.slots = {}
        self.plans = []

    def use_idle_time(self):
        return False

    def takes_drafts(self, request):
        return True

    def prepare(self, request):
        return self.gates.get(request.id)

    def submit(self, plan):
        self.plans = [*self.plans[-999:], plan]
        for row in plan.released_rows:
            del self.rows[row]
        for admission in plan.admissions:
            assert admission.row not in self.rows
            self.rows[admission.row] = Row(admission.request, admission.token_ids)
        self.states_before = dict(self.slots) if self.trailing_kinds else {}
        results = [self._run(chunk, self.rows[chunk.row]) for chunk in plan.chunks]
        if self.step_seconds:
            time.sleep(self.step_seconds)
        return lambda: results

    def read_blocks(self, block_ids):
        return b"".join(BLOCK.pack(*(self.slots[block, i] for i in range(BLOCK_SIZE))) for block in block_ids)

    def write_blocks(self, block_ids, data):
        for block, values in zip(block_ids, BLOCK.iter_unpack(data), strict=True):
            self.slots.update(((block, i), value) for i, value in enumerate(values))

    def close(self):
        pass

    def _run(self, chunk, row):
        row.block_ids += chunk.new_block_ids

        def slot(position):
            return row.block_ids[position // BLOCK_SIZE], position % BLOCK_SIZE

        def before(position):
            return self.slots[slot(position - 1)] if position else 0

        for position in range(BLOCK_SIZE - 1, chunk.start, BLOCK_SIZE):
            assert self.slots[slot(position)] == mix(before(position), row.token_ids[position]), "overwritten block"
        inputs = [*row.token_ids[chunk.start : chunk.stop], *chunk.draft_token_ids]
        for position, token_id in enumerate(inputs, chunk.start):
            self.slots[slot(position)] = mix(before(position), token_id)
        for kind, entries in zip(self.trailing_kinds, chunk.trailing_block_ids, strict=True):
            row.trailing_tables.setdefault(kind, {}).update(entries)
            self._run_trailing(chunk, kind, row.trailing_tables[kind], lambda position: self.slots[slot(position)])

        result = ChunkResult(vector=b"pool" if row.request.pooling else b"")
        if chunk.scores_prompt:
            following = row.request.prompt_token_ids[chunk.start + 1 : chunk.stop + 1]
            result.prompt_logprobs = [TokenLogprobs(-float(token_id), [], []) for token_id in following]
        if chunk.samples:
            assert chunk.stop == len(row.token_ids)
            for draft in [*chunk.draft_token_ids, None]:
                row.token_ids.append(next_token(before(len(row.token_ids)), row.request, self.spread))
                if row.token_ids[-1] != draft:
                    break
            result.token_ids = row.token_ids[chunk.stop :]
            if row.request.sampling.logprobs is not None:
                result.logprobs = [TokenLogprobs(-1.0, [], []) for _ in result.token_ids]
        return result

    def _run_trailing(self, chunk, kind, table, truth):
        """Checks that what a chunk reads from a trailing cache is what full attention has, and writes its part."""
        if isinstance(kind, RecurrentState):
            if chunk.start:
                assert self.states_before[kind, table[(chunk.start - 1) // BLOCK_SIZE]] == truth(chunk.start - 1)
            for position in range(chunk.start, chunk.stop):
                self.slots[kind, table[position // BLOCK_SIZE]] = truth(position)
            return
        for position in range(max(0, chunk.start - kind.size + 1), chunk.stop + len(chunk.draft_token_ids)):
            place = kind, table[position // BLOCK_SIZE], position % BLOCK_SIZE
            if position >= chunk.start:
                self.slots[place] = truth(position)
            assert self.slots[place] == truth(position)


def fake_engine(executor=None, *, fingerprint=b"fake", layout=b"", **config):
    parts = {name: config.pop(name) for name in ("clock", "peers", "read_gpu") if name in config}
    needs = {name: config.pop(name) for name in ("whole_prompts", "doubling_context") if name in config}
    config = EngineConfig(**{"model": "fake", "kv_cache_tokens": 65536, **config})
    info = EngineInfo(
        fingerprint=fingerprint + layout,
        weights_digest=fingerprint,
        block_bytes=BLOCK.size,
        vocab_size=VOCAB_SIZE,
        max_model_len=config.max_model_len or min(8192, config.kv_cache_tokens),
        max_num_seqs=config.max_num_seqs,
        kv_blocks_total=config.kv_cache_tokens // BLOCK_SIZE,
    )
    executor = executor or FakeExecutor()
    limits = config.max_num_seqs, config.max_num_batched_tokens
    caches = tuple((kind, kind.blocks_needed(*limits)) for kind in executor.trailing_kinds)
    needs = ModelNeeds(trailing_caches=caches, **needs)
    return Engine(config, info, executor, SuffixDrafter() if config.speculation else None, needs, **parts)


def new_request(prompt, **fields):
    """A request from its own fields and those of its sampling parameters, mixed."""
    sampling = {name: fields.pop(name) for name in SamplingParams.__struct_fields__ if name in fields}
    fields.setdefault("id", f"request-{next(_ids)}")
    return NewRequest(prompt_token_ids=list(prompt), sampling=SamplingParams(**sampling), **fields)


class Recorder:
    """Drives an engine, and folds each request's outputs into one."""

    def __init__(self, engine):
        self.engine = engine
        self.outputs = {}

    def add(self, *requests):
        for request in requests:
            self.engine.add(request, b"router")
        self._fold(self.engine.take_outputs())

    def step(self, count=1):
        for _ in range(count):
            self._fold(self.engine.step())

    def run(self, *requests):
        """Add these, run until the engine is idle, and return their outputs."""
        self.add(*requests)
        for _ in range(100_000):
            if not self.engine.has_work:
                return [self.outputs[request.id] for request in requests]
            self.step()
        raise AssertionError("the engine never became idle")

    def _fold(self, by_router):
        for output in itertools.chain(*by_router.values()):
            whole = self.outputs.setdefault(output.request_id, output)
            if whole is output:
                continue
            assert whole.finish_reason is None, "an output followed the terminal one"
            for name in (
                "token_ids",
                "logprobs",
                "prompt_logprobs",
                "events",
                "num_accepted_drafts",
                "num_rejected_drafts",
            ):
                setattr(whole, name, getattr(whole, name) + getattr(output, name))
            if output.num_cached_tokens is not None:
                whole.num_cached_tokens = output.num_cached_tokens
            whole.finish_reason, whole.failure, whole.vector = output.finish_reason, output.failure, output.vector
            whole.handed_back = output.handed_back


class Clock:
    """Time that passes only when a test says so."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class FakePeers:
    """Reaches engines by address with no socket. A fetch is answered when the test calls `deliver`."""

    def __init__(self, **engines):
        self.engines = engines
        self.pending = []

    def fetch(self, endpoint, message, timeout):
        self.pending.append((self.engines[endpoint.address], message, Future()))
        return self.pending[-1][-1]

    def deliver(self, damage=lambda answer: answer):
        pending, self.pending = self.pending, []
        for engine, message, future in pending:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(damage(engine.exports.answer(message)))
                except ConnectionError as error:
                    future.set_exception(error)

    def close(self):
        pass


def pull_from(address):
    return KvTransfer(source=Endpoint(address=address, server_key="", client_key="", client_secret=""))


class Mirror:
    """A router's copy of an engine's cache, made from a snapshot and the events after it."""

    def __init__(self, snapshot):
        assert snapshot.is_snapshot
        self.number, self.hashes = snapshot.number, set(split_hashes(snapshot.stored))

    def apply(self, events):
        if events is None:
            return
        stored, evicted = set(split_hashes(events.stored)), set(split_hashes(events.evicted))
        assert events.number == self.number + 1 and evicted <= self.hashes and not stored & self.hashes
        self.number, self.hashes = events.number, self.hashes - evicted | stored
