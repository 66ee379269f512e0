"""Sliding windows, recurrent state, images, adapters and pooling, as the scheduler sees them."""

import pytest

from engine_core.messages import Adapter, Image, Pooling
from engine_core.trailing import RecurrentState, Window
from tests.engine_core.fakes import FakeExecutor, Recorder, fake_engine, new_request


def spans(executor):
    return [[(chunk.start, chunk.stop) for chunk in plan.chunks] for plan in executor.plans]


def image(offset, digest=b"cat"):
    return Image(digest=digest, offset=offset, length=20, height=0, width=0, pixels=b"")


def test_a_window_holds_only_the_blocks_that_it_can_see():
    recorder = Recorder(fake_engine(FakeExecutor(trailing_kinds=[Window(32)]), speculation=False))
    recorder.add(new_request(range(1000), max_tokens=50))
    recorder.step(20)
    (cache,) = recorder.engine._scheduler._trailing
    assert cache.pool.size - cache.pool.num_free == 3


@pytest.mark.parametrize("kind", [Window(32), RecurrentState()])
def test_a_next_turn_and_further_choices_reuse_a_trailing_cache(kind):
    recorder = Recorder(fake_engine(FakeExecutor(trailing_kinds=[kind])))
    first, second = recorder.run(*(new_request(range(100), choice=choice, max_tokens=70) for choice in (0, 1)))
    assert second.num_cached_tokens == 96
    assert recorder.run(new_request([*range(100), *first.token_ids, 7]))[0].num_cached_tokens == 160


def test_recurrent_state_is_kept_where_prompts_were_seen_to_branch():
    recorder = Recorder(fake_engine(FakeExecutor(trailing_kinds=[RecurrentState()])))
    cached = [recorder.run(new_request([*range(70), *[user] * 40]))[0].num_cached_tokens for user in range(3)]
    assert cached == [0, 0, 64]


def test_a_step_encodes_no_more_images_than_its_budget():
    executor = FakeExecutor()
    Recorder(fake_engine(executor)).run(new_request([1] * 90, images=(image(5), image(30), image(55)), max_tokens=1))
    assert spans(executor) == [[(0, 30)], [(30, 55)], [(55, 90)]]


def test_only_the_same_image_and_the_same_adapter_hit_the_cache():
    recorder = Recorder(fake_engine())
    variants = [
        {"images": (image(20),)},
        {"images": (image(20),)},
        {"images": (image(20, b"dog"),)},
        {"images": (image(21),)},
        {"adapter": Adapter(b"one", "folder")},
        {"adapter": Adapter(b"one", "copy")},
        {"adapter": Adapter(b"two", "folder")},
    ]
    cached = [recorder.run(new_request([1] * 70, **variant))[0].num_cached_tokens for variant in variants]
    assert cached == [0, 64, 16, 16, 0, 64, 0]


@pytest.mark.parametrize(
    ("num_streams", "sizes"), [(0, [100] * 4), (4, [100, 89, 81, 80, 50]), (20, [100, 67, 55, 50, 50, 50, 28])]
)
def test_a_prompts_later_tokens_get_less_of_a_step_that_others_wait_for(num_streams, sizes):
    executor, config = FakeExecutor(), {"max_num_batched_tokens": 100 + num_streams, "speculation": False}
    streams = [new_request([2], max_tokens=len(sizes)) for _ in range(num_streams)]
    Recorder(fake_engine(executor, doubling_context=200, **config)).run(*streams, new_request([1] * 400, max_tokens=1))
    assert [stop - start for *_, (start, stop) in spans(executor)] == sizes


def test_a_bidirectional_prompt_is_never_split_and_ends_with_its_vector():
    executor = FakeExecutor()
    engine = fake_engine(executor, whole_prompts=True, max_num_batched_tokens=64, enable_prefix_caching=False)
    outputs = Recorder(engine).run(*(new_request([1] * length, pooling=Pooling()) for length in (30, 20, 40)))
    assert spans(executor) == [[(0, 30), (0, 20)], [(0, 40)]]
    assert {(output.vector, output.finish_reason, len(output.token_ids)) for output in outputs} == {
        (b"pool", "stop", 0)
    }
