"""Both clients pass the same tests, against the real app."""

import asyncio
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

import cownose
from cownose import AsyncClient, Client, NoRepeatNgram, calls
from tests.cluster.http.serving import wait_until
from tests.cluster.pipeline.scripted import HELLO, MAX_MODEL_LEN, MODEL, accepted, failed, saying, stalling_after


class Blocking:
    """Gives an `AsyncClient` the interface of a `Client`."""

    def __init__(self, client, loop):
        self._client, self._run = client, loop.run_until_complete

    def __getattr__(self, name):
        wrap = self._stream if name.startswith("stream") else self._run
        return lambda *args, **fields: wrap(getattr(self._client, name)(*args, **fields))

    @contextmanager
    def _stream(self, manager):
        events = self._run(manager.__aenter__())
        try:
            yield iter(lambda: self._run(anext(events, None)), None)
        finally:
            self._run(manager.__aexit__(None, None, None))


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, url, engines, monkeypatch):
    monkeypatch.setattr(calls, "_MAX_DELAY_SECONDS", 0.001)
    clients = []
    with asyncio.Runner() as runner:

        def connect(url=url, api_key="secret", **options):
            options |= {"api_key": api_key, "verify": False}  # Loading certificates takes longer than a test.
            is_blocking = request.param == "blocking"
            clients.append(
                Client(url, **options) if is_blocking else Blocking(AsyncClient(url, **options), runner.get_loop())
            )
            return clients[-1]

        yield connect
        for client in clients:
            client.close()


def in_turn(*scripts):
    remaining = iter(scripts)
    return lambda request: next(remaining)(request)


def test_whole_and_streamed_calls_give_the_same_text(connect, engines, url):
    text = 'Line\u2028one\r\n\ndata: {"error" 🦈'
    engines.script = saying(text)
    client = connect(f"{url}/v1/")
    completion = client.chat(HELLO, max_tokens=50, logprobs=True)
    assert completion.text == client.complete("a", max_tokens=50).text == text
    assert len(completion.choices[0].logprobs.content) == completion.usage.completion_tokens
    with client.stream_chat(HELLO, stream_options={"include_usage": True}) as stream:
        events = list(stream)
    assert "".join(event.text for event in events) == text
    assert events[-1].usage == completion.usage
    with client.stream_completion("a", max_tokens=50) as stream:
        assert "".join(event.text for event in stream) == text


def test_processors_are_specs_or_dicts(connect, engines):
    connect().chat(HELLO, logits_processors=[NoRepeatNgram(3, 9), {"type": "disallowed_tokens", "token_ids": [5]}])
    first, second = engines.requests[0].sampling.logits_processors
    assert (first["type"], first["window_size"], second["token_ids"]) == ("no_repeat_ngram", 9, [5])


def test_the_server_describes_itself(connect):
    client = connect()
    assert [(model.id, model.max_model_len) for model in client.models()] == [(MODEL, MAX_MODEL_LEN)]
    assert [(engine.id, engine.kv_blocks_total) for engine in client.cluster().engines] == [("engine-0", 512)]
    processors = {processor.name: processor for processor in client.logits_processors()}
    assert "budget" in processors["thinking_budget"].arguments["properties"]


@pytest.mark.parametrize("events_read", [0, 1])
def test_leaving_a_stream_aborts_its_request(connect, engines, events_read):
    engines.script = stalling_after("Hi")
    with connect().stream_chat(HELLO) as stream:
        assert [next(stream).text for _ in range(events_read)] == ["Hi"] * events_read
        assert engines.running
    wait_until(lambda: engines.aborted)


def test_errors_are_typed(connect, engines):
    client = connect()
    with pytest.raises(cownose.BadRequestError) as caught, client.stream_chat(HELLO, top_p=2):
        pass
    assert (caught.value.status, caught.value.param) == (400, "top_p")
    assert caught.value.request_id
    with pytest.raises(cownose.BadRequestError, match="finite"):
        client.chat(HELLO, temperature=float("nan"))
    with pytest.raises(TypeError, match="temprature"):
        client.chat(HELLO, temprature=1)
    with pytest.raises(cownose.ContextLengthError):
        client.complete([5] * MAX_MODEL_LEN)
    with pytest.raises(cownose.NotFoundError):
        client.chat(HELLO, model="gpt")
    with pytest.raises(cownose.AuthenticationError):
        connect(api_key="wrong").models()
    engines.is_ready = False
    with pytest.raises(cownose.UnavailableError):
        client.chat(HELLO)


def test_a_server_that_is_down_is_a_transport_error(connect):
    with socket.socket() as closed_port, pytest.raises(cownose.TransportError, match="ConnectError"):
        closed_port.bind(("127.0.0.1", 0))
        connect(f"http://127.0.0.1:{closed_port.getsockname()[1]}").models()


def test_failures_before_the_first_token_are_retried(connect, engines):
    engines.script = in_turn(
        lambda request: [failed(request, "overloaded")],
        lambda request: [accepted(request), failed(request, "overloaded")],
        saying("Hi"),
    )
    with connect().stream_chat(HELLO) as stream:
        assert "".join(event.text for event in stream) == "Hi"


@pytest.mark.parametrize(
    ("kind", "error", "attempts"), [("overloaded", cownose.OverloadedError, 3), ("invalid", cownose.BadRequestError, 1)]
)
def test_retries_are_bounded_and_only_for_passing_faults(connect, engines, kind, error, attempts):
    engines.script = lambda request: [failed(request, kind)]
    with pytest.raises(error):
        connect().chat(HELLO)
    assert len(engines.requests) == attempts


def test_a_failure_after_the_first_token_is_raised(connect, engines):
    engines.script = lambda request: [*stalling_after("Hi")(request), failed(request, "internal")]
    with connect().stream_chat(HELLO) as stream:
        assert next(stream).text == "Hi"
        with pytest.raises(cownose.ServerError, match="It was internal"):
            next(stream)
    assert len(engines.requests) == 1


def test_the_sdk_imports_nothing_of_the_server():
    heavy = {"torch", "ray", "numpy", "starlette", "cluster", "engine_core"}
    code = f"import sys; sys.path[:] = {sys.path!r}; import cownose; sys.exit(bool({heavy} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
