import asyncio
import json
from time import perf_counter

import pytest

from cluster.bench.load import Load, Outcome, drive
from cluster.bench.sender import Post, http_sender, read_stream
from cluster.bench.summary import summarize
from cluster.bench.workload import Workload
from cluster.http.app import create_app
from tests.cluster.http.serving import serving
from tests.cluster.pipeline.scripted import HELLO, fresh_model


def test_a_closed_loop_keeps_its_clients_busy_and_no_more():
    in_flight, seen = set(), []

    async def send(request):
        in_flight.add(request)
        seen.append(len(in_flight))
        await asyncio.sleep(0.001)
        in_flight.remove(request)
        return Outcome(output_tokens=request)

    outcomes = asyncio.run(drive(send, range(20), Load(clients=3)))
    assert max(seen) == 3
    assert sorted(each.output_tokens for each in outcomes) == list(range(20))


def test_arrivals_keep_their_rate_and_a_wait_for_a_client_counts():
    async def send(request):
        sent_at = perf_counter()
        await asyncio.sleep(0.001)
        return Outcome([sent_at])

    outcomes = asyncio.run(drive(send, range(200), Load(clients=1, rate=10_000)))
    assert outcomes[-1].started_at - outcomes[0].started_at == pytest.approx(0.02, rel=0.2)
    assert outcomes[-1].token_times[0] - outcomes[-1].started_at > 0.15


def test_a_summary_leaves_out_failures():
    good = [Outcome([i / 1000, i / 1000 + 0.01], 7, 2, 3, None, 0, i / 1000 + 0.01) for i in range(1, 101)]
    summary = summarize(Load(1), [*good, Outcome(error="Full", ended_at=2)])
    assert (summary.requests_per_second, summary.output_tokens_per_second, summary.errors) == (50, 150, {"Full": 1})
    assert [getattr(summary.first_token_ms, name) for name in ("mean", "p50", "p90", "p99")] == [50.5, 50, 90, 99]
    assert (summary.gap_ms.p99, summary.per_token_ms.p50, summary.latency_ms.max) == (10, 5, 110)
    assert summarize(Load(1), [Outcome(error="Full", ended_at=1)]).latency_ms is None


def test_only_events_with_output_are_timed_wherever_the_stream_is_cut():
    role, word = {"delta": {"role": "assistant", "content": ""}}, {"delta": {"content": "a"}}
    frames = [json.dumps({"choices": [each]}) for each in (role, word, word, {"finish_reason": "length"})]
    frames = [f": note\r\ndata: {frame}\r\n\r\n".encode() for frame in frames]
    for cut in range(len(frames[1]) - 4):
        reads = [(1, frames[0] + frames[1][:cut]), (2, frames[1][cut:]), (3, frames[2]), (4, frames[3])]
        assert read_stream(reads) == Outcome([2, 3], output_tokens=2)
    assert read_stream(reads[:-1]).error == "The stream ended early."
    assert "Lost" in read_stream([*reads[:-1], (4, b'data: {"error": {"message": "Lost"}}\n')]).error


def test_every_dialect_is_counted_streamed_or_not():
    bodies = {
        "/v1/chat/completions": {"messages": HELLO, "stream_options": {"include_usage": True}},
        "/v1/messages": {"messages": HELLO, "max_tokens": 9},
        "/v1/responses": {"input": "Hello"},
    }

    async def send_all(url, stream):
        async with http_sender(url) as send:
            return [await send(Post(path, json.dumps(body | stream).encode())) for path, body in bodies.items()]

    with serving(create_app([fresh_model()], tuple)) as url:
        streamed = asyncio.run(send_all(url, {"stream": True}))
        whole = asyncio.run(send_all(url, {"stream_options": None}))
    assert {(each.error, each.prompt_tokens, each.output_tokens) for each in streamed + whole} == {(None, 31, 4)}
    assert [len(each.token_times) for each in streamed + whole] == [3, 3, 3, 0, 0, 0]


def test_runs_share_their_lengths_but_not_their_text():
    workload = Workload(model="m", prompt_tokens=(5, 50), output_tokens=(1, 9), prefix_tokens=8, prefixes=2, chat=False)
    first, second = ([json.loads(post.body)["prompt"].split() for post in workload.posts(30, 1, run)] for run in (0, 1))
    assert workload.posts(30, 1) == workload.posts(30, 1) != workload.posts(30, 2)
    assert list(map(len, first)) == list(map(len, second))
    assert len({tuple(words[:8]) for words in first}) == 2
    assert len({tuple(words[:8]) for words in first + second}) == 4
