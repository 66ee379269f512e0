import socket
from urllib.parse import urlsplit

import msgspec
import pytest

from cluster.http import replies
from engine_core.messages import RequestOutput
from tests.cluster.http.serving import events, wait_until
from tests.cluster.pipeline.scripted import HELLO, accepted, encode, failed, generating, saying, stalling_after

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def test_each_choice_gets_its_role_once_and_first_and_ends_once(http, engines):
    engines.script = lambda request: saying(f"Choice {request.choice} 🦈")(request)
    chunks = events(http.post(CHAT, json={"messages": HELLO, "n": 2, "stream": True}))
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert all(chunk["object"] == "chat.completion.chunk" and "usage" not in chunk for chunk in chunks)
    for index in range(2):
        parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert [part["delta"].get("role") for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["stop"]
        assert "".join(part["delta"]["content"] for part in parts) == f"Choice {index} 🦈"


def test_no_empty_chunk_precedes_the_first_text(http, engines):
    engines.script = generating([1, *encode("🦈")])
    chunks = events(http.post(TEXT, json={"prompt": "a", "stream": True}))
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["🦈", ""]


def test_usage_comes_last_and_alone_when_asked(http):
    body = {"prompt": [5, 6], "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(http.post(TEXT, json=body))
    assert not any("usage" in chunk for chunk in chunks)
    assert last["choices"] == []
    assert last["usage"] == {
        "prompt_tokens": 2,
        "completion_tokens": 4,
        "total_tokens": 6,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {
            "accepted_prediction_tokens": 0,
            "rejected_prediction_tokens": 0,
            "reasoning_tokens": 0,
        },
    }
    body["stream_options"]["continuous_usage_stats"] = True
    assert [chunk["usage"]["completion_tokens"] for chunk in events(http.post(TEXT, json=body))] == [1, 2, 3, 4, 4]


@pytest.mark.parametrize("steps_per_receive", [1, 2])
def test_a_later_failure_is_a_frame_after_the_text_so_far(http, engines, steps_per_receive):
    engines.steps_per_receive = steps_per_receive
    engines.script = lambda request: stalling_after("Hi you")(request) + [failed(request, "nan")] * request.choice
    *chunks, last = events(http.post(TEXT, json={"prompt": "a", "n": 2, "stream": True}))
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["Hi", "Hi", " you", " you"]
    assert last == {"error": {"message": "It was nan.", "type": "server_error", "param": None, "code": "nan"}}
    assert len(engines.aborted) == 1
    assert http.post(TEXT, json={"prompt": "a", "n": 2}).status_code == 500


def test_a_choice_that_the_engine_aborts_before_any_token_still_ends(http, engines):
    engines.script = lambda request: [accepted(request), RequestOutput(request.id, finish_reason="abort")]
    (chunk,) = events(http.post(TEXT, json={"prompt": [5, 6], "echo": True, "logprobs": 1, "stream": True}))
    assert chunk["choices"][0]["finish_reason"] == "abort"


def test_the_first_token_goes_out_at_once_and_comments_follow_while_idle(http, engines, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.01)
    engines.script = stalling_after("Hi")
    with http.stream("POST", TEXT, json={"prompt": "a", "stream": True}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        lines = filter(None, response.iter_lines())
        assert '"text":"Hi"' in next(line for line in lines if not line.startswith(":"))
        assert [next(lines), next(lines)] == [": keep-alive"] * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "script",
    [lambda request: [], lambda request: [accepted(request)], lambda request: stalling_after("Hi")(request)],
    ids=["unanswered", "queued", "decoding"],
)
def test_a_disconnect_aborts_every_choice_and_logs_nothing(url, engines, script, stream, caplog):
    engines.script = script
    body = msgspec.json.encode({"prompt": ["a", "b"], "n": 2, "stream": stream})
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        wait_until(lambda: len(engines.running) == 4)
    wait_until(lambda: len(engines.aborted) == 4)
    assert not caplog.records
