import asyncio
from collections import Counter

import pytest

from cluster.routing import flight as flight_module
from engine_core.messages import Pooling
from tests.cluster.routing.rig import drain, generate, is_idle, long_request, until, with_rig
from tests.engine_core.fakes import FakeExecutor, expected_tokens, new_request


def with_prefix(number, tail=0, **fields):
    return new_request([*range(number, number + 512), tail], **{"max_tokens": 2, **fields})


async def served(pool, request):
    """The engine first chosen, and the tokens found in a cache."""
    submission, outputs = await pool.submit([request]), []
    while not (outputs and outputs[-1].finish_reason):
        outputs += await submission.receive()
    assert [token_id for output in outputs for token_id in output.token_ids] == expected_tokens(request)
    return submission.engine_id, sum(output.num_cached_tokens or 0 for output in outputs)


def admitted(executor):
    return [admission.request.id for plan in executor.plans for admission in plan.admissions]


@with_rig
async def test_a_prefix_is_found_by_its_router_and_by_one_that_connects_later(rig):
    engines = [rig.engine(name) for name in "abc"]
    pool = await rig.ready_pool(*engines)
    homes = [(await served(pool, with_prefix(number)))[0] for number in range(8)]
    assert len(set(homes)) > 1
    for router in pool, await rig.ready_pool(*engines):
        await until(lambda router=router: len(router._dispatcher.placer.index) == 8 * 32)
        assert [await served(router, with_prefix(number, 1)) for number in range(8)] == [(id_, 512) for id_ in homes]


@with_rig
async def test_a_burst_with_a_new_prefix_stays_together_even_through_two_routers(rig):
    engines = [rig.engine(name, FakeExecutor(step_seconds=0.01)) for name in "abc"]
    pools = [await rig.ready_pool(*engines), await rig.ready_pool(*reversed(engines))]
    submissions = [await pools[tail % 2].submit([with_prefix(0, tail)]) for tail in range(12)]
    assert len({submission.engine_id for submission in submissions}) == 1


@with_rig
async def test_a_hot_prefix_spreads(rig):
    pool = await rig.ready_pool(rig.engine("a"), rig.engine("b"))
    home, _ = await served(pool, with_prefix(0))
    await until(lambda: is_idle(pool))
    chosen = [(await pool.submit([with_prefix(0, tail, max_tokens=500)])).engine_id for tail in range(60)]
    assert chosen[:10] == [home] * 10
    # The other has 513 tokens to compute, which weigh as much as four requests.
    assert Counter(chosen)[home] == 32


@with_rig
async def test_one_engine_costs_no_hashing_and_is_indexed_once_there_is_a_second(rig, monkeypatch):
    first = rig.engine("a")
    pool = await rig.ready_pool(first)
    index = pool._dispatcher.placer.index
    with monkeypatch.context() as patch:
        patch.setattr(flight_module, "BlockHasher", None)
        await served(pool, with_prefix(0))
    assert not len(index)
    pool.update([first, rig.engine("b")])
    await until(lambda: len(index) == 32)


@with_rig
async def test_round_robin_takes_turns(rig):
    pool = await rig.ready_pool(rig.engine("a"), rig.engine("b"), policy="round_robin", kv_transfer=False)
    results = [await served(pool, with_prefix(0)) for _ in range(4)]
    assert results[0][0] != results[1][0] and [cached for _, cached in results] == [0, 0, 512, 512]


@with_rig
async def test_a_call_of_a_thousand_inputs_spreads_over_engines_of_one_fingerprint(rig):
    engines = [rig.engine(name, fingerprint=name[:1].encode()) for name in ("x1", "x2", "y1", "y2")]
    pool = await rig.ready_pool(*engines)
    requests = [new_request([index, 1], pooling=Pooling()) for index in range(1000)]
    submission = await pool.submit(requests)
    _, ends = await drain(submission, 1000)
    assert all(output.vector for output in ends.values())
    counts = {name: len(admitted(executor)) for name, executor in rig.executors.items() if executor.plans}
    assert {name[0] for name in counts} == {submission.engine_id[0]} and len(counts) == 2
    assert min(counts.values()) > 100


@with_rig
async def test_an_urgent_request_goes_where_only_worse_work_is(rig):
    a, b = (rig.engine(name, FakeExecutor(step_seconds=0.005), max_num_seqs=2) for name in "ab")
    for engine, priority, count in (a, -1, 2), (b, 5, 9):
        await (await rig.ready_pool(engine)).submit(
            [new_request([1], max_tokens=8000, priority=priority) for _ in range(count)]
        )
    pool = await rig.ready_pool(a, b)
    await until(lambda: all(status.running == 2 for status in pool.statuses()))
    assert (await served(pool, new_request([1], priority=-1)))[0] == "b"


@with_rig
async def test_waiting_requests_move_to_an_engine_that_is_idle(rig):
    busy = rig.engine("busy", FakeExecutor(step_seconds=0.01), max_num_seqs=1)
    pool, requests = await rig.ready_pool(busy), [new_request([index]) for index in range(6)]
    running = await pool.submit([long_request()])
    results = asyncio.gather(*(generate(pool, request) for request in requests))
    await asyncio.sleep(0)
    pool.update([busy, rig.engine("idle")])
    assert await results == [expected_tokens(request) for request in requests]
    assert sorted(admitted(rig.executors["idle"])) == sorted(request.id for request in requests)
    running.close()
    await until(lambda: is_idle(pool))


def computed(executor):
    return sum(chunk.stop - chunk.start for plan in executor.plans for chunk in plan.chunks)


@pytest.mark.parametrize("kv_transfer", [True, False])
@with_rig
async def test_a_new_engine_pulls_a_prefix_from_a_full_one_unless_that_is_turned_off(rig, kv_transfer):
    full = rig.engine("full", FakeExecutor(step_seconds=0.01), max_num_seqs=1, max_num_batched_tokens=32)
    pool = await rig.ready_pool(full, kv_transfer=kv_transfer)
    await served(pool, with_prefix(0))
    await pool.submit([long_request()])
    pool.update([full, rig.engine("new")])
    await until(lambda: len(pool._dispatcher.placer.index) >= 32)
    assert await served(pool, with_prefix(0, 1)) == ("new", 512 * kv_transfer)


@with_rig
async def test_roles_split_a_request_and_give_the_same_tokens(rig):
    pool = await rig.ready_pool(rig.engine("p", role="prefill"), rig.engine("d", role="decode", speculation=False))
    assert await served(pool, with_prefix(0, max_tokens=20)) == ("p", 0)
    assert (computed(rig.executors["p"]), computed(rig.executors["d"])) == (513, 20)
    assert await served(pool, with_prefix(0, 1)) == ("d", 512), "the decode engine has the prefix by now"
    await until(lambda: is_idle(pool))


@pytest.mark.parametrize("role", ["prefill", "decode"])
@with_rig
async def test_engines_of_one_role_serve_whole_requests_while_the_other_has_none(rig, role):
    pool = await rig.ready_pool(rig.engine("a", role=role), rig.engine("b", role=role))
    await served(pool, with_prefix(0, max_tokens=20))
    assert sum(len(admitted(executor)) for executor in rig.executors.values()) == 1
