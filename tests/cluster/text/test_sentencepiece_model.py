"""A model folder with a tokenizer of Llama 2's kind, from the files to the answer."""

import asyncio
import json

import pytest

from cluster.http.openai.completions import CompletionWriter
from cownose import ChatRequest, CompletionRequest
from tests.cluster.pipeline.scripted import generating, load_model

TEMPLATE = "{{ bos_token }}{% for message in messages %}b {{ message.content | trim }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def model(sentencepiece, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sentencepiece.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    model = load_model(model=str(folder))
    model.engines.script = generating(sentencepiece.encode("ab é", add_special_tokens=False).ids)
    return model


def run(model, request):
    async def collect():
        with await model.generate(request) as generation:
            return generation, await generation.collect()

    return asyncio.run(collect())


def test_chat_has_the_ids_of_transformers_and_no_leading_space(model):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": " ab  é <"}, {"role": "assistant", "content": "a\nb"}]
    generation, (choice,) = run(model, ChatRequest(messages))
    expected = AutoTokenizer.from_pretrained(model.config.model).apply_chat_template(messages)["input_ids"]
    assert generation.choices[0].prompt.token_ids == expected
    assert choice.text == "ab é"


def test_an_echo_gives_the_added_beginning_of_sequence_token_no_width(model):
    request = CompletionRequest("a b", echo=True, logprobs=0, max_tokens=1)
    generation, deltas = run(model, request)
    (choice,) = CompletionWriter(request, model, generation).whole(deltas).choices
    assert choice.text == "a b ab"
    assert choice.logprobs.tokens == ["<s>", " a", " b", " ab"]
    assert choice.logprobs.text_offset == [0, 0, 1, 3]
