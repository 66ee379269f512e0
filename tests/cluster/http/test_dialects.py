"""The same reply in each dialect, read by that dialect's own package."""

import json

import anthropic
import msgspec
import openai
import pytest

from cownose import Client, OutputError, ThinkingBudget, tool
from tests.cluster.pipeline.scripted import (
    HELLO,
    MODEL,
    encode,
    failed,
    fresh_model,
    generating,
    saying,
    stalling_after,
)

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def add(a: int, b: int = 0):
    """Add two numbers."""


@pytest.fixture
def thinker(engines, monkeypatch):
    """Two of SmolLM2's special tokens stand in for thinking markers."""
    monkeypatch.setitem(fresh_model().tokenizer.added_ids, "<think>", 9)
    monkeypatch.setitem(fresh_model().tokenizer.added_ids, "</think>", 10)
    engines = fresh_model().engines
    engines.script = generating([9, *encode("Hm."), 10, *encode(f"\n\nSure.\n{CALL}\n{CALL}")], [3, 7, 20])
    return engines


def test_chat_through_the_sdk(url, thinker):
    fields = {"tools": [tool(add)], "logits_processors": [ThinkingBudget(9, None, 9, 10)], "n": 2, "logprobs": True}
    with Client(url) as client, client.stream_chat(HELLO, **fields) as stream:
        assert next(stream).reasoning == "Hm"
        streamed, whole = stream.final(), client.chat(HELLO, **fields)
        for reply in (streamed, whole):
            assert (reply.reasoning, reply.text, reply.choices[1].finish_reason) == ("Hm.", "Sure.", "tool_calls")
            assert [call.function.kwargs for call in reply.tool_calls] == [{"a": 1}] * 2
        assert (streamed.usage, streamed.choices[1].logprobs) == (whole.usage, whole.choices[1].logprobs)
        assert thinker.requests[0].sampling.grammar.thinking.end_token_id == 10
        assert len(client.chat(HELLO, parallel_tool_calls=False, **fields).tool_calls) == 1
        cut = client.chat(HELLO, max_tokens=16, **fields)
        assert (cut.text.strip(), cut.choices[0].finish_reason) == ("Sure.", "length")
        history = [*HELLO, whole.message, whole.tool_calls[0].result("one")]
        prompt = client.detokenize(client.tokenize(messages=history, tools=[tool(add)]))
        assert all(text in prompt for text in ("Add two numbers.", CALL, "<tool_response>\none\n"))


def test_messages(url, thinker, keys):
    keys.add("key")
    messages = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0).messages
    system = [{"type": "text", "text": text, "cache_control": {}} for text in ("x-anthropic-billing-header: 1", "Be")]
    fields = {"model": MODEL, "max_tokens": 500, "messages": [*HELLO, {"role": "system", "content": "Late"}]}
    fields |= {"system": system, "tools": [{"name": "add"}], "thinking": {"type": "enabled", "budget_tokens": 9}}
    with messages.stream(**fields) as stream:
        for message in (stream.get_final_message(), messages.create(**fields)):
            thinking, text, *calls = message.content
            assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "Sure.", "tool_use")
            assert [call.input for call in calls] == [{"a": 1}] * 2
    prompt = b"".join(map(fresh_model().tokenizer.token_bytes, thinker.requests[0].prompt_token_ids)).decode()
    assert "billing" not in prompt and prompt.index("Be") < prompt.index("Hello") < prompt.index("Late")
    stopped = messages.create(**fields, stop_sequences=["ther"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "ther")
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(**fields | {"max_tokens": 0})
    assert caught.value.body["type"] == "error"


def test_responses(url, thinker):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0).responses
    tools = [{"type": "function", "name": "add"}, {"type": "local_shell"}]
    fields = {"model": MODEL, "input": "Hi", "tools": tools, "service_tier": "flex"}
    with responses.stream(**fields) as stream:
        for response in (stream.get_final_response(), responses.create(**fields)):
            assert [item.type for item in response.output] == ["reasoning", "message", *["function_call"] * 2]
            assert (response.output_text, response.output[3].arguments) == ("Sure.", '{"a": 1}')
    type(response).model_validate(response.to_dict())
    assert thinker.requests[0].priority == 1
    assert responses.create(**fields | {"input": response.output}, max_output_tokens=2).status == "incomplete"
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        responses.create(**fields, previous_response_id="a")


@pytest.mark.parametrize(("path", "last"), [("/v1/messages", "error"), ("/v1/responses", "response.failed")])
def test_a_late_failure_is_the_last_event(http, engines, path, last):
    engines.script = lambda request: [*stalling_after("Hi")(request), failed(request, "internal")]
    frame = http.post(path, json={"messages": HELLO, "input": "Hi", "stream": True}).text.split("\n\n")[-2]
    assert frame.startswith(f"event: {last}\n") and "It was internal" in frame


def test_the_sdk_parses_into_a_type(url, engines):
    class Ray(msgspec.Struct):
        fins: int

    engines.script = saying('{"fins": 2}')
    with Client(url) as client:
        assert client.parse(Ray, HELLO) == Ray(2)
        with pytest.raises(OutputError, match="length"):
            client.parse(Ray, HELLO, max_tokens=2)


def test_tokenizing_needs_no_model_name_and_has_limits(http):
    answer = http.post("/tokenize", json={"prompt": "é 12<|im_end|>", "add_special_tokens": False}).json()
    assert (answer["tokens"], answer["count"]) == (encode("é 12<|im_end|>"), len(answer["tokens"]))
    assert http.post("/detokenize", json={"tokens": answer["tokens"]}).json() == {"prompt": "é 12<|im_end|>"}
    assert http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert http.post("/tokenize", json={"prompt": "a" * (2**21 + 1)}).json()["error"]["param"] == "prompt"
    for tokens in ([10**6], [1] * (2**20 + 1)):
        assert http.post("/detokenize", json={"tokens": tokens}).json()["error"]["param"] == "tokens"


def test_the_reference_page_has_every_route_and_needs_no_other_host(http):
    page, document = http.get("/docs").text, http.get("/openapi.json").json()
    assert all(name in page for name in [*document["paths"], *document["components"]["schemas"], "tool_choice"])
    assert "//" not in page and "<script" not in page


def test_deeply_nested_arguments_are_refused_in_each_dialect(http):
    deep = json.loads('{"a":' * 70 + "1" + "}" * 70)
    chat = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": deep}}]}
    turn = {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": deep}]}
    for path, message in [("/v1/chat/completions", chat), ("/v1/messages", turn)]:
        assert "nested more than 64" in http.post(path, json={"messages": [message]}).json()["error"]["message"]
