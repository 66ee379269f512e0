import asyncio
import functools
import inspect
import time
from collections import Counter, defaultdict
from contextlib import ExitStack

import pytest

from cluster.routing import submission as submission_module
from cluster.routing.interface import NoEngineError
from cluster.routing.link import EngineAddress
from cluster.routing.pool import EnginePool
from tests.engine_core.fakes import FakeExecutor, expected_tokens, new_request
from tests.engine_core.test_server import running_server


class Rig:
    """A pool, and fake engines behind real sockets."""

    def __init__(self, stack):
        self.stack = stack
        self.servers = {}

    def pool(self, **options):
        pool = EnginePool("fake", **options)
        self.stack.callback(pool.close)
        return pool

    def engine(self, name, executor=None, **config):
        server = self.servers[name] = self.stack.enter_context(running_server(executor, **config))
        return EngineAddress(id=name, node="127.0.0.1", pid=1, endpoint=server.endpoint)

    async def ready_pool(self, *addresses, **options):
        pool = self.pool(**options)
        pool.update(addresses)
        await until(lambda: all(status.state == "ready" for status in pool.statuses()))
        return pool


def with_rig(test):
    async def run(**fixtures):
        with ExitStack() as stack:
            async with asyncio.timeout(20):
                await test(Rig(stack), **fixtures)

    wrapper = functools.wraps(test)(lambda **fixtures: asyncio.run(run(**fixtures)))
    signature = inspect.signature(test)
    wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return wrapper


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def drain(submission, count=1):
    """Return each request's tokens, and its last output."""
    tokens, ends = defaultdict(list), {}
    while len(ends) < count:
        for output in await submission.receive():
            assert output.request_id not in ends
            tokens[output.request_id] += output.token_ids
            if output.finish_reason:
                ends[output.request_id] = output
    return tokens, ends


async def generate(pool, request):
    tokens, _ = await drain(await pool.submit([request]))
    return tokens[request.id]


def long_request():
    return new_request([1, 2], max_tokens=8000)


def is_idle(pool):
    return all(status.running == status.waiting == status.kv_blocks_used == 0 for status in pool.statuses())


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
