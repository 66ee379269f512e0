import asyncio
import time
from collections import Counter

import pytest

from cluster.routing import submission as submission_module
from cluster.routing.interface import NoEngineError
from tests.cluster.routing.rig import drain, generate, is_idle, long_request, until, with_rig
from tests.engine_core.fakes import FakeExecutor, expected_tokens, new_request


@with_rig
async def test_concurrent_calls_each_get_their_own_tokens(rig):
    pool = await rig.ready_pool(rig.engine("a"), rig.engine("b"))
    requests = [new_request([index, 5], max_tokens=index + 1) for index in range(40)]
    results = await asyncio.gather(*(generate(pool, request) for request in requests))
    assert results == [expected_tokens(request) for request in requests]
    await until(lambda: is_idle(pool))


@with_rig
async def test_a_burst_is_spread_before_any_engine_has_reported(rig):
    pool = await rig.ready_pool(rig.engine("a"), rig.engine("b"))
    submissions = [await pool.submit([long_request()]) for _ in range(10)]
    assert Counter(submission.engine_id for submission in submissions) == {"a": 5, "b": 5}


@with_rig
async def test_a_call_waits_for_the_first_engine(rig):
    pool, request = rig.pool(), new_request([1])
    waiting = asyncio.create_task(generate(pool, request))
    await asyncio.sleep(0.01)
    assert not pool.is_ready and not waiting.done()
    pool.update([rig.engine("a")])
    assert await waiting == expected_tokens(request)


@with_rig
async def test_the_wait_for_an_engine_ends(rig):
    with pytest.raises(NoEngineError, match="No engine of fake"):
        await rig.pool(wait_seconds=0.01).info()


@with_rig
async def test_the_limits_are_those_that_every_engine_keeps(rig):
    pool = await rig.ready_pool(rig.engine("a", max_model_len=512), rig.engine("b", max_model_len=256))
    assert (await pool.info()).max_model_len == 256


@with_rig
async def test_an_aborted_request_is_heard_of_no_more_and_its_sibling_goes_on(rig):
    pool = await rig.ready_pool(rig.engine("a"))
    aborted, kept = long_request(), new_request([3], max_tokens=60)
    submission = await pool.submit([aborted, kept])
    await until(lambda: pool.statuses()[0].running)
    submission.abort(aborted.id)
    tokens, _ = await drain(submission)
    assert tokens == {kept.id: expected_tokens(kept)}
    await until(lambda: is_idle(pool))


@with_rig
async def test_closing_frees_the_engine(rig):
    pool = await rig.ready_pool(rig.engine("a", FakeExecutor(step_seconds=0.01), max_num_seqs=1))
    submission = await pool.submit([long_request(), long_request()])
    await until(lambda: pool.statuses()[0].kv_blocks_used)
    submission.close()
    submission.close()
    await until(lambda: is_idle(pool))


@with_rig
async def test_cancelled_receives_lose_nothing(rig):
    pool, request, tokens = await rig.ready_pool(rig.engine("a")), new_request([1], max_tokens=50), []
    submission = await pool.submit([request])
    while len(tokens) < 50:
        receiving = asyncio.create_task(submission.receive())
        await asyncio.sleep(0.0005)
        if not receiving.cancel():
            tokens += [token_id for output in receiving.result() for token_id in output.token_ids]
    assert tokens == expected_tokens(request)


@with_rig
async def test_a_request_that_cannot_be_encoded_fails_alone(rig):
    pool, bad, good = await rig.ready_pool(rig.engine("a")), new_request([1], cache_salt="\ud800"), new_request([1])
    _, ends = await drain(await pool.submit([bad]))
    assert ends[bad.id].failure.kind == "invalid"
    assert await generate(pool, good) == expected_tokens(good)


@with_rig
async def test_a_client_that_stops_reading_loses_its_call_and_slows_no_one(rig, monkeypatch):
    monkeypatch.setattr(submission_module, "MAX_UNREAD_OUTPUTS", 101)
    pool, reading = await rig.ready_pool(rig.engine("a")), new_request([1], max_tokens=90)
    stalled = await pool.submit([long_request(), long_request()])
    assert await generate(pool, reading) == expected_tokens(reading)
    await until(lambda: is_idle(pool))
    outputs = await stalled.receive()
    assert len(outputs) == 101 + 2
    assert all("stopped reading" in output.failure.message for output in outputs[-2:])


@with_rig
async def test_a_backlog_of_frames_does_not_hold_the_loop(rig):
    executor = FakeExecutor()
    pool = await rig.ready_pool(rig.engine("a", executor, speculation=False))
    submission = await pool.submit([new_request([1], max_tokens=500)])
    while len(executor.plans) < 500:
        time.sleep(0.01)  # Blocks the loop, so that the frames pile up.
    assert len(await submission.receive()) < 200


@with_rig
async def test_demand_is_signalled_only_while_requests_wait_for_an_engine(rig):
    demands, request = [], new_request([1])
    pool = rig.pool(on_demand=lambda: demands.append(pool.is_ready))
    pool.update([])
    await asyncio.sleep(0.05)
    assert not demands
    waiting = asyncio.create_task(generate(pool, request))
    await until(lambda: demands)
    pool.update([rig.engine("a")])
    assert await waiting == expected_tokens(request)
    assert not any(demands)


@with_rig
async def test_each_engine_s_stats_arrive(rig):
    pool = await rig.ready_pool(rig.engine("a"), rig.engine("b"))
    await generate(pool, new_request([1], max_tokens=7))
    await until(lambda: sorted(stats.generated_tokens for stats in pool.stats().values()) == [0, 7])
    assert pool.stats().keys() == {"a", "b"}
