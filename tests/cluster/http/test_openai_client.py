import json

import openai
import pydantic
import pytest

from tests.cluster.pipeline.scripted import HELLO, MAX_MODEL_LEN, MODEL, failed, saying, stalling_after


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_chat_whole_and_streamed(client):
    fields = {"model": MODEL, "messages": HELLO, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**fields)
    type(whole).model_validate(whole.to_dict())
    with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for completion in (whole, streamed):
        assert (completion.choices[0].message.role, completion.choices[0].message.content) == (
            "assistant",
            "Hello there!",
        )
    assert streamed.choices[0].logprobs.to_dict()["content"] == whole.choices[0].logprobs.to_dict()["content"]
    assert streamed.usage.to_dict() == whole.usage.to_dict()


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_completions_whole_and_streamed(client):
    whole = client.completions.create(model=MODEL, prompt=["a", "b"], n=2)
    type(whole).model_validate(whole.to_dict())
    assert [(choice.index, choice.text) for choice in whole.choices] == [(index, "Hello there!") for index in range(4)]
    chunks = client.completions.create(model=MODEL, prompt="a", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello there!"


def test_parse_sends_a_schema_that_is_accepted(client, engines):
    class Fin(pydantic.BaseModel):
        width: int | None

    class Ray(pydantic.BaseModel):
        fins: list[Fin]

    engines.script = saying('{"fins": [{"width": 3}]}')
    completion = client.chat.completions.parse(model=MODEL, messages=HELLO, response_format=Ray)
    assert completion.choices[0].message.parsed == Ray(fins=[Fin(width=3)])
    assert json.loads(engines.requests[0].sampling.grammar.source)["properties"]["fins"]["items"] == {
        "$ref": "#/$defs/Fin"
    }


def test_models(client):
    (model,) = client.models.list()
    assert (model.id, model.object, model.max_model_len) == (MODEL, "model", MAX_MODEL_LEN)
    assert model.root
    assert client.models.retrieve(MODEL) == model


def test_errors_before_and_during_a_stream(client, engines):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model=MODEL, messages=HELLO, temperature=-1, stream=True)
    assert caught.value.param == "temperature"
    engines.script = lambda request: [*stalling_after("Hi")(request), failed(request, "internal")]
    with pytest.raises(openai.APIError, match="It was internal"):
        list(client.chat.completions.create(model=MODEL, messages=HELLO, stream=True))
