import threading
import time
from contextlib import contextmanager

import msgspec
import pytest
import zmq
from msgspec.structs import replace

from engine_core import server as server_module
from engine_core.server import EngineServer
from engine_core.wire import (
    PROTOCOL_VERSION,
    Abort,
    Channel,
    Hello,
    Refusal,
    Report,
    Submit,
    ToRouter,
    Welcome,
    pack_request,
    router_socket,
)
from tests.engine_core.fakes import FakeExecutor, expected_tokens, fake_engine, new_request


@contextmanager
def running_server(executor=None, **config):
    """A fake engine on loopback, with its loop in `server.thread`."""
    server = EngineServer(fake_engine(executor or FakeExecutor(step_seconds=0.001), **config), "127.0.0.1")
    server.thread = threading.Thread(target=server.run, daemon=True)
    server.thread.start()
    try:
        yield server
    finally:
        server.stop()
        server.thread.join()


def outputs_of(message):
    return message.outputs if isinstance(message, Report) else []


class Router:
    """The router's end of a link, with no logic of its own."""

    def __init__(self, endpoint):
        self.channel = Channel(ToRouter)
        self.socket = router_socket(zmq.Context.instance(), endpoint)
        self.socket.rcvtimeo = 10_000
        self.socket.connect(endpoint.address)

    def send(self, message):
        self.socket.send(self.channel.encode(message))

    def receive(self):
        return self.channel.decode(self.socket.recv())

    def submit(self, *requests):
        self.send(Submit({request.id: pack_request(request) for request in requests}))

    def until(self, condition):
        """Return all messages up to the first that meets `condition`."""
        messages, deadline = [self.receive()], time.monotonic() + 10
        while not condition(messages[-1]):
            assert time.monotonic() < deadline
            messages.append(self.receive())
        return messages

    def finish(self, request):
        reports = self.until(
            lambda report: any(o.request_id == request.id and o.finish_reason for o in outputs_of(report))
        )
        return [output for report in reports for output in outputs_of(report)]

    def generate(self, request):
        self.submit(request)
        return [token_id for output in self.finish(request) for token_id in output.token_ids]


@pytest.fixture
def server():
    with running_server() as server:
        yield server


@pytest.fixture
def connect(server):
    routers = []

    def connect(hello=True, **changes):
        routers.append(Router(replace(server.endpoint, **changes)))
        if hello:
            routers[-1].send(Hello())
            assert isinstance(routers[-1].receive(), Welcome)
        return routers[-1]

    yield connect
    for router in routers:
        router.socket.close()


def long_request():
    return new_request([1, 2, 3], max_tokens=8000)


def test_the_handshake_carries_the_engines_limits(connect):
    router = connect(hello=False)
    router.send(Hello())
    assert router.receive().info == fake_engine().info


def test_a_request_is_accepted_before_its_first_step(connect):
    router, request = connect(), new_request([1, 2, 3], max_tokens=5)
    router.submit(request)
    first, *rest = router.finish(request)
    assert [event.kind for event in first.events] == ["queued"] and not first.token_ids
    assert [token_id for output in rest for token_id in output.token_ids] == expected_tokens(request)


def test_a_step_is_one_frame_with_only_that_routers_outputs(connect):
    router, other = connect(), connect()
    other.submit(long_request())
    requests = [new_request([index], max_tokens=4) for index in range(3)]
    router.submit(*requests)
    reports = router.until(lambda report: any(output.finish_reason for output in report.outputs))
    frames = [{output.request_id for output in report.outputs} for report in reports if report.outputs]
    assert frames == [{request.id for request in requests}] * 5


def test_an_abort_frees_the_blocks_and_the_router_hears_of_it(connect):
    router, request = connect(), long_request()
    router.submit(request)
    router.until(lambda report: report.load.kv_blocks_used)
    router.send(Abort([request.id]))
    assert router.finish(request)[-1].finish_reason == "abort"
    assert router.receive().load.kv_blocks_used == 0


def test_a_dead_routers_requests_are_freed_running_or_waiting(connect):
    dying, witness = connect(), connect()
    dying.submit(*(long_request() for _ in range(130)))
    witness.until(lambda report: report.load.running and report.load.waiting)
    dying.socket.close()
    witness.until(lambda report: report.load.running == report.load.waiting == report.load.kv_blocks_used == 0)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([b""], "malformed"),
        ([b"\xc1 not MessagePack", b"and a second part"], "malformed"),
        ([msgspec.msgpack.encode([PROTOCOL_VERSION, 0, ["Unknown"]])], "malformed"),
        ([msgspec.msgpack.encode([99, 0, ["Hello"]])], "version 99"),
        ([msgspec.msgpack.encode([PROTOCOL_VERSION, 5, ["Hello"]])], "frame 5"),
        ([msgspec.msgpack.encode([PROTOCOL_VERSION, 0, ["Abort", []]])], "Hello"),
    ],
)
def test_a_bad_frame_is_refused_and_harms_no_other_router(connect, parts, cause):
    good, bad, request = connect(), connect(hello=False), new_request([1], max_tokens=30)
    good.submit(request)
    bad.socket.send_multipart(parts)
    refusal = bad.receive()
    assert isinstance(refusal, Refusal) and cause in refusal.reason
    assert [token_id for output in good.finish(request) for token_id in output.token_ids] == expected_tokens(request)


def test_an_invalid_request_fails_alone(connect):
    router, bad, good = connect(), new_request([-1]), new_request([1], max_tokens=3)
    router.submit(bad, good)
    outputs = router.finish(good)
    assert (outputs[0].request_id, outputs[0].failure.kind) == (bad.id, "invalid")
    assert [token_id for output in outputs for token_id in output.token_ids] == expected_tokens(good)


def test_knowing_the_address_and_the_public_key_is_not_enough(server, connect):
    key, secret = zmq.curve_keypair()
    stranger = connect(hello=False, client_key=key.decode(), client_secret=secret.decode())
    stranger.send(Hello())
    with zmq.Context.instance().socket(zmq.DEALER) as plain:
        plain.linger = 0
        plain.connect(server.endpoint.address)
        plain.send(Channel(ToRouter).encode(Hello()))
        request = new_request([1], max_tokens=100)
        assert connect().generate(request) == expected_tokens(request)
        assert not stranger.socket.poll(100) and not plain.poll(0)


def test_an_idle_engine_sends_heartbeats_and_does_not_spin(server, connect, monkeypatch):
    router, turns = connect(), []
    router.receive()
    take_outputs = server._engine.take_outputs
    monkeypatch.setattr(server._engine, "take_outputs", lambda: turns.append(1) or take_outputs())
    heartbeat = router.receive()
    assert isinstance(heartbeat, Report) and not heartbeat.outputs
    assert len(turns) < 10


def test_a_stuck_step_shows_as_a_stall(server, connect, monkeypatch):
    monkeypatch.setattr(server_module, "STALL_SECONDS", 0.5)
    router, release = connect(), threading.Event()
    monkeypatch.setattr(server._engine, "step", lambda: release.wait() and {})
    router.submit(long_request())
    router.until(lambda report: report.outputs)
    assert not server.is_stalled
    assert not router.socket.poll(600)
    assert server.is_stalled
    release.set()


def test_a_draining_engine_serves_until_its_routers_leave(server, connect):
    router, request = connect(), new_request([1], max_tokens=20)
    server.drain()
    assert router.generate(request) == expected_tokens(request)
    assert server.thread.is_alive()
    router.socket.close()
    server.thread.join(10)
    assert not server.thread.is_alive()
