import msgspec
import pytest

from tests.engine_core.fakes import FakeExecutor, Recorder, expected_tokens, fake_engine, new_request


@pytest.mark.parametrize("depth", [1, 2])
def test_a_prediction_with_small_errors_saves_most_steps(depth):
    request = new_request([1, 2], max_tokens=300)
    tokens = expected_tokens(request)
    prediction = [*tokens[:100], 5, 6, *tokens[101:200], *tokens[205:]]
    executor = FakeExecutor(depth)
    (output,) = Recorder(fake_engine(executor)).run(msgspec.structs.replace(request, predicted_token_ids=prediction))
    assert output.token_ids == tokens
    assert output.num_accepted_drafts > 250
    assert output.num_rejected_drafts > 0
    assert len(executor.plans) < 40


@pytest.mark.parametrize(("fields", "helped"), [({}, True), ({"tenant": "b"}, False), ({"cache_salt": "s"}, False)])
def test_recent_outputs_are_drafted_only_in_their_own_namespace(fields, helped):
    recorder = Recorder(fake_engine())
    recorder.run(new_request([1, 2], max_tokens=100))
    (output,) = recorder.run(new_request([1, 2], max_tokens=100, **fields))
    assert output.num_accepted_drafts > 80 if helped else output.num_accepted_drafts == 0


def rejected_per_token(clients):
    requests = [new_request([100], seed=i, max_tokens=200) for i in range(clients)]
    outputs = Recorder(fake_engine(FakeExecutor(spread=8))).run(*requests)
    return sum(output.num_rejected_drafts for output in outputs) / (200 * clients)


def test_poor_guesses_are_tried_when_idle_and_not_under_load():
    assert rejected_per_token(1) > 0.3
    assert rejected_per_token(32) < 0.02


def test_speculation_can_be_turned_off():
    recorder = Recorder(fake_engine(FakeExecutor(spread=1), speculation=False))
    (output,) = recorder.run(new_request([100], max_tokens=50))
    assert output.num_accepted_drafts == output.num_rejected_drafts == 0
