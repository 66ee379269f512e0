"""What a client sees of a real server."""

import asyncio
import ipaddress

import grpc
import openai
import psutil
import pytest

from cownose import AsyncClient, Client
from tests.e2e.servers import KEY, MODEL, Stream, blocks_held_after_leaving, client, complete, story

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 20}


def test_the_openai_client_and_the_sdk_stream_the_same_answer(server):
    chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY).chat.completions
    chunks = list(chat.create(model=MODEL, messages=QUESTION, stream=True, **GREEDY))
    answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in answer and len(chunks) > 2
    assert chat.create(model=MODEL, messages=QUESTION, **GREEDY).choices[0].message.content == answer

    with Client(server.url, api_key=KEY) as sdk, sdk.stream_chat(QUESTION, **GREEDY) as stream:
        assert "".join(event.text for event in stream) == answer

    async def ask():
        async with AsyncClient(server.url, api_key=KEY) as sdk, sdk.stream_chat(QUESTION, **GREEDY) as stream:
            return "".join([event.text async for event in stream])

    assert asyncio.run(ask()) == answer


def test_an_urgent_request_preempts_and_the_victim_still_ends_with_its_own_tokens(server):
    requests = [story(250, priority=9, seed=seed) for seed in (1, 2)]
    streams = [Stream(server.http, request) for request in requests]
    urgent = Stream(server.http, story(2000, priority=0))
    [engine] = server.engines()
    assert (engine["running"], engine["waiting"]) == (2, 1), "it streams while both others are unfinished"
    urgent.response.close()
    assert streams[1].finish() == complete(server.http, requests[1])
    streams[0].finish()
    assert [stream.events[-1]["choices"][0]["finish_reason"] for stream in streams] == ["length", "length"]
    server.wait_until_idle()


def test_bad_input_gets_a_4xx_that_names_the_cause_and_harms_no_stream(server):
    bystander = Stream(server.http, story(100))
    for body, status, cause in [
        ({"content": b'{"prompt": "a"'}, 400, "JSON"),
        ({"json": {"prompt": "a", "max_tokens": "many"}}, 400, "max_tokens"),
        ({"json": {"prompt": "a", "model": "another"}}, 404, "another"),
        ({"json": {"prompt": [1, 10**6]}}, 400, "token id 1000000"),
        ({"json": {"prompt": [1, -1]}}, 400, "prompt"),
        ({"json": {"prompt": "word " * 3000}}, 400, "maximum context length is 2048"),
    ]:
        response = server.http.post("/v1/completions", **body)
        assert response.status_code == status and cause in response.json()["error"]["message"]
    assert bystander.finish() == complete(server.http, story(100))
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_row_at_once(server, stream):
    assert blocks_held_after_leaving(server.http, story(2000, stream=stream)) < 60, "it ran on, towards 125 blocks"


def test_only_health_is_open_without_the_key(server):
    stranger = client(server.url, key="wrong")
    assert stranger.get("/health").status_code == 200
    assert stranger.get("/cluster").status_code == 401
    assert stranger.post("/v1/completions", json=story(1)).status_code == 401


def test_what_listens_beyond_loopback_asks_for_rays_token(server):
    exposed = [
        (process.name(), connection.laddr.port)
        for process in server.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN and not is_loopback(connection.laddr.ip)
    ]
    assert len(exposed) == 3, "HAProxy's metrics, and the gRPC port of each replica"
    for name, port in exposed:
        if "HAProxy" in name:
            assert client(f"http://127.0.0.1:{port}").get("/metrics").status_code in (401, 403)
        else:
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=10)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_rays_usage_reporter_does_not_run_and_every_connection_is_on_loopback(server):
    for process in server.processes():
        assert not any(part.endswith("dashboard.py") for part in process.cmdline())
        assert all(is_loopback(connection.raddr.ip) for connection in process.net_connections() if connection.raddr)


def is_loopback(ip):
    return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback
