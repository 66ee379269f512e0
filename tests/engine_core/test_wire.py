import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_core import wire
from engine_core.messages import EngineLoad, RequestOutput
from engine_core.wire import Abort, Channel, Endpoint, Hello, ProtocolError, Report, Submit, ToEngine, ToRouter
from tests.engine_core.fakes import new_request


def test_messages_arrive_as_they_were_sent():
    router, engine = Channel(ToRouter), Channel(ToEngine)
    request = new_request([1, 2, 3], seed=-(2**63), priority=-0.5, logit_bias={7: 1.5})
    assert engine.decode(router.encode(Hello())) == Hello()
    submit = engine.decode(router.encode(Submit({request.id: wire.pack_request(request)})))
    assert wire.unpack_request(submit.requests[request.id]) == request
    report = Report([RequestOutput(request.id, token_ids=[4], finish_reason="stop")], EngineLoad(running=1))
    assert router.decode(engine.encode(report)) == report


def test_a_lost_or_repeated_frame_is_noticed():
    sender, receiver = Channel(ToRouter), Channel(ToEngine)
    first, _, third = (sender.encode(Abort([])) for _ in range(3))
    receiver.decode(first)
    with pytest.raises(ProtocolError, match="frame 2 in place of frame 1"):
        receiver.decode(third)
    with pytest.raises(ProtocolError, match="frame 0 in place of frame 1"):
        receiver.decode(first)


def test_another_version_is_named_whatever_its_message_looks_like():
    with pytest.raises(ProtocolError, match="version 99"):
        Channel(ToEngine).decode(msgspec.msgpack.encode([99, 0, {"new": "shape"}, "and more"]))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 10_000), st.binary(min_size=1, max_size=4))
def test_a_damaged_frame_raises_nothing_but_a_protocol_error(position, damage):
    frame = Channel(ToRouter).encode(Submit({"a": wire.pack_request(new_request([1, 2], id="a", cache_salt="é"))}))
    position %= len(frame)
    try:
        message = Channel(ToEngine).decode(frame[:position] + damage + frame[position + len(damage) :])
        for packed in getattr(message, "requests", {}).values():
            assert wire.unpack_request(packed).prompt_token_ids
    except ProtocolError:
        pass


def test_deep_nesting_is_a_protocol_error():
    with pytest.raises(ProtocolError):
        Channel(ToEngine).decode(bytes([0x93, wire.PROTOCOL_VERSION, 0]) + b"\x91" * 1_000_000 + b"\x00")


@pytest.mark.parametrize("fields", [{"cache_salt": "\ud800"}, {"logits_processors": ({"n": 2**64},)}])
def test_what_messagepack_cannot_carry_is_a_protocol_error(fields):
    with pytest.raises(ProtocolError):
        wire.pack_request(new_request([1], **fields))


def test_an_oversized_submission_is_refused_and_the_link_goes_on(monkeypatch):
    monkeypatch.setattr(wire, "MAX_FRAME_BYTES", 1000)
    sender = Channel(ToRouter)
    with pytest.raises(ProtocolError, match="limit is 1000"):
        sender.encode(Submit({"a": wire.pack_request(new_request(range(2000)))}))
    assert Channel(ToEngine).decode(sender.encode(Hello())) == Hello()


def test_an_endpoint_prints_without_its_keys():
    endpoint = Endpoint(address="tcp://127.0.0.1:1", server_key="a", client_key="b", client_secret="hidden")
    assert "hidden" not in f"{endpoint} {endpoint!r}"
