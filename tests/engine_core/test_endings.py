import msgspec

from tests.engine_core.fakes import VOCAB_SIZE, Recorder, expected_tokens, fake_engine, new_request


def run(request, **config):
    return Recorder(fake_engine(**config)).run(request)[0]


def test_end_of_sequence_on_the_last_allowed_token_is_a_stop():
    last = expected_tokens(new_request([1], max_tokens=5))[-1]
    assert run(new_request([1], max_tokens=5, eos_token_ids=(last,))).finish_reason == "stop"


def test_ignore_eos_does_not_lift_the_callers_stop_ids():
    tokens = expected_tokens(new_request([1]))
    output = run(new_request([1], eos_token_ids=(tokens[1],), stop_token_ids=(tokens[4],), ignore_eos=True))
    assert (output.token_ids, output.finish_reason) == (tokens[:5], "stop")


def test_output_is_capped_by_the_whole_pool():
    output = run(new_request([1] * 50, max_tokens=1000), kv_cache_tokens=64)
    assert (len(output.token_ids), output.finish_reason) == (14, "length")


def test_a_prompt_that_can_never_fit_ends_at_once():
    output = run(new_request([1] * 64), max_model_len=64)
    assert (output.token_ids, output.finish_reason) == ([], "length")


def test_a_token_outside_the_vocabulary_is_refused():
    assert str(VOCAB_SIZE) in run(new_request([1, VOCAB_SIZE])).failure.message


def test_a_replayed_request_goes_on_where_it_was():
    request = new_request([1, 2, 3], max_tokens=30)
    tokens = expected_tokens(request)
    assert run(msgspec.structs.replace(request, output_token_ids=tokens[:12])).token_ids == tokens[12:]


def test_losing_a_router_frees_only_its_requests():
    engine = fake_engine()
    engine.add(new_request([1] * 40), b"gone")
    engine.add(new_request([2]), b"alive")
    engine.step()
    engine.abort_router(b"gone")
    assert (engine.load().running, engine.load().kv_blocks_used) == (1, 1)
