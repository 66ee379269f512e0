"""Bounds, deadlines, and who is served when far more arrives than can be. Time is counted in steps."""

import random
from collections import Counter

import pytest

from engine_core.messages import Image
from tests.engine_core.fakes import Clock, FakeExecutor, Recorder, fake_engine, new_request

ROWS, TOKENS = 8, 16
TEN_TIMES_CAPACITY = 10 * ROWS // TOKENS


def busy_engine(depth=1):
    limits = {"max_num_seqs": ROWS, "max_num_batched_tokens": 128, "max_waiting_requests": 32}
    return Recorder(fake_engine(FakeExecutor(depth), kv_cache_tokens=512, speculation=False, **limits))


def ordinary(rng, **fields):
    return new_request(rng.choices(range(1000), k=40), max_tokens=TOKENS, **fields)


def was_shed(output):
    return bool(output.failure) and output.failure.kind == "overloaded"


def test_at_ten_times_capacity_only_the_worst_priority_is_shed_and_the_queue_stays_bounded():
    rng, recorder, requests = random.Random(0), busy_engine(), []
    for step in range(200):
        arrivals = [ordinary(rng, priority=9) for _ in range(TEN_TIMES_CAPACITY)]
        arrivals += [ordinary(rng, priority=1)] if step % 5 == 0 else []
        requests += arrivals
        recorder.add(*arrivals)
        assert len(recorder.engine._requests) <= ROWS + 32
        recorder.step()
    shed = Counter(request.priority for request in requests if was_shed(recorder.outputs[request.id]))
    assert shed.keys() == {9} and shed[9] == recorder.engine.stats().sheds > 800
    assert not any(output.token_ids for output in recorder.outputs.values() if was_shed(output))


@pytest.mark.parametrize("depth", [1, 2])
def test_at_ten_times_capacity_an_urgent_prompt_waits_at_most_two_more_steps(depth):
    rng = random.Random(1)

    def steps_to_first_token(recorder, arrivals):
        recorder.add(urgent := new_request(rng.choices(range(1000), k=100), priority=-1, max_tokens=1))
        for count in range(1, 100):
            recorder.add(*(ordinary(rng) for _ in range(arrivals)))
            recorder.step()
            if recorder.outputs[urgent.id].token_ids:
                return count

    idle, recorder = steps_to_first_token(busy_engine(depth), 0), busy_engine(depth)
    for _ in range(10):
        for _ in range(rng.randint(10, 20)):
            recorder.add(*(ordinary(rng) for _ in range(TEN_TIMES_CAPACITY)))
            recorder.step()
        assert steps_to_first_token(recorder, TEN_TIMES_CAPACITY) <= idle + 2
    assert recorder.engine.stats().preemptions


def test_at_ten_times_capacity_a_quiet_tenant_is_never_shed_and_waits_only_for_a_row():
    rng, recorder, sent = random.Random(2), busy_engine(), {}
    for step in range(300):
        recorder.add(*(ordinary(rng, tenant="flood") for _ in range(TEN_TIMES_CAPACITY)))
        if step % 10 == 0:
            recorder.add(request := ordinary(rng, tenant="quiet"))
            sent[request.id] = step
        recorder.step()
        assert all(recorder.outputs[name].token_ids or step - at <= TOKENS + 2 for name, at in sent.items())


def test_a_stream_is_shed_only_after_all_others_at_its_priority():
    recorder = Recorder(fake_engine(max_waiting_requests=2))
    fresh, streams = new_request([1], tenant="b"), [new_request([1], output_token_ids=[5]) for _ in range(2)]
    assert [was_shed(output) for output in recorder.run(fresh, *streams)] == [True, False, False]


def test_the_queue_is_bounded_in_bytes_at_the_cost_of_the_tenant_that_takes_most():
    image = Image(digest=b"d", offset=0, length=1, height=100, width=100, pixels=bytes(30_000))
    large = [new_request([1, 2], images=(image,), tenant="a") for _ in range(2)]
    small = [new_request([1, 2], tenant="b") for _ in range(5)]
    outputs = Recorder(fake_engine(max_waiting_bytes=60_500)).run(*large, *small)
    assert [was_shed(output) for output in outputs] == [False, True] + [False] * 5


def test_large_sampling_parameters_count_toward_the_bound():
    requests = [new_request([1], logit_bias=dict.fromkeys(range(1000), 1.0)) for _ in range(2)]
    assert list(map(was_shed, Recorder(fake_engine(max_waiting_bytes=150_000)).run(*requests))) == [False, True]


def test_one_request_larger_than_the_bound_is_still_served():
    assert Recorder(fake_engine(max_waiting_bytes=1)).run(new_request([1] * 100))[0].finish_reason == "length"


def test_waiting_too_long_is_overload_and_running_too_long_is_an_abort(caplog):
    clock = Clock()
    recorder = Recorder(fake_engine(max_num_seqs=1, max_queue_seconds=5, max_request_seconds=20, clock=clock))
    recorder.add(new_request([1], id="running", max_tokens=1000))
    recorder.step()
    recorder.add(
        new_request([2], id="moved", age=3),
        new_request([3], id="waiting"),
        new_request([4], id="stream", output_token_ids=[5]),
    )
    endings = []
    for clock.now in (1, 2, 5, 19, 20):
        recorder.step()
        endings.append(sorted(name for name, output in recorder.outputs.items() if output.finish_reason))
    assert endings[:4] == [[], ["moved"], ["moved", "waiting"], ["moved", "waiting"]]
    assert was_shed(recorder.outputs["moved"]) and was_shed(recorder.outputs["waiting"])
    assert recorder.outputs["running"].finish_reason == recorder.outputs["stream"].finish_reason == "abort"
    assert not recorder.outputs["running"].handed_back
    assert recorder.engine.stats().missed_deadlines == 2 and "'running'" in caplog.text
