import asyncio
import logging
import threading

import pytest

from engine_core.messages import RequestOutput
from tests.cluster.routing.rig import drain, generate, is_idle, long_request, until, with_rig
from tests.engine_core.fakes import FakeExecutor, expected_tokens, new_request


async def first_tokens(submission):
    """Wait until tokens have arrived, and leave them unread."""
    await until(lambda: any(output.token_ids for output in submission._unread))


def slow():
    return FakeExecutor(step_seconds=0.003)


class Poisoned(FakeExecutor):
    """Dies in any step that computes the request `poison`."""

    def submit(self, plan):
        wait = super().submit(plan)
        if any(self.rows[chunk.row].request.id == "poison" for chunk in plan.chunks):
            raise SystemExit
        return wait


def gated(rig):
    """An executor whose steps go on only while the event is set."""
    executor, gate = slow(), threading.Event()
    submit = executor.submit
    executor.submit = lambda plan: gate.wait(10) and submit(plan)
    gate.set()
    rig.gates.append(gate)
    return executor, gate


@with_rig
async def test_choices_go_on_in_mid_stream_with_each_logprob_and_count_given_once(rig, caplog):
    caplog.set_level(logging.INFO)
    pool = await rig.ready_pool(rig.engine("a", slow()), rig.engine("b", slow()))
    requests = [new_request(range(40), choice=i, max_tokens=80, logprobs=0, prompt_logprobs=0) for i in range(3)]
    submission = await pool.submit(requests)
    await first_tokens(submission)
    rig.servers[submission.engine_id].stop()
    outputs: list[RequestOutput] = []
    while sum(output.finish_reason is not None for output in outputs) < 3:
        outputs += await submission.receive()
    for request in requests:
        own = [output for output in outputs if output.request_id == request.id]
        assert [token_id for output in own for token_id in output.token_ids] == expected_tokens(request)
        assert sum(len(output.logprobs) for output in own) == 80
        assert sum(len(output.prompt_logprobs) for output in own) == 39
        assert sum(output.num_cached_tokens is not None for output in own) == 1
        assert [output.finish_reason for output in own if output.finish_reason] == ["length"]
        assert f"Request {request.id} lost engine {submission.engine_id}" in caplog.text


@with_rig
async def test_a_stream_waits_for_the_engine_that_replaces_the_only_one(rig):
    demands, request = [], new_request([1], max_tokens=60)
    pool = await rig.ready_pool(rig.engine("a", slow()), on_demand=lambda: demands.append(1))
    submission = await pool.submit([request])
    await first_tokens(submission)
    rig.servers["a"].stop()
    await until(lambda: demands)
    pool.update([rig.engine("b")])
    assert (await drain(submission))[0] == {request.id: expected_tokens(request)}


@with_rig
async def test_that_wait_ends(rig):
    pool, request = await rig.ready_pool(rig.engine("a"), wait_seconds=0.1), long_request()
    submission = await pool.submit([request])
    rig.servers["a"].stop()
    assert "no other came up within 0.1 s" in (await drain(submission))[1][request.id].failure.message


@with_rig
async def test_only_a_request_that_has_produced_nothing_moves_to_other_weights(rig):
    old = rig.engine("old", slow(), max_num_seqs=1)
    pool, begun, queued = await rig.ready_pool(old, wait_seconds=0.2), long_request(), new_request([1])
    first, second = await pool.submit([begun]), await pool.submit([queued])
    await first_tokens(first)
    rig.servers["old"].stop()
    pool.update([rig.engine("new", fingerprint=b"other")])
    assert (await drain(second))[0] == {queued.id: expected_tokens(queued)}
    assert "same weights" in (await drain(first))[1][begun.id].failure.message


@with_rig
async def test_a_stream_goes_on_at_hardware_that_stores_its_cache_another_way(rig):
    pool, request = await rig.ready_pool(rig.engine("old", slow()), wait_seconds=2), long_request()
    submission = await pool.submit([request])
    await first_tokens(submission)
    rig.servers["old"].stop()
    pool.update([rig.engine("new", layout=b"fixed point")])
    assert (await drain(submission))[0][request.id] == expected_tokens(request)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@with_rig
async def test_a_request_that_kills_engines_fails_and_its_batch_mates_do_not(rig):
    pool = await rig.ready_pool(rig.engine("0", Poisoned(step_seconds=0.001)))
    mates = [new_request([index], max_tokens=70) for index in range(5)]
    results = asyncio.gather(*(generate(pool, mate) for mate in mates))
    await asyncio.sleep(0)
    poisoned = asyncio.create_task(drain(await pool.submit([new_request([9], id="poison")])))
    while not (results.done() and poisoned.done()):
        if not pool.is_ready:
            pool.update([rig.engine(str(len(rig.servers)), Poisoned(step_seconds=0.001))])
            await until(lambda: pool.is_ready or not rig.servers[str(len(rig.servers) - 1)].thread.is_alive())
        await asyncio.sleep(0.01)
    assert "kept being lost" in poisoned.result()[1]["poison"].failure.message
    assert results.result() == [expected_tokens(mate) for mate in mates]
    assert len(rig.servers) == 4


@with_rig
async def test_streams_leave_a_stuck_engine_which_is_taken_back_when_it_moves_again(rig):
    executor, gate = gated(rig)
    stuck, request = rig.engine("a", executor), new_request([1], max_tokens=100)
    pool = await rig.ready_pool(stuck, hang_seconds=1.4)
    await generate(pool, new_request(range(600), max_tokens=5))
    submission = await pool.submit([request])
    await first_tokens(submission)
    gate.clear()
    pool.update([stuck, rig.engine("b")])
    assert (await drain(submission))[0] == {request.id: expected_tokens(request)}
    gate.set()
    await until(lambda: [status.state for status in pool.statuses()] == ["ready", "ready"] and is_idle(pool))


@with_rig
async def test_a_long_step_of_the_only_engine_is_waited_for(rig):
    executor, gate = gated(rig)
    pool, request = await rig.ready_pool(rig.engine("a", executor), hang_seconds=0.1), new_request([1], max_tokens=30)
    submission = await pool.submit([request])
    await first_tokens(submission)
    gate.clear()
    await asyncio.sleep(0.5)
    assert pool.is_ready
    gate.set()
    assert (await drain(submission))[0] == {request.id: expected_tokens(request)}


@with_rig
async def test_a_draining_engine_hands_its_streams_over_and_stops(rig):
    old, request = rig.engine("old", FakeExecutor(step_seconds=0.05)), new_request([1], max_tokens=300)
    pool = await rig.ready_pool(old)
    submission = await pool.submit([request])
    await first_tokens(submission)
    pool.update([old, rig.engine("new")])
    rig.servers["old"].drain()
    await until(lambda: not rig.servers["old"].thread.is_alive())
    assert len(rig.executors["old"].plans) < 100
    assert (await drain(submission))[0] == {request.id: expected_tokens(request)}


@with_rig
async def test_an_unlisted_engine_finishes_what_no_other_can_take_and_gets_no_more(rig):
    pool, request = await rig.ready_pool(rig.engine("old")), new_request([1], max_tokens=200)
    submission = await pool.submit([request])
    await first_tokens(submission)
    pool.update([])
    assert not pool.is_ready and [status.state for status in pool.statuses()] == ["draining"]
    pool.update([rig.engine("new", fingerprint=b"other")])
    assert (await pool.submit([long_request()])).engine_id == "new"
    assert (await drain(submission))[0] == {request.id: expected_tokens(request)}
    assert [status.id for status in pool.statuses()] == ["new"]
