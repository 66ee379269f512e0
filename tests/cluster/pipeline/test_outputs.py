import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from cownose import CompletionRequest
from engine_core.messages import RequestOutput
from tests.cluster.pipeline.scripted import EOS, encode, fresh_model, generating, saying


def run(script, steps_per_receive=1, prompt="a", **fields):
    """Return the whole choices, the usage and the engines."""
    model = fresh_model()
    model.engines.script, model.engines.steps_per_receive = script, steps_per_receive

    async def collect():
        with await model.generate(CompletionRequest(prompt, **{"max_tokens": 100, **fields})) as generation:
            choices = await generation.collect()
            assert not model.engines.running
            return choices, generation.usage(), model.engines

    return asyncio.run(collect())


def text_of(script, **fields):
    return run(script, **fields)[0][0].text


def test_a_stop_string_ends_only_its_own_choice_and_aborts_it():
    choices, usage, engines = run(
        lambda request: saying(["one two three", "one"][request.choice])(request), n=2, stop="e t"
    )
    assert [(choice.text, choice.finish_reason) for choice in choices] == [("on", "stop"), ("one", "stop")]
    assert engines.aborted == [engines.requests[0].id]
    assert usage.completion_tokens == 4


def test_stop_strings_can_be_kept_and_wait_for_min_tokens():
    script = saying("one, two, three, four")
    assert text_of(script, stop=["", ","]) == "one"
    assert text_of(script, stop=", t", include_stop_str_in_output=True) == "one, t"
    assert text_of(script, stop=",", min_tokens=2) == "one, two"


def test_held_text_and_unfinished_characters_are_flushed_at_the_end():
    assert text_of(saying("one two"), stop="two!") == "one two"
    assert text_of(generating(encode("a🦈")), stop="ab", max_tokens=2) == "a\ufffd"


def test_special_tokens_and_the_stop_token_are_shown_only_when_asked():
    script = generating([1, *encode("Hi")])
    assert text_of(script) == "Hi"
    assert text_of(script, skip_special_tokens=False) == "<|im_start|>Hi"
    assert text_of(script, skip_special_tokens=False, include_stop_str_in_output=True) == "<|im_start|>Hi<|im_end|>"
    assert text_of(lambda request: [RequestOutput(request.id, encode("Hi you"), finish_reason="stop")]) == "Hi"


def test_usage_counts_each_prompt_once_and_every_choices_drafts():
    def script(request):
        counts = {"num_accepted_drafts": 2, "num_rejected_drafts": 1}
        return [
            RequestOutput(request.id, [300, 301, 302], num_cached_tokens=16 + 16 * request.choice, **counts),
            RequestOutput(request.id, [EOS], finish_reason="stop", num_rejected_drafts=4),
        ]

    usage = run(script, prompt=[[5] * 40, [6] * 50], n=2)[1]
    assert (usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (90, 16, 32)
    details = usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (8, 20)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.text("ab é🦈", max_size=4), max_size=8),
    st.lists(st.text("ab é🦈", min_size=1, max_size=3), max_size=3),
    st.lists(st.integers(1, 6)),
    st.integers(1, 4),
    st.integers(0, 4),
    st.integers(4, 30),
    st.booleans(),
)
def test_nothing_depends_on_how_tokens_were_grouped(pieces, stop, sizes, steps, min_tokens, max_tokens, include):
    token_ids = [id_ for piece in pieces for id_ in encode(piece)]
    fields = {"stop": stop, "min_tokens": min_tokens, "max_tokens": max_tokens, "include_stop_str_in_output": include}
    singly = run(generating(token_ids), logprobs=1, **fields)
    assert run(generating(token_ids, sizes), steps, logprobs=1, **fields)[:2] == singly[:2]
