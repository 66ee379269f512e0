from concurrent.futures import Future

from tests.engine_core.fakes import FakeExecutor, Recorder, expected_tokens, fake_engine, new_request


def admitted(executor):
    return [admission.request.id for plan in executor.plans for admission in plan.admissions]


def kinds(output):
    return [event.kind for event in output.events]


def test_better_priority_goes_first_and_equals_keep_their_order():
    executor = FakeExecutor()
    arrivals = {"A": 5, "B": 9, "C": 5, "D": 9}
    Recorder(fake_engine(executor, max_num_seqs=1)).run(
        *(new_request([1], id=k, priority=v) for k, v in arrivals.items())
    )
    assert admitted(executor) == ["A", "C", "B", "D"]


def test_an_urgent_request_takes_the_row_of_the_latest_of_the_worst():
    recorder = Recorder(fake_engine(max_num_seqs=3))
    slow = [new_request([i] * 20, priority=priority, max_tokens=50) for i, priority in enumerate([9, 9, 5])]
    recorder.add(*slow)
    recorder.step(5)
    recorder.add(urgent := new_request([7] * 30))
    recorder.step()
    assert len(recorder.outputs[urgent.id].token_ids) == 1
    recorder.run()
    outputs = [recorder.outputs[request.id] for request in slow]
    assert ["preempted" in kinds(output) for output in outputs] == [False, True, False]
    assert kinds(outputs[1]) == ["queued", "scheduled", "preempted", "scheduled"]
    assert [output.token_ids for output in outputs] == [expected_tokens(request) for request in slow]


def test_an_equal_priority_preempts_no_one():
    recorder = Recorder(fake_engine(max_num_seqs=1))
    recorder.add(first := new_request([1], max_tokens=20))
    recorder.step()
    recorder.run(new_request([2]))
    assert "preempted" not in kinds(recorder.outputs[first.id])


def test_no_one_is_preempted_when_that_would_not_make_room():
    recorder = Recorder(fake_engine(kv_cache_tokens=160))
    recorder.add(
        new_request([1] * 90, priority=-1, max_tokens=6), low := new_request([2] * 20, priority=9, max_tokens=4)
    )
    recorder.step()
    (big,) = recorder.run(new_request([3] * 100, max_tokens=2))
    assert "preempted" not in kinds(recorder.outputs[low.id])
    assert big.finish_reason == "length"


def test_an_urgent_prompt_gets_the_budget_before_a_long_one_under_way():
    recorder = Recorder(fake_engine(max_num_batched_tokens=64))
    recorder.add(new_request(range(1000), priority=1))
    recorder.step()
    recorder.add(urgent := new_request([5] * 64))
    recorder.step()
    assert recorder.outputs[urgent.id].token_ids


def test_a_flood_from_one_tenant_does_not_hold_back_another():
    executor = FakeExecutor()
    recorder = Recorder(fake_engine(executor, max_num_seqs=1))
    recorder.add(*(new_request([1] * 10, id=f"a{i}", tenant="a", max_tokens=2) for i in range(50)))
    recorder.step(40)
    served = len(admitted(executor))
    recorder.run(*(new_request([1] * 10, id=f"b{i}", tenant="b", max_tokens=2) for i in range(5)))
    turns = "".join(name[0] for name in admitted(executor)[served : served + 10])
    assert turns == "bababababa"


def test_a_full_queue_sheds_the_worst_request():
    recorder = Recorder(fake_engine(max_waiting_requests=2))
    outputs = recorder.run(*(new_request([1], priority=priority) for priority in [3, 9, 1, 5]))
    assert [output.failure and output.failure.kind for output in outputs] == [None, "overloaded", None, "overloaded"]


def test_a_full_queue_sheds_from_the_tenant_that_filled_it():
    recorder = Recorder(fake_engine(max_waiting_requests=3))
    outputs = recorder.run(*(new_request([1], tenant=tenant) for tenant in "aaab"))
    assert [output.finish_reason for output in outputs] == ["length", "length", "error", "length"]


def test_a_parked_request_blocks_no_one_and_keeps_its_own_fate():
    executor = FakeExecutor()
    executor.gates = {name: Future() for name in ("good", "bad", "gone")}
    recorder = Recorder(fake_engine(executor, max_num_seqs=1))
    recorder.add(*(new_request([1], id=name, priority=-1) for name in executor.gates), new_request([2], id="plain"))
    recorder.step(20)
    assert recorder.outputs["plain"].finish_reason == "length"
    recorder.engine.abort("gone")
    executor.gates["gone"].set_result(None)
    executor.gates["good"].set_result("grammar")
    executor.gates["bad"].set_exception(ValueError("no such rule"))
    recorder.run()
    assert [recorder.outputs[name].finish_reason for name in executor.gates] == ["length", "error", "abort"]
    assert recorder.outputs["bad"].failure.message == "no such rule"
    assert [a.prepared for plan in executor.plans for a in plan.admissions] == [None, "grammar"]
