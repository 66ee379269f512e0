"""Random traffic over two engines that pull from each other, export, withdraw, shed and time out."""

import random

import pytest
from msgspec.structs import replace

from engine_core import transfer
from engine_core.messages import KvTransfer
from tests.engine_core.fakes import (
    BLOCK,
    Clock,
    FakeExecutor,
    FakePeers,
    Mirror,
    Recorder,
    expected_tokens,
    fake_engine,
    pull_from,
)
from tests.engine_core.test_scheduling_properties import SPREAD, check_blocks, random_request
from tests.engine_core.test_transfer import hang_up

OTHER = {"a": "b", "b": "a"}


class Cluster:
    def __init__(self, rng):
        self.rng, self.clock, self.peers = rng, Clock(), FakePeers()
        self.engines = self.peers.engines = {name: self._engine() for name in OTHER}
        self.recorders = {name: Recorder(engine) for name, engine in self.engines.items()}
        self.mirrors = {name: [Mirror(engine.block_snapshot())] for name, engine in self.engines.items()}
        self.placed = {}

    def _engine(self):
        choose = self.rng.choice
        return fake_engine(
            FakeExecutor(depth=choose([1, 2]), spread=SPREAD),
            kv_cache_tokens=choose([160, 320, 640]),
            max_num_seqs=choose([2, 8]),
            max_num_batched_tokens=choose([16, 512]),
            max_waiting_bytes=choose([10_000, 2**29]),
            max_queue_seconds=choose([2, 300]),
            max_request_seconds=choose([5, 3600]),
            kv_transfer_seconds=choose([0.5, 10]),
            peers=self.peers,
            clock=self.clock,
        )

    def submit(self, name, request):
        self.recorders[name].outputs.pop(request.id, None)
        self.placed[request.id] = name, request
        self.recorders[name].add(request)

    def step(self):
        self.clock.now += 0.1
        if self.rng.random() < 0.4:
            self.peers.deliver(*([hang_up] if self.rng.random() < 0.1 else []))
        for name, engine in self.engines.items():
            self.recorders[name].step()
            check_blocks(engine)
            self._follow_events(engine, self.mirrors[name])
            self._check_load(engine)
        for name, request in list(self.placed.values()):
            if (output := self.recorders[name].outputs[request.id]).finish_reason:
                self._end(name, request, output)

    def _follow_events(self, engine, mirrors):
        if self.rng.random() < 0.02:
            mirrors.append(Mirror(engine.block_snapshot()))
        if self.rng.random() < 0.5:
            events = engine.take_block_events()
            for mirror in mirrors:
                mirror.apply(events)
                assert mirror.hashes == engine._pool._block_of.keys()

    def _check_load(self, engine):
        levels = {level.priority: level.running + level.waiting for level in engine.load().priorities}
        priorities = [request.spec.priority for request in engine._requests.values()]
        assert levels == {priority: priorities.count(priority) for priority in priorities}

    def _end(self, name, request, output):
        del self.placed[request.id]
        tokens, expected = request.output_token_ids + output.token_ids, expected_tokens(request, SPREAD)
        assert tokens == (expected[: len(tokens)] if output.finish_reason in ("abort", "error") else expected)
        assert not output.failure or output.failure.kind == "overloaded"
        if output.handed_back:
            self.submit(OTHER[name], replace(request, output_token_ids=tokens, kv_transfer=pull_from(name)))


@pytest.mark.parametrize("seed", range(40))
def test_mirrors_stay_exact_tokens_stay_right_and_nothing_leaks(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(transfer, "PIECE_BYTES", rng.choice([1, 2, 100]) * BLOCK.size)
    monkeypatch.setattr("engine_core.engine._GATE_WAIT_S", 0)
    cluster = Cluster(rng)
    prefixes = [[rng.randint(100, 102) for _ in range(70)] for _ in range(3)]
    for _ in range(300):
        if rng.random() < 0.2:
            name = rng.choice("ab")
            how = rng.choice([None, pull_from(OTHER[name]), KvTransfer(export=True)])
            cluster.submit(name, replace(random_request(rng, prefixes), kv_transfer=how, is_suspect=rng.random() < 0.1))
        if cluster.placed and rng.random() < 0.1:
            name, request = rng.choice(list(cluster.placed.values()))
            if rng.random() < 0.3:
                cluster.engines[name].abort(request.id)
            else:
                cluster.engines[name].withdraw(request.id, even_if_running=rng.random() < 0.5)
        cluster.step()
    while cluster.placed:
        assert cluster.clock.now < 1000
        cluster.step()

    cluster.clock.now += 10
    for engine in cluster.engines.values():
        engine.step()
        pool, queues = engine._pool, (engine._waiting, engine._gates.parked)
        assert (pool.num_free, pool.num_reserved) == (pool.size, 0)
        assert not (pool._reservations or engine.exports.leases or engine._pulls.pieces or engine._gates._waiters)
        assert not any(queue.num_bytes or queue.totals or queue._bytes_of for queue in queues)
