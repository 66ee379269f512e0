"""Translates a Responses request into a chat request."""

from typing import Any, cast

import msgspec

from cluster.http.body import check_depth, decode, unsupported
from cluster.http.responses.types import InputItem, ResponsesRequest, ResponsesTool, ResponsesToolChoice
from cluster.text.template import content_text
from cownose.errors import BadRequestError
from cownose.requests import ChatRequest, ContentPart, EarlierCall, Message, Tool

_UNSUPPORTED = ("previous_response_id", "conversation", "background", "prompt", "top_logprobs")
_Others = msgspec.defstruct("_Others", [(name, Any, None) for name in _UNSUPPORTED])
_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text")
_PART_TYPES = dict.fromkeys(_TEXT_TYPES, "text") | {"input_image": "image_url"}


def parse_responses(body: bytes) -> ChatRequest:
    others = decode(body, _Others)
    for name in _UNSUPPORTED:
        if getattr(others, name):
            raise unsupported(name)
    request = decode(body, ResponsesRequest)
    messages: list[Message] = [{"role": "system", "content": request.instructions}] if request.instructions else []
    items = [InputItem(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    for index, item in enumerate(items):
        _add(messages, item, f"input[{index}]")
    choice = request.tool_choice
    chat = ChatRequest(
        messages,
        model=request.model,
        stream=request.stream,
        max_tokens=request.max_output_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        seed=request.seed,
        priority=request.priority,
        service_tier=request.service_tier,
        cache_salt=request.cache_salt,
        tools=[_tool(tool) for tool in request.tools or () if tool.type == "function"],
        tool_choice={"function": {"name": choice.name}} if isinstance(choice, ResponsesToolChoice) else choice,
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        thinking_token_budget=request.thinking_token_budget,
    )
    if request.text and (format_ := request.text.format):
        if format_.type == "json_schema" and format_.schema is None:
            raise BadRequestError("`text.format.schema` is missing.", "text.format.schema")
        check_depth(format_.schema, "text.format")
        chat.response_format = {
            "type": format_.type,
            "json_schema": {"name": format_.name or "response", "schema": format_.schema, "strict": format_.strict},
        }
    check_depth(chat.tools, "tools")
    return chat


def _add(messages: list[Message], item: InputItem, param: str) -> None:
    match item.type or "message":
        case "message" if item.role == "assistant":
            parts = cast(list[ContentPart], _assistant_turn(messages)["content"])
            parts.append({"type": "text", "text": _text(item.content, param)})
        case "message" if item.role:
            messages.append({"role": item.role, "content": _content(item.content, param)})
        case "reasoning":
            _assistant_turn(messages)["reasoning"] = _text(item.content or item.summary, param)
        case "function_call" if item.name:
            call: EarlierCall = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            turn = _assistant_turn(messages)
            turn["tool_calls"] = calls = turn.get("tool_calls") or []
            calls.append(call)
        case "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output, param)})
        case "message" | "function_call" as kind:
            raise BadRequestError(f"`{param}` has no `{'role' if kind == 'message' else 'name'}`.", param)
        case other:
            raise BadRequestError(f"`{param}` is of type {other[:40]!r}, which is not supported.", param)


def _assistant_turn(messages: list[Message]) -> Message:
    """The reasoning, text and calls of one turn come as separate items."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _content(content: str | list[ContentPart] | None, param: str) -> str | list[ContentPart]:
    """Text, unless it has an image."""
    parts = content if isinstance(content, list) else []
    for part in parts:
        part["type"] = _PART_TYPES.get(part["type"], part["type"])
    return parts if any(part["type"] == "image_url" for part in parts) else content_text(content, param)


def _text(content: str | list[ContentPart] | None, param: str) -> str:
    return content_text(_content(content, param), param)


def _tool(tool: ResponsesTool) -> Tool:
    if tool.name is None:
        raise BadRequestError("`tools` has a function with no `name`.", "tools")
    return {
        "function": {
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": tool.strict,
        }
    }
