"""Requests in the shapes that third-party clients were recorded sending, and what each reads from the answer."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from cluster.http.app import create_app
from tests.cluster.http.serving import client_of, events, refusal
from tests.cluster.http.test_pooling import EMBEDDER, giving
from tests.cluster.pipeline.scripted import EOS, HELLO, MODEL, encode, load_model, saying, smollm2_folder
from workers.download import model_folder

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CITY = {"properties": {"city": {"enum": ["Paris", "Rome"], "type": "string"}}, "required": ["city"], "type": "object"}


@pytest.fixture(scope="module")
def vocabulary():
    return LLTokenizer((smollm2_folder() / "tokenizer.json").read_text(), eos_token=EOS)


@pytest.mark.parametrize(
    ("keywords", "takes_others"),
    [
        ({}, False),
        ({"additionalProperties": True}, True),
        ({"required": ["city", "type"]}, True),
        ({"allOf": [{"properties": {"type": {"type": "string"}}}]}, True),
    ],
)
def test_a_forced_langchain_tool_gets_no_invented_arguments(http, engines, vocabulary, keywords, takes_others):
    function = {"name": "get_weather", "description": "Give the weather in a city.", "parameters": CITY | keywords}
    body = {
        "model": MODEL,
        "messages": [{"content": "Weather in Paris?", "role": "user"}],
        "parallel_tool_calls": False,
        "tool_choice": "required",
        "tools": [{"type": "function", "function": function}],
    }
    assert http.post(CHAT, json=body).status_code == 200

    def allows(arguments):
        matcher = LLMatcher(vocabulary, engines.requests[0].sampling.grammar.source, log_level=0)
        call = json.dumps({"name": "get_weather", "arguments": arguments})
        return matcher.consume_tokens(encode(f"<tool_call>\n{call}\n</tool_call>")) and matcher.is_accepting()

    assert allows({"city": "Paris", "type": "string"}) == takes_others
    assert allows({"city": "Paris"}) == ("required" not in keywords)


def test_langchain_finds_its_format_at_the_end_of_a_streamed_response(http, engines):
    engines.script = saying('{"city": "Paris"}')
    format_ = {"type": "json_schema", "name": "City", "strict": True, "schema": CITY | {"additionalProperties": False}}
    body = {
        "model": MODEL,
        "stream": True,
        "input": [{"content": "France's capital?", "role": "user", "type": "message"}],
        "text": {"format": format_ | {"description": "A city."}},
    }
    last = json.loads(http.post("/v1/responses", json=body).text.rpartition("data: ")[2])
    assert (last["type"], last["response"]["text"]) == ("response.completed", {"format": format_})
    assert http.post("/v1/responses", json={"input": "Hi"}).json()["text"] == {"format": {"type": "text"}}


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), ("/v1/responses", "input"), ("/v1/messages", "messages")]
)
@pytest.mark.parametrize("stream", [False, True])
def test_litellm_and_langchain_know_a_full_context_by_its_words(http, path, field, stream):
    body = {"model": MODEL, "stream": stream, "max_tokens": 6, field: [{"content": "word " * 9000, "role": "user"}]}
    message = refusal(http.post(path, json=body))
    assert "This model's maximum context length is" in message
    assert "prompt is too long" in message


def test_langchains_tiktoken_ids_are_not_embedded_as_the_models_own():
    model = load_model(model=str(model_folder(EMBEDDER, weights=False)), served_model_name=EMBEDDER)
    model.engines.limits = {"vocab_size": 30522, "max_model_len": 32, "task": "embed"}
    model.engines.script = giving(lambda token_ids: [1.0])
    # "The cat is in the house." Every id is in this model's vocabulary too.
    body = {"model": EMBEDDER, "input": [[791, 8415, 374, 304, 279, 3838, 13]], "encoding_format": "base64"}
    with client_of(create_app([model], tuple)) as client:
        client.headers["user-agent"] = "OpenAI/Python 3.77.0"
        assert "check_embedding_ctx_length=False" in refusal(client.post("/v1/embeddings", json=body))
        assert not model.engines.requests
        for remedy in ({"input": ["The cat is in the house."]}, {"add_special_tokens": False}):
            assert client.post("/v1/embeddings", json=body | remedy).status_code == 200


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (TEXT, {"prompt": " Hab constitu", "repetition_penalty": 1.0, "max_tokens": 2, "logprobs": None}),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "max_completion_tokens": 2},
        ),
    ],
)
@pytest.mark.parametrize("options", [{}, {"continuous_usage_stats": True}], ids=["vllm", "guidellm"])
def test_load_generators_can_count_a_streams_tokens(http, engines, path, fields, options):
    body = {"model": MODEL, "stream": True, "stream_options": {"include_usage": True, **options}, "ignore_eos": True}
    *chunks, last = events(http.post(path, json=body | fields))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)
    assert all(bool(chunk.get("usage")) == bool(options) for chunk in chunks)
    assert engines.requests[0].sampling.ignore_eos


def test_the_evaluation_harness_tokenizes_remotely_and_generates_in_batches(http, engines):
    end = http.get("/tokenizer_info").json()["eos_token"]
    ids = http.post("/tokenize", json={"prompt": "Question: Why?\nAnswer:", "add_special_tokens": False}).json()[
        "tokens"
    ]
    engines.script = saying(" Paris. Question:")
    stop = ["\n", ".", ",", "Question:", "!", end]
    body = {"prompt": [ids, ids[:3]], "model": MODEL, "max_tokens": 10, "temperature": 0, "stop": stop, "seed": 1234}
    choices = http.post(TEXT, json=body).json()["choices"]
    assert [(choice["index"], choice["text"]) for choice in choices] == [(0, " Paris"), (1, " Paris")]


@pytest.mark.parametrize(
    ("name", "value", "harmless"),
    [
        ("vllm_xargs", {"target_token": 7}, {}),
        ("repetition_detection", {"max_pattern_size": 4}, None),
        ("logprob_token_ids", [7], None),
        ("mm_processor_kwargs", {"max_pixels": 100}, {}),
        ("watermarking", True, False),
        ("stop_regex", "[.!]", None),
        ("no_stop_trim", True, False),
        ("session_params", {"id": "a"}, None),
        ("return_hidden_states", True, False),
    ],
)
def test_a_field_of_vllm_or_sglang_is_not_dropped_silently(http, name, value, harmless):
    assert f"`{name}` is not supported" in refusal(http.post(CHAT, json={"messages": HELLO, name: value}))
    assert http.post(CHAT, json={"messages": HELLO, name: harmless}).status_code == 200
