import json
import logging

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cluster.http.body import MAX_BODY_BYTES, MAX_BRACKETS
from cownose import ChatRequest, CompletionRequest
from tests.cluster.pipeline.scripted import HELLO, MAX_MODEL_LEN, VOCAB_SIZE, accepted, failed

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "Hello"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def tool(**fields):
    return {"function": {"name": "f", **fields}}


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": 3}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "messages[0].tool_calls[0]"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0]"),
        (CHAT, {"tools": [tool(name="a b")]}, "tools[0].function.name"),
        (CHAT, {"tools": [tool(name="a\n")]}, "tools[0].function.name"),
        (CHAT, {"tools": [tool(), tool()]}, "tools"),
        (CHAT, {"tools": [tool(name=f"f{index}") for index in range(1025)]}, "tools"),
        (CHAT, {"tools": [tool(parameters=nested(65))]}, "tools"),
        (CHAT, {"tools": [tool(strict=True, parameters={"propertyNames": {"maxLength": 1}})]}, "tools"),
        (CHAT, {"tools": [tool()], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        (CHAT, {"tools": [tool()], "structured_outputs": {"regex": "a"}}, "structured_outputs"),
        (CHAT, {"service_tier": "gold"}, "service_tier"),
        (TEXT, {"tools": [tool()]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"kv_transfer_params": {"host": "a"}}, "kv_transfer_params"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens"),
        (CHAT, {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "continue_final_message"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        (CHAT, {"chat_template_kwargs": nested(65)}, "chat_template_kwargs"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"seed": 2**64}, "seed"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"stop": "a" * 1025}, "stop"),
        (CHAT, {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
        (CHAT, {"allowed_token_ids": [VOCAB_SIZE]}, "allowed_token_ids"),
        (CHAT, {"allowed_token_ids": []}, "allowed_token_ids"),
        (CHAT, {"logit_bias": {str(VOCAB_SIZE): 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias"),
        (CHAT, {"bad_words": [" "]}, "bad_words"),
        (CHAT, {"logits_processors": [{"type": "nothing"}]}, "logits_processors"),
        (CHAT, {"logits_processors": [{"type": "disallowed_tokens", "token_ids": [VOCAB_SIZE]}]}, "logits_processors"),
        (CHAT, {"thinking_token_budget": 5}, "thinking_token_budget"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        (CHAT, {"structured_outputs": {"json": {"type": "nothing"}}}, "structured_outputs"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        (CHAT, {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [[]]}, "prompt"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": [-1]}, "prompt[0]"),
        (TEXT, {"prompt": [[1], [VOCAB_SIZE]]}, "prompt"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, "prompt"),
        (TEXT, {"prompt": ["a"] * 8, "n": 128, "logit_bias": dict.fromkeys(range(VOCAB_SIZE), 1)}, "n"),
        (TEXT, {"suffix": "a"}, "suffix"),
        (TEXT, {"best_of": 3}, "best_of"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(http, engines, path, fields, param):
    error = error_of(http.post(path, json=VALID[path] | fields | {"stream": True}), 400)
    assert error["param"] == param
    assert f"`{param}`" in error["message"]
    assert not engines.requests


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"{}",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "priority": 1e999}',
        b'{"prompt": "a", "tools": 1e999}',
        pytest.param(b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", id="long number"),
        pytest.param(b'{"prompt": "a", "unknown": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", id="deep"),
    ],
)
def test_a_malformed_body_is_a_400(http, body):
    error_of(http.post(TEXT, content=body), 400)


@pytest.mark.parametrize(("path", "type_"), [(CHAT, ChatRequest), (TEXT, CompletionRequest)])
def test_null_is_absent_and_harmless_or_unknown_fields_are_ignored(http, path, type_):
    harmless = {"tools": [], "tool_choice": "auto", "best_of": 1, "suffix": "", "user": "me", "novel": {"a": 1}}
    body = dict.fromkeys(type_.__struct_fields__) | VALID[path] | harmless
    assert http.post(path, content=b"\xef\xbb\xbf" + json.dumps(body).encode()).status_code == 200


@pytest.mark.parametrize(
    "prompt", [[5] * MAX_MODEL_LEN, " a" * MAX_MODEL_LEN, "a" * 10**7], ids=["ids", "text", "huge"]
)
def test_a_prompt_with_no_room_left_is_refused_in_the_words_that_clients_know(http, prompt):
    error = error_of(http.post(TEXT, json={"prompt": prompt}), 400)
    assert error["message"].startswith(f"This model's maximum context length is {MAX_MODEL_LEN} tokens")
    assert error["code"] == "context_length_exceeded"


def test_an_oversized_body_is_a_413_whether_or_not_it_declares_its_length(http):
    error_of(http.post(TEXT, content=b" " * (MAX_BODY_BYTES + 1)), 413)
    error_of(http.post(TEXT, content=iter([b" " * MAX_BODY_BYTES, b" "])), 413)
    error_of(http.post(TEXT, json={"prompt": [[]] * MAX_BRACKETS}), 413)


def test_unknown_models_routes_and_methods_get_the_envelope(http):
    assert error_of(http.post(TEXT, json={"prompt": "a", "model": "gpt"}), 404)["code"] == "model_not_found"
    error_of(http.get("/v1/models/gpt"), 404)
    error_of(http.get("/nowhere"), 404)
    error_of(http.get("/v1/models/"), 404)
    error_of(http.post("/health/"), 404)
    response = http.get(CHAT)
    error_of(response, 405)
    assert response.headers["allow"] == "POST"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "status"), [("invalid", 400), ("overloaded", 429), ("internal", 500), ("nan", 500)])
def test_one_refused_choice_sets_the_status_and_aborts_the_others(http, engines, kind, status, stream):
    engines.script = lambda request: [failed(request, kind) if request.choice == 2 else accepted(request)]
    response = http.post(CHAT, json={"messages": HELLO, "n": 3, "stream": stream})
    assert error_of(response, status)["message"] == f"It was {kind}."
    assert ("retry-after" in response.headers) == (status == 429)
    assert len(engines.aborted) == 2


def test_no_engine_is_a_503(http, engines):
    engines.is_ready = False
    error_of(http.post(CHAT, json={"messages": HELLO}), 503)
    error_of(http.get("/health"), 503)
    assert http.get("/v1/models").json()["data"][0]["max_model_len"] is None


def test_a_bug_is_a_500_whose_cause_goes_only_to_the_log(http, engines, caplog):
    engines.script = lambda request: 1 / 0
    with caplog.at_level(logging.ERROR):
        response = http.post(CHAT, json={"messages": HELLO})
    assert "division" not in error_of(response, 500)["message"]
    assert "ZeroDivisionError" in caplog.text
    assert response.headers["x-request-id"] in caplog.text


WORDS = st.sampled_from(["type", "role", "content", "text", "user", "json", "regex", "json_schema", "schema", "7"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)
FIELDS = st.sampled_from(sorted({*ChatRequest.__struct_fields__, *CompletionRequest.__struct_fields__} - {"model"}))


@settings(max_examples=400, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([CHAT, TEXT]), st.dictionaries(FIELDS, JSON, max_size=2))
def test_no_input_is_a_500(http, engines, path, fields):
    assert http.post(path, json=VALID[path] | fields).status_code in (200, 400)
    assert not engines.running
