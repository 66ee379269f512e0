import pytest

from engine_core.messages import RequestOutput, TokenLogprobs
from tests.cluster.http.serving import events
from tests.cluster.pipeline.scripted import EOS, HELLO, encode, generating, saying, scored

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def test_bytes_are_each_tokens_own(http, engines):
    engines.script = saying("Sí 🦈")
    choice = http.post(CHAT, json={"messages": HELLO, "logprobs": True, "top_logprobs": 3}).json()["choices"][0]
    *content, end = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in content).decode() == "Sí 🦈"
    assert content[-1]["token"].startswith("bytes:\\x")
    assert end["token"] == "<|im_end|>"
    assert all(len(entry["top_logprobs"]) == 3 for entry in content)


def test_an_evaluation_gets_one_entry_per_prompt_id_and_one_more_even_at_end_of_sequence(http, engines):
    engines.script = generating([])
    prompts = [encode("The cat sat."), [7], list(range(300, 700))]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "stop": list("vwxyz")}
    choices = http.post(TEXT, json=body).json()["choices"]
    assert choices[0]["text"] == "The cat sat."
    for prompt, choice in zip(prompts, choices, strict=True):
        logprobs = choice["logprobs"]
        assert logprobs["token_logprobs"] == [None] + [scored(id_, 1).logprob for id_ in [*prompt[1:], EOS]]
        assert logprobs["top_logprobs"][0] is None
        assert [max(top.values()) for top in logprobs["top_logprobs"][1:]] == logprobs["token_logprobs"][1:]


def test_offsets_point_at_each_token_and_a_stream_agrees(http):
    body = {"prompt": "Say it:", "echo": True, "logprobs": 0, "max_tokens": 3}
    choice = http.post(TEXT, json=body).json()["choices"][0]
    text, logprobs = choice["text"], choice["logprobs"]
    assert text == "Say it:Hello there!"
    assert all(
        text.startswith(token, at) for token, at in zip(logprobs["tokens"], logprobs["text_offset"], strict=True)
    )
    parts = [chunk["choices"][0] for chunk in events(http.post(TEXT, json=body | {"stream": True}))]
    assert "".join(part["text"] for part in parts) == text
    assert {key: [item for part in parts for item in part["logprobs"][key]] for key in logprobs} == logprobs


def test_a_prompt_can_be_scored_without_generating(http):
    response = http.post(TEXT, json={"prompt": "One two", "echo": True, "logprobs": 2, "max_tokens": 0}).json()
    assert response["choices"][0]["logprobs"]["tokens"] == ["One", " two"]
    assert response["usage"]["completion_tokens"] == 0


@pytest.mark.parametrize("logprob", [float("-inf"), float("nan")])
def test_logprobs_are_finite(http, engines, logprob):
    entry = TokenLogprobs(logprob, [300], [logprob])
    engines.script = lambda request: [RequestOutput(request.id, [300], [entry], finish_reason="length")]
    logprobs = http.post(TEXT, json={"prompt": "a", "logprobs": 1}).json()["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == list(logprobs["top_logprobs"][0].values()) == [-9999]


def test_prompt_logprobs_and_token_ids_are_reported(http, engines):
    fields = {"prompt_logprobs": 2, "return_token_ids": True}
    chat = http.post(CHAT, json={"messages": HELLO, **fields}).json()
    text = http.post(TEXT, json={"prompt": chat["prompt_token_ids"], **fields}).json()["choices"][0]
    assert chat["prompt_token_ids"] == text["prompt_token_ids"] == engines.requests[0].prompt_token_ids
    assert chat["choices"][0]["token_ids"] == text["token_ids"] == [*encode("Hello there!"), EOS]
    assert chat["prompt_logprobs"] == text["prompt_logprobs"]
    assert chat["prompt_logprobs"][0] is None
    for token_id, ranked in zip(chat["prompt_token_ids"][1:], chat["prompt_logprobs"][1:], strict=True):
        assert len(ranked) == 2
        assert ranked[str(token_id)]["rank"] == 1
