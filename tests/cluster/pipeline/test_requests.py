import asyncio
import json
import shutil
import subprocess
import sys
import threading

import pytest

from cluster.config import GenerationDefaults
from cluster.pipeline.defaults import read_defaults
from cownose import BadRequestError, ChatRequest, CompletionRequest, DisallowedTokens
from cownose.sampling import Grammar
from engine_core.errors import StartupError
from tests.cluster.pipeline.scripted import (
    EOS,
    HELLO,
    MAX_MODEL_LEN,
    encode,
    fresh_model,
    load_model,
    smollm2_folder,
)


def sent(request, model=None):
    """What the engines get for this request."""
    model = model or fresh_model()
    model.engines.requests.clear()
    asyncio.run(model.generate(request)).close()
    return model.engines.requests


def sampling(**fields):
    return sent(ChatRequest(HELLO, **fields))[0].sampling


@pytest.fixture
def folder(tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2_folder() / name, tmp_path)
    return tmp_path


def test_choices_share_a_seed_and_unseeded_prompts_do_not():
    requests = sent(CompletionRequest(["a", "a"], n=2))
    seeds = [request.sampling.seed for request in requests]
    assert [request.choice for request in requests] == [0, 1, 0, 1]
    assert seeds[0] == seeds[1] != seeds[2] == seeds[3]
    assert {request.sampling.seed for request in sent(CompletionRequest(["a", "b"], seed=0))} == {0}


@pytest.mark.parametrize("prompt", ["a b", ["a b"], [81, 278], [[81, 278]]])
def test_a_prompt_has_four_forms(prompt):
    assert [request.prompt_token_ids for request in sent(CompletionRequest(prompt))] == [encode("a b")]


def test_lengths_are_clamped_to_the_room_that_each_prompt_leaves():
    requests = sent(CompletionRequest([[5], [5] * (MAX_MODEL_LEN - 1)], max_tokens=32000, min_tokens=9))
    lengths = [(request.sampling.max_tokens, request.sampling.min_tokens) for request in requests]
    assert lengths == [(MAX_MODEL_LEN - 1, 9), (1, 1)]
    assert sent(CompletionRequest("a"))[0].sampling.max_tokens == 16
    (chat,) = sent(ChatRequest(HELLO))
    assert chat.sampling.max_tokens + len(chat.prompt_token_ids) == MAX_MODEL_LEN
    assert sampling(max_tokens=5, max_completion_tokens=7).max_tokens == 7


def test_plain_fields_reach_the_engine():
    fields = {"temperature": 0, "top_k": -1, "top_p": 0.5, "min_p": 0.1, "ignore_eos": True, "logit_bias": {5: -100}}
    fields |= {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": -0.3}
    fields |= {"stop_token_ids": (7,), "allowed_token_ids": (8, 9)}
    (request,) = sent(ChatRequest(HELLO, priority=1.5, cache_salt="s", prediction={"content": "Hi you"}, **fields))
    assert {name: getattr(request.sampling, name) for name in fields} == fields
    assert (request.priority, request.cache_salt, request.predicted_token_ids) == (1.5, "s", encode("Hi you"))


def test_a_bad_word_is_banned_with_and_without_a_leading_space():
    expected = {tuple(encode(text)) for text in ("cownose", " cownose", "ray", " ray")}
    assert set(sampling(bad_words=["cownose", " ray"]).bad_token_sequences) == expected


@pytest.mark.parametrize(
    ("fields", "grammar"),
    [
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, Grammar("json", '{"type":"object"}')),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, Grammar("json", "{}")),
        ({"structured_outputs": {"json": '{"type": "null"}'}}, Grammar("json", '{"type": "null"}')),
        ({"structured_outputs": {"regex": "a+", "json": None}}, Grammar("regex", "a+")),
        ({"structured_outputs": {"choice": ["a", "b"]}}, Grammar("choice", '["a","b"]')),
        ({"structured_outputs": {"grammar": 'start: "a"'}}, Grammar("grammar", 'start: "a"')),
        ({"structured_outputs": {"regex": None}}, None),
    ],
)
def test_grammars(fields, grammar):
    assert sampling(**fields).grammar == grammar


def test_the_request_beats_the_operator_who_beats_the_model(folder):
    config = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "max_new_tokens": 50, "eos_token_id": [7], "other": 1}
    (folder / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": 8}))
    operator = GenerationDefaults(temperature=0.2, top_p=0.8)
    model = load_model(model=str(folder), override_generation_config=operator, priority_order="higher_first")
    (request,) = sent(ChatRequest(HELLO, temperature=0, priority=9), model)
    params = request.sampling
    assert (params.temperature, params.top_p, params.top_k, params.max_tokens) == (0, 0.8, 20, 50)
    assert request.eos_token_ids == (EOS, 7, 8)
    assert request.priority == -9


def test_a_model_that_does_not_sample_is_greedy_by_default(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.7}')
    assert read_defaults(tmp_path, GenerationDefaults()).temperature == 0


def test_a_thinking_budget_follows_the_other_processors_and_a_template_is_optional(folder):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    del config["chat_template"]
    config["added_tokens_decoder"]["15"] |= {"content": "<think>", "special": False}
    config["added_tokens_decoder"]["16"] |= {"content": "</think>", "special": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    definition = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(
        definition.replace("<jupyter_script>", "<think>").replace("<empty_output>", "</think>")
    )
    model = load_model(model=str(folder))
    (request,) = sent(CompletionRequest("a", logits_processors=[DisallowedTokens([5])], thinking_token_budget=0), model)
    first, second = request.sampling.logits_processors
    assert first == {"type": "disallowed_tokens", "token_ids": [5]}
    assert (second["type"], second["budget"], second["end_token_id"]) == ("thinking_budget", 0, 16)
    with pytest.raises(BadRequestError, match="no chat template"):
        sent(ChatRequest(HELLO), model)


def test_an_operators_template_reads_the_same_with_a_bom_and_crlf(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_bytes(b"\xef\xbb\xbfQ: {{ messages[0].content }}\r\nA{{ mark }}\r\n")
    request = ChatRequest(HELLO, chat_template_kwargs={"mark": ":"})
    assert sent(request, load_model(chat_template=str(path)))[0].prompt_token_ids == encode("Q: Hello\nA:")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("generation_config.json", '{"top_p": 2}', "generation_config.json.*top_p"),
        ("generation_config.json", "{", "generation_config.json"),
        ("tokenizer.json", "{", "Cannot load the tokenizer"),
    ],
)
def test_a_broken_file_is_one_line_at_start_up(folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(StartupError, match=cause) as caught:
        load_model(model=str(folder))
    assert "\n" not in str(caught.value)


def test_a_missing_template_file_stops_start_up(tmp_path):
    with pytest.raises(StartupError, match="Cannot read the chat template"):
        load_model(chat_template=str(tmp_path / "none"))


def test_only_a_long_prompt_is_tokenized_off_the_loop(monkeypatch):
    model, threads = fresh_model(), []
    monkeypatch.setattr(model.tokenizer, "encode", lambda text, **_: threads.append(threading.current_thread()) or [5])
    for prompt in ("a", "a" * 5000):
        asyncio.run(model.generate(CompletionRequest(prompt, max_tokens=1))).close()
    assert threads[0] is threading.current_thread()
    assert any(thread is not threading.current_thread() for thread in threads)


def test_a_router_loads_a_model_without_torch():
    code = (
        "import sys, cluster.http.app; from tests.cluster.pipeline.scripted import load_model; load_model();"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {code}"], check=True)
