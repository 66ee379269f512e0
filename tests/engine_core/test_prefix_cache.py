import pytest

from engine_core.hashing import BlockHasher
from tests.engine_core.fakes import FakeExecutor, Recorder, fake_engine, new_request


def hashes(token_ids, fingerprint=b"weights", **fields):
    hasher = BlockHasher(fingerprint, new_request(token_ids, **fields))
    hasher.update(token_ids)
    return hasher.hashes


def test_hashes_cover_full_blocks_and_depend_on_all_that_came_before():
    first, other = hashes([1] * 47), hashes([2] + [1] * 46)
    assert len(first) == 2
    assert len({*first, *other}) == 4
    assert hashes([1] * 16) == first[:1]


def test_weights_tenant_and_salt_each_make_a_namespace_of_their_own():
    variants = [{}, {"fingerprint": b"other"}, {"tenant": "x"}, {"cache_salt": "x"}]
    assert len({hashes([1] * 16, **variant)[0] for variant in variants}) == len(variants)


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (17, 16), (64, 48), (65, 64)])
def test_a_hit_never_covers_the_last_token(length, cached):
    recorder = Recorder(fake_engine())
    recorder.run(new_request(range(length)))
    assert recorder.run(new_request(range(length)))[0].num_cached_tokens == cached


def test_output_is_cached_for_the_next_turn():
    recorder = Recorder(fake_engine())
    (first,) = recorder.run(new_request(range(10), max_tokens=40))
    assert recorder.run(new_request([*range(10), *first.token_ids, 1]))[0].num_cached_tokens == 48


def test_requests_that_arrive_together_compute_their_prefix_once():
    executor = FakeExecutor()
    recorder = Recorder(fake_engine(executor, max_num_batched_tokens=100))
    recorder.run(*(new_request([*range(320), i], max_tokens=1) for i in range(8)))
    assert sum(chunk.stop - chunk.start for plan in executor.plans for chunk in plan.chunks) == 320 + 8


def test_eviction_takes_the_tail_of_the_least_recently_used():
    recorder = Recorder(fake_engine(kv_cache_tokens=160))
    for token_id, length in [(1, 65), (2, 65), (3, 49)]:
        recorder.run(new_request([token_id] * length, max_tokens=1))
    cached = [recorder.run(new_request([token_id] * 65, max_tokens=1))[0].num_cached_tokens for token_id in (2, 1)]
    assert cached == [64, 32]


def test_prompt_logprobs_do_not_read_the_cache():
    recorder = Recorder(fake_engine())
    recorder.run(new_request(range(40)))
    (output,) = recorder.run(new_request(range(40), prompt_logprobs=0, max_tokens=0))
    assert (output.num_cached_tokens, len(output.prompt_logprobs), output.token_ids) == (0, 39, [])
