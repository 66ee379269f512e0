"""Pulling blocks from a peer. The fake executor gives the right tokens only if the right blocks arrive."""

from concurrent.futures import Future

import pytest
from msgspec.structs import replace

from engine_core import transfer
from engine_core.messages import KvTransfer
from engine_core.request import Status
from engine_core.trailing import Window
from engine_core.wire import Blocks
from tests.engine_core.fakes import (
    BLOCK,
    Clock,
    FakeExecutor,
    FakePeers,
    Recorder,
    expected_tokens,
    fake_engine,
    new_request,
    pull_from,
)

PROMPT = range(100)


@pytest.fixture
def source():
    recorder = Recorder(fake_engine())
    recorder.run(new_request(PROMPT, max_tokens=1))
    return recorder.engine


@pytest.fixture
def peers(source):
    return FakePeers(source=source)


def pulling(prompt=PROMPT, **fields):
    return new_request(prompt, kv_transfer=pull_from("source"), **fields)


def run_pulling(recorder, peers, *requests):
    recorder.add(*requests)
    while recorder.engine.has_work:
        peers.deliver()
        recorder.step()
    outputs = [recorder.outputs[request.id] for request in requests]
    assert [output.token_ids for output in outputs] == [expected_tokens(request) for request in requests]
    return [output.num_cached_tokens for output in outputs]


def test_only_missing_blocks_are_pulled_in_pieces_and_count_as_cached(source, peers, monkeypatch):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 2 * BLOCK.size)
    recorder = Recorder(fake_engine(peers=peers))
    recorder.run(new_request(range(20), max_tokens=1))
    assert run_pulling(recorder, peers, pulling(range(200))) == [96]
    assert recorder.engine.stats().pulled_blocks == source.stats().exported_blocks == 5
    assert recorder.engine.load().pull_bytes_per_second > 0


def test_the_choices_of_a_call_pull_once(source, peers):
    requests = [pulling(choice=choice) for choice in range(4)]
    assert run_pulling(Recorder(fake_engine(peers=peers)), peers, *requests) == [96] * 4
    assert source.stats().exported_blocks == 6


def test_a_pull_holds_up_no_step_and_times_out_into_recomputing(peers):
    clock = Clock()
    recorder = Recorder(fake_engine(peers=peers, clock=clock))
    recorder.add(request := pulling(priority=-1), other := new_request([1], max_tokens=5))
    assert recorder.outputs[request.id].events[0].kind == "queued"
    recorder.step(5)
    assert recorder.outputs[other.id].finish_reason == "length"
    assert recorder.engine._requests[request.id].status is Status.WAITING_FOR_REMOTE_KV
    clock.now = 10
    recorder.run()
    assert recorder.outputs[request.id].token_ids == expected_tokens(request)
    assert recorder.engine.stats().failed_pulls == 1


@pytest.mark.parametrize("first", ["grammar", "blocks"])
def test_a_request_can_wait_for_its_grammar_and_its_blocks(peers, first):
    executor, request = FakeExecutor(), pulling()
    executor.gates[request.id] = grammar = Future()
    recorder = Recorder(fake_engine(executor, peers=peers))
    recorder.add(request)
    openings = {"grammar": lambda: grammar.set_result("grammar"), "blocks": peers.deliver}
    openings.pop(first)()
    recorder.step(2)
    assert not executor.plans
    openings.popitem()[1]()
    recorder.run()
    assert (recorder.outputs[request.id].num_cached_tokens, executor.plans[0].admissions[0].prepared) == (96, "grammar")


def hang_up(answer):
    raise ConnectionError


@pytest.mark.parametrize(
    "damage",
    [
        hang_up,
        lambda a: Blocks(a.count, a.data[1:]),
        lambda a: Blocks(2 * a.count, 2 * a.data),
        lambda a: Blocks(-1, b""),
    ],
)
def test_a_bad_answer_is_recomputed(peers, damage):
    recorder = Recorder(fake_engine(peers=peers))
    recorder.add(request := pulling())
    peers.deliver(damage)
    recorder.run()
    output = recorder.outputs[request.id]
    assert (output.token_ids, output.num_cached_tokens) == (expected_tokens(request), 0)
    assert (recorder.engine.stats().failed_pulls, recorder.engine.load().kv_blocks_used) == (1, 0)


def test_blocks_that_cannot_be_written_are_not_published(peers):
    executor = FakeExecutor()
    executor.write_blocks = lambda block_ids, data: 1 / 0
    recorder = Recorder(fake_engine(executor, peers=peers))
    assert run_pulling(recorder, peers, pulling()) == [0]
    assert recorder.engine.load().kv_blocks_used == 0


def test_other_weights_other_tenants_and_trailing_caches_recompute(peers):
    assert run_pulling(Recorder(fake_engine(peers=peers, fingerprint=b"newer")), peers, pulling()) == [0]
    assert run_pulling(Recorder(fake_engine(peers=peers)), peers, pulling(tenant="other")) == [0]
    windowed = fake_engine(FakeExecutor(trailing_kinds=(Window(5),)), peers=peers)
    assert run_pulling(Recorder(windowed), peers, pulling()) == [0]
    assert windowed.info.block_bytes == 0


def export(recorder):
    (output,) = recorder.run(request := new_request(PROMPT, kv_transfer=KvTransfer(export=True)))
    assert (output.handed_back, output.token_ids) == (True, expected_tokens(request)[:1])
    return replace(request, output_token_ids=output.token_ids, kv_transfer=pull_from("source"))


def churn(recorder):
    for token_id in range(200, 210):
        recorder.run(new_request([token_id] * 50, max_tokens=1))


def test_a_lease_keeps_exported_blocks_until_they_are_pulled():
    prefill = Recorder(fake_engine(kv_cache_tokens=160, role="prefill"))
    request = export(prefill)
    churn(prefill)
    assert (prefill.engine.info.role, prefill.engine.stats().kv_blocks_leased) == ("prefill", 6)

    peers, executor = FakePeers(source=prefill.engine), FakeExecutor()
    decode = Recorder(fake_engine(executor, peers=peers))
    decode.add(request)
    peers.deliver()
    decode.run()
    assert decode.outputs[request.id].token_ids == expected_tokens(request)[1:]
    assert executor.plans[0].chunks[0].start == 96
    assert not prefill.engine.exports.leases and prefill.engine.stats().kv_blocks_leased == 0


def test_a_lease_that_no_one_pulls_expires():
    clock = Clock()
    recorder = Recorder(fake_engine(clock=clock))
    export(recorder)
    for clock.now, leased in [(9, 6), (10, 0)]:
        recorder.engine.expire()
        assert recorder.engine.stats().kv_blocks_leased == leased
    assert recorder.engine.stats().expired_leases == 1


def test_a_lease_gives_way_to_a_request_that_needs_its_memory():
    recorder = Recorder(fake_engine(kv_cache_tokens=160, clock=Clock()))
    export(recorder)
    recorder.add(request := new_request([7] * 150, max_tokens=1))
    recorder.step()
    assert recorder.outputs[request.id].token_ids == expected_tokens(request)
