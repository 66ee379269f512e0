"""What an engine tells routers beside tokens: its load, its statistics, and whose steps it is taking."""

import time
from concurrent.futures import Future

import pytest

from engine_core.executor import ChunkResult
from engine_core.messages import MAX_PRIORITY_LOADS, Failure, PriorityLoad
from engine_core.stats import GpuStats
from tests.engine_core.fakes import Clock, FakeExecutor, Recorder, expected_tokens, fake_engine, new_request


def timed_engine(**config):
    """Each step takes a quarter of a second."""
    clock, executor = Clock(), FakeExecutor()
    submit = executor.submit

    def timed(plan):
        clock.now += 0.25
        return submit(plan)

    executor.submit = timed
    return Recorder(fake_engine(executor, clock=clock, speculation=False, **config))


def test_load_is_given_by_priority_and_is_the_same_object_while_nothing_changes():
    recorder = Recorder(fake_engine(max_num_seqs=1, speculation=False))
    recorder.add(new_request([1] * 20, priority=1), *(new_request([2] * 32, priority=5) for _ in range(2)))
    recorder.step()
    load = recorder.engine.load()
    assert load.priorities == (PriorityLoad(1, 1, 0, 1, 2), PriorityLoad(5, 0, 2, 64, 4))
    recorder.step()
    assert recorder.engine.load() is load


def test_many_priorities_are_folded_into_the_last_entry():
    recorder = Recorder(fake_engine(max_num_seqs=3))
    recorder.add(*(new_request([1] * 16, priority=priority) for priority in range(50)))
    recorder.step()
    levels = recorder.engine.load().priorities
    assert [level.priority for level in levels] == list(range(MAX_PRIORITY_LOADS))
    assert (levels[-1].waiting, levels[-1].pending_tokens) == (43, 43 * 16)


def test_speeds_times_and_tokens_are_measured():
    recorder = timed_engine(max_num_seqs=1)
    recorder.run(new_request(range(40), max_tokens=5), new_request(range(72), max_tokens=3, is_replay=True))
    recorder.run(new_request([7] * 40, max_tokens=1), new_request([8] * 40, max_tokens=1))
    load, stats = recorder.engine.load(), recorder.engine.stats()
    assert load.prefill_tokens_per_second > 0
    assert load.step_seconds == 0.25
    assert (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens) == (192, 32, 10)
    assert (stats.replays, stats.finished) == (1, {"length": 4})
    assert (sum(stats.inter_token_time.counts), stats.inter_token_time.total) == (6, 1.5)
    assert (sum(stats.time_to_first_token.counts), stats.time_to_first_token.total) == (4, 0.25 + 1 + 0.25 + 0.5)
    assert (sum(stats.queue_time.counts), stats.queue_time.total) == (3, 0.75 + 0 + 0.25)


def test_prefill_speed_counts_only_steps_that_compute_prompts():
    recorder = timed_engine()
    recorder.run(new_request(range(100), max_tokens=9))
    assert recorder.engine.load().prefill_tokens_per_second == 400


def test_a_failure_is_counted_and_logged_with_its_id_but_not_its_text(caplog):
    executor = FakeExecutor()
    executor.submit = lambda plan: lambda: [ChunkResult(failure=Failure("nan", "the prompt's secret"))]
    recorder = Recorder(fake_engine(executor))
    recorder.run(new_request([1], id="r\n1"))
    assert recorder.engine.stats().nan_failures == 1
    assert caplog.messages == ["Request 'r\\n1' failed: nan."]


def test_a_slow_gpu_reading_holds_nothing_up():
    reading = Future()
    engine = fake_engine(read_gpu=lambda: reading.result(10))
    assert engine.stats().gpu is engine.stats().gpu is None
    reading.set_result(GpuStats(1, 2, 0.5))
    deadline = time.monotonic() + 10
    while engine.stats().gpu != reading.result():
        assert time.monotonic() < deadline
        time.sleep(0.001)
    engine.close()


@pytest.mark.parametrize("depth", [1, 2])
def test_a_suspect_shares_no_step_and_its_turn_is_known_before_it_starts(depth):
    executor = FakeExecutor(depth)
    recorder = Recorder(fake_engine(executor))
    requests = [new_request([index] * 30, max_tokens=20, is_suspect=index % 2 == 1) for index in range(5)]
    recorder.add(*requests)
    engine = recorder.engine
    while engine.has_work:
        announced, count = engine.solo, len(executor.plans)
        recorder.step()
        assert engine.solo is announced or not engine._in_flight
        for plan in executor.plans[count:]:
            specs = [executor.rows[chunk.row].request for chunk in plan.chunks]
            specs += [admission.request for admission in plan.admissions]
            assert all(spec is announced.spec if announced else not spec.is_suspect for spec in specs)
    assert [recorder.outputs[request.id].token_ids for request in requests] == list(map(expected_tokens, requests))


def test_an_urgent_request_cuts_a_suspects_turn_short():
    recorder = Recorder(fake_engine(speculation=False))
    recorder.add(new_request([1], is_suspect=True))
    recorder.step(2)
    recorder.add(urgent := new_request([2], priority=-1))
    recorder.step(2)
    assert recorder.outputs[urgent.id].token_ids
