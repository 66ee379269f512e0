"""Agents' own packages against a real server."""

import enum
import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from cownose import Client, ThinkingBudget, tool
from tests.e2e.servers import KEY, MODEL, Stream, complete, story

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
RESULT = "It is 17 degrees and foggy."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "Get a city's weather.", "parameters": SCHEMA, "strict": True}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@streamed_or_not
def test_openai_chat_makes_a_tool_round_trip(client, stream):
    def ask(messages, **fields):
        tools = [{"type": "function", "function": FUNCTION}]
        fields |= {"model": MODEL, "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 60}
        if not stream:
            return client.chat.completions.create(**fields).choices[0]
        with client.chat.completions.stream(**fields) as events:
            return events.get_final_completion().choices[0]

    first = ask(QUESTION, tool_choice="required", parallel_tool_calls=False)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"} and not first.message.content
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    assert "17" in ask([*QUESTION, first.message, result], tool_choice="none", stop=".").message.content


@streamed_or_not
def test_anthropic_makes_a_tool_round_trip(server, stream):
    messages_api = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0).messages
    common = {"model": MODEL, "tools": [{"name": "get_weather", "input_schema": SCHEMA}]}

    def ask(messages, **fields):
        fields |= {**common, "messages": messages, "max_tokens": 60, "extra_body": {"temperature": 0}}
        if not stream:
            return messages_api.create(**fields)
        with messages_api.stream(**fields) as events:
            return events.get_final_message()

    first = ask(QUESTION, tool_choice={"type": "tool", "name": "get_weather"})
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})
    counted = messages_api.count_tokens(**common, messages=QUESTION).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    history = [*QUESTION, {"role": "assistant", "content": first.content}, result]
    assert "17" in ask(history, tool_choice={"type": "none"}, stop_sequences=["."]).content[0].text


@streamed_or_not
def test_openai_responses_makes_a_tool_round_trip(client, stream):
    def ask(items, **fields):
        tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
        fields |= {"model": MODEL, "input": items, "tools": tools, "temperature": 0, "max_output_tokens": 60}
        if not stream:
            return client.responses.create(**fields, store=False)
        with client.responses.stream(**fields, store=False) as events:
            return events.get_final_response()

    (call,) = ask(QUESTION, tool_choice={"type": "function", "name": "get_weather"}).output
    assert json.loads(call.arguments) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "17" in ask([*QUESTION, call, result], tool_choice="none").output_text


def test_strict_tools_leave_free_text_as_it_is(client):
    def ask(strict):
        tools = [{"type": "function", "function": FUNCTION | {"strict": strict}}]
        messages = [{"role": "user", "content": "Write a poem about the sea."}]
        reply = client.chat.completions.create(
            model=MODEL, messages=messages, tools=tools, temperature=0, max_tokens=20
        )
        return reply.choices[0].message.content

    assert ask(True) == ask(False) is not None


def test_a_call_follows_thinking_that_a_budget_ends(server):
    def get_weather(city: Literal["Paris", "Rome"]):
        """Get a city's weather."""

    fields = {"tools": [tool(get_weather)], "tool_choice": "required", "parallel_tool_calls": False}
    opened = [*QUESTION, {"role": "assistant", "content": "I will"}]
    with Client(server.url, api_key=KEY) as sdk:
        # SmolLM2 has no thinking markers, so the prompt's last word and an unused token stand in for them.
        (start,) = sdk.tokenize(" will")
        fields["logits_processors"] = [ThinkingBudget(6, start_token_id=start, end_token_id=10)]
        reply = sdk.chat(opened, continue_final_message=True, temperature=0, max_tokens=80, **fields)
    assert reply.reasoning and not reply.text
    assert reply.tool_calls[0].function.kwargs["city"] in ("Paris", "Rome")


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    size: Size


class Trip(pydantic.BaseModel):
    start: City
    end: City | None = None
    is_long: bool | None = None


def test_parse_gives_nested_models_enums_and_optional_fields(server, client):
    messages = [{"role": "user", "content": "Describe a trip from Paris to Rome in JSON."}]
    reply = client.chat.completions.parse(model=MODEL, messages=messages, response_format=Trip, seed=1)
    assert isinstance(reply.choices[0].message.parsed.start.size, Size)
    with Client(server.url, api_key=KEY) as sdk:
        assert isinstance(sdk.parse(Trip, messages, seed=1).start.size, Size)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logits_processors": [{"type": "nothing"}]}, "nothing"),
        ({"logits_processors": [{"type": "no_repeat_ngram", "ngram_size": 0}]}, "ngram_size"),
        ({"structured_outputs": {"regex": "(a"}}, "unclosed group"),
        ({"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"structured_outputs": {"grammar": "start: <|no_such_token|>"}}, "no_such_token"),
        (
            {"allowed_token_ids": [99], "logits_processors": [{"type": "disallowed_tokens", "token_ids": [99]}]},
            "no token",
        ),
    ],
)
def test_a_bad_constraint_is_a_400_that_names_the_cause_and_harms_no_other(server, client, fields, cause):
    beside = Stream(server.http, story(8))
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model=MODEL, messages=QUESTION, extra_body=fields)
    assert beside.finish() == complete(server.http, story(8))
    server.wait_until_idle()
