"""Block events, withdrawal, draining, suspects, images and KV transfer, over real sockets."""

from contextlib import ExitStack

import pytest
import zmq
from msgspec.structs import replace

from engine_core.messages import Image, KvTransfer
from engine_core.wire import Draining, Hello, Resync, Solo, Withdraw, pack_requests
from tests.engine_core.fakes import FakeExecutor, Mirror, expected_tokens, new_request
from tests.engine_core.test_server import Router, long_request, outputs_of, running_server


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    return lambda *args, **config: stack.enter_context(running_server(*args, **config))


@pytest.fixture
def connect(stack):
    def connect(server):
        router = Router(server.endpoint)
        stack.callback(router.socket.close)
        router.send(Hello())
        router.welcome = router.receive()
        return router

    return connect


def tokens_of(outputs):
    return [token_id for output in outputs for token_id in output.token_ids]


def test_early_late_and_resynced_routers_all_mirror_the_cache(start, connect):
    server = start(kv_cache_tokens=160)
    early, sender = connect(server), connect(server)
    for token_id in range(3):
        sender.generate(new_request([token_id] * 70, max_tokens=1))
    late = connect(server)
    sender.generate(new_request([9] * 70, max_tokens=1))
    for router in (early, late):
        mirror = Mirror(router.welcome.blocks)
        router.send(Resync())
        *reports, last = router.until(lambda report: report.blocks and report.blocks.is_snapshot)
        for report in reports:
            mirror.apply(report.blocks)
        assert vars(mirror) == vars(Mirror(last.blocks))
        assert mirror.hashes == server._engine._pool._block_of.keys() != set()


def test_ordinary_frames_carry_no_stats_and_a_busy_engine_still_sends_them(start, connect, monkeypatch):
    monkeypatch.setattr("engine_core.server.HEARTBEAT_SECONDS", 0.2)
    server = start()
    router = connect(server)
    assert router.receive().stats.kv_blocks_total == 4096
    router.submit(long_request())
    *ordinary, _ = router.until(lambda report: report.stats and report.stats.generated_tokens > 10)
    assert any(report.outputs and not report.stats and not report.blocks for report in ordinary)
    assert server.load.running == 1


def test_withdrawing_takes_a_waiting_request_and_leaves_a_running_one(start, connect):
    router = connect(start(max_num_seqs=1))
    router.submit(running := long_request(), waiting := long_request())
    router.until(lambda report: report.load.running)
    router.send(Withdraw([running.id, waiting.id, "unknown"]))
    ended = [(output.request_id, output.handed_back) for output in router.finish(waiting) if output.finish_reason]
    assert ended == [(waiting.id, True)]
    assert router.receive().load.running == 1


def test_a_draining_engine_says_so_and_its_streams_go_on_elsewhere(start, connect):
    server, request = start(), new_request([1, 2, 3], max_tokens=3000)
    router = connect(server)
    router.submit(request)
    messages = router.until(lambda report: tokens_of(report.outputs))
    server.drain()
    messages += router.until(lambda message: isinstance(message, Draining))
    assert isinstance(connect(server).receive(), Draining)
    router.send(Withdraw([request.id], even_if_running=True))
    outputs = [output for message in messages for output in outputs_of(message)] + router.finish(request)
    assert outputs[-1].handed_back
    rest = connect(start(FakeExecutor())).generate(replace(request, output_token_ids=tokens_of(outputs)))
    assert tokens_of(outputs) + rest == expected_tokens(request)


def test_a_router_is_told_whose_step_is_next(start, connect):
    router = connect(start())
    suspect, other = new_request([1], max_tokens=10, is_suspect=True), new_request([2], max_tokens=30)
    router.submit(suspect, other)
    solo = None
    for message in router.until(lambda m: any(o.finish_reason and o.request_id == other.id for o in outputs_of(m))):
        solo = message.request_id if isinstance(message, Solo) else solo
        assert all(output.request_id == (solo or other.id) for output in outputs_of(message) if output.token_ids)


def test_a_hundred_megabytes_of_pixels_cross_once_for_all_choices(start, connect):
    image = Image(digest=b"d", offset=0, length=2, height=5800, width=5800, pixels=bytes(5800 * 5800 * 3))
    executor = FakeExecutor()
    router = connect(start(executor))
    requests = [new_request([1, 2, 3], images=(image,), choice=choice, max_tokens=1) for choice in range(8)]
    router.send(pack_requests(requests))
    assert tokens_of(router.finish(requests[-1])) == [expected_tokens(request)[0] for request in requests]
    pixels = [admission.request.images[0].pixels for plan in executor.plans for admission in plan.admissions]
    assert pixels[0] == image.pixels and all(each is pixels[0] for each in pixels)


def test_a_decode_engine_pulls_what_a_draining_prefill_engine_has_leased(start, connect):
    prefill, decode = start(role="prefill"), start(role="decode")
    request, router = new_request(range(200), kv_transfer=KvTransfer(export=True)), connect(prefill)
    assert router.welcome.info.role == "prefill"
    first = router.generate(request)
    prefill.drain()
    router.socket.close()
    prefill.thread.join(0.6)
    assert prefill.thread.is_alive()
    replay = replace(request, output_token_ids=first, kv_transfer=KvTransfer(source=prefill.endpoint))
    assert first + connect(decode).generate(replay) == expected_tokens(request)
    assert decode._engine._stats.pulled_blocks == 12
    prefill.thread.join(5)
    assert not prefill.thread.is_alive()


@pytest.mark.parametrize("fault", ["gone", "keys", "hung", "address"])
def test_a_peer_that_cannot_be_used_means_recomputing(start, connect, monkeypatch, fault):
    peer, request = start(), new_request(range(200))
    connect(peer).generate(request)
    source = peer.endpoint
    if fault == "gone":
        peer.stop()
        peer.thread.join()
    elif fault == "keys":
        key, secret = zmq.curve_keypair()
        source = replace(source, client_key=key.decode(), client_secret=secret.decode())
    elif fault == "hung":
        monkeypatch.setattr(peer, "_answer_fetches", peer._fetches.clear)
    else:
        source = replace(source, address="nonsense")
    # Only a hung peer may use up the time limit, which is otherwise longer than the test waits.
    server = start(kv_transfer_seconds=0.2 if fault == "hung" else 60)
    assert connect(server).generate(replace(request, kv_transfer=KvTransfer(source=source))) == expected_tokens(request)
    assert (server._engine._stats.failed_pulls, server._engine._stats.pulled_blocks) == (1, 0)
