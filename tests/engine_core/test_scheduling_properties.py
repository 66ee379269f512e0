"""Random traffic against a small pool: whatever the scheduler does, the invariants hold and the tokens are right."""

import random
from collections import Counter

import pytest
from msgspec.structs import astuple

from engine_core.request import Status
from engine_core.trailing import RecurrentState, Window
from tests.engine_core.fakes import FakeExecutor, Recorder, expected_tokens, fake_engine, new_request

SPREAD = 3  # Few distinct tokens, so that drafts are often proposed, and often right.


def random_request(rng, prefixes):
    prompt = rng.choice(prefixes)[: rng.randint(0, 70)] + [rng.randint(100, 102) for _ in range(rng.randint(1, 20))]
    return new_request(
        prompt,
        max_tokens=rng.choice([0, 1, 2, 17, 40, 60]),
        seed=rng.randint(0, 2),
        priority=rng.choice([0, 0, 1, 2.5]),
        tenant=rng.choice("aab"),
        stop_token_ids=rng.choice([(), (), (), (101,)]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )


def check_blocks(engine):
    pool, running = engine._pool, engine._scheduler.running.values()
    held = Counter(block for request in running for block in request.block_ids)
    assert pool._holders == [held[block] for block in range(pool.size)]
    assert sorted([*pool._blank, *pool._evictable, *pool._reserved, *held]) == list(range(pool.size))
    assert {block: key for key, block in pool._block_of.items()} == {
        block: key for block, key in enumerate(pool._hash_of) if key is not None
    }


def check_priorities(before, engine):
    """No one was admitted past a better request, and no one was preempted while a worse one ran on."""
    waiting = [request for request in engine._requests.values() if request.status is not Status.RUNNING]
    for request in engine._scheduler.running.values():
        if before.get(request) is not Status.RUNNING:
            assert all(request.spec.priority <= other.spec.priority for other in waiting)
        else:
            assert all(request.rank < other.rank for other in waiting if before.get(other) is Status.RUNNING)


@pytest.mark.parametrize("seed", range(100))
def test_random_traffic_leaks_nothing_and_gives_each_request_its_own_tokens(seed):
    rng = random.Random(seed)
    kinds = rng.choice([(), (), (Window(5),), (RecurrentState(),), (Window(33), RecurrentState())])
    executor = FakeExecutor(depth=rng.choice([1, 2]), spread=SPREAD, trailing_kinds=kinds)
    budget = rng.choice([3, 16, 50, 512])
    engine = fake_engine(
        executor,
        kv_cache_tokens=rng.choice([160, 256, 1024]),
        max_num_seqs=rng.choice([1, 3, 8]),
        max_num_batched_tokens=budget,
        max_waiting_requests=rng.choice([4, 100]),
        enable_prefix_caching=rng.random() < 0.8,
        speculation=rng.random() < 0.6,
    )
    recorder, requests = Recorder(engine), []
    prefixes = [[rng.randint(100, 102) for _ in range(70)] for _ in range(2)]
    for tick in range(100_000):
        if tick < 200 and rng.random() < 0.2:
            requests.append(random_request(rng, prefixes))
            recorder.add(requests[-1])
        if requests and tick < 200 and rng.random() < 0.03:
            engine.abort(rng.choice(requests).id)
        before = {request: request.status for request in engine._requests.values()}
        recorder.step()
        check_blocks(engine)
        check_priorities(before, engine)
        if tick >= 200 and not engine.has_work:
            break

    assert astuple(engine.load())[:5] == (0, 0, 0, 0, ())
    assert all(cache.pool.num_free == cache.pool.size for cache in engine._scheduler._trailing)
    for plan in executor.plans:
        assert sum(chunk.stop - chunk.start + len(chunk.draft_token_ids) for chunk in plan.chunks) <= budget
    for request in requests:
        output, expected = recorder.outputs[request.id], expected_tokens(request, SPREAD)
        if output.finish_reason in ("abort", "error"):
            assert output.token_ids == expected[: len(output.token_ids)]
            continue
        assert output.token_ids == expected
        stopped = bool(expected) and expected[-1] in request.sampling.stop_token_ids
        assert output.finish_reason == ("stop" if stopped else "length")
        if request.sampling.prompt_logprobs is not None:
            assert [-entry.logprob for entry in output.prompt_logprobs] == request.prompt_token_ids[1:]
