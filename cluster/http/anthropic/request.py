"""Translates a Messages request into a chat request."""

from typing import Any, Literal

from cluster.http.anthropic.types import (
    InputBlock,
    MessagesRequest,
    MessagesTool,
    MessagesToolChoice,
    ResultBlock,
    Turn,
)
from cluster.http.body import check_depth, decode
from cluster.text.template import content_text
from cownose.errors import BadRequestError
from cownose.requests import ChatRequest, ContentPart, EarlierCall, Message, NamedToolChoice, Tool

_BILLING_HEADER = "x-anthropic-billing-header"


def parse_messages(body: bytes) -> ChatRequest:
    request = decode(body, MessagesRequest)
    messages = _system(request.system)
    for index, turn in enumerate(request.messages):
        messages += _messages(turn, f"messages[{index}].content")
    last, thinking = messages[-1], request.thinking
    chat = ChatRequest(
        messages,
        model=request.model,
        stream=request.stream,
        max_tokens=request.max_tokens,
        stop=request.stop_sequences,
        temperature=request.temperature,
        top_k=request.top_k,
        top_p=request.top_p,
        seed=request.seed,
        priority=request.priority,
        service_tier=request.service_tier,
        cache_salt=request.cache_salt,
        tools=[_tool(tool) for tool in request.tools or ()],
        continue_final_message=last["role"] == "assistant" and bool(last["content"]) and not last.get("tool_calls"),
    )
    if request.tool_choice:
        chat.tool_choice = _tool_choice(request.tool_choice)
        chat.parallel_tool_calls = not request.tool_choice.disable_parallel_tool_use
    if thinking and thinking.type == "disabled":
        chat.reasoning_effort = "none"
    elif thinking:
        chat.chat_template_kwargs, chat.thinking_token_budget = {"enable_thinking": True}, thinking.budget_tokens
    if format_ := (request.output_config and request.output_config.format) or request.output_format:
        check_depth(format_.schema, "output_config.format")
        chat.response_format = {"type": "json_schema", "json_schema": {"schema": format_.schema}}
    check_depth(chat.tools, "tools")
    return chat


def _system(system: str | list[ContentPart] | None) -> list[Message]:
    if isinstance(system, list):
        # Claude Code's first block differs in each request, so nothing after it would ever be found in the cache.
        system = [part for part in system if not (part.get("text") or "").startswith(_BILLING_HEADER)]
    text = content_text(system, "system")
    return [{"role": "system", "content": text}] if text else []


def _messages(turn: Turn, param: str) -> list[Message]:
    """A turn's tool results, each a message, and then the rest of it."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results: list[Message] = []
    calls: list[EarlierCall] = []
    parts: list[ContentPart] = []
    thoughts = []
    for block in turn.content:
        match block["type"]:
            case "thinking":
                thoughts.append(_field(block, "thinking", param))
            case "tool_use":
                name, arguments = _field(block, "name", param), block.get("input")
                check_depth(arguments, param)
                calls.append({"id": block.get("id"), "function": {"name": name, "arguments": arguments}})
            case "tool_result":
                results.append(_result(block, param))
            case "redacted_thinking":
                pass
            case _:
                parts.append(_part(block, param))
    rest: Message = {
        "role": turn.role,
        "content": _content(parts),
        "reasoning": "\n".join(thoughts),
        "tool_calls": calls,
    }
    return [*results, rest] if parts or calls or not results else results


def _result(block: InputBlock, param: str) -> Message:
    given = block.get("content") or ""
    content = given if isinstance(given, str) else _content([_part(each, param) for each in given])
    if block.get("is_error"):
        content = f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error:"}, *content]
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}


def _part(block: ResultBlock, param: str) -> ContentPart:
    if block["type"] == "text":
        return {"type": "text", "text": _field(block, "text", param)}
    if block["type"] != "image":
        raise BadRequestError(f"`{param}` has a block of type {block['type'][:40]!r}, which is not supported.", param)
    match _field(block, "source", param):
        case {"type": "base64", "data": str(data)}:
            return {"type": "image_url", "image_url": f"data:;base64,{data}"}
        case {"type": "url", "url": str(url)}:
            return {"type": "image_url", "image_url": url}
    raise BadRequestError(f"`{param}` has an image whose `source` has neither base64 `data` nor a `url`.", param)


def _content(parts: list[ContentPart]) -> str | list[ContentPart]:
    return content_text(parts, "") if all(part["type"] == "text" for part in parts) else parts


def _field(block: ResultBlock, name: str, param: str) -> Any:
    if (value := block.get(name)) is None:
        raise BadRequestError(f"`{param}` has a {block['type']} block with no `{name}`.", param)
    return value


def _tool(tool: MessagesTool) -> Tool:
    return {
        "function": {
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.input_schema,
            "strict": tool.strict,
        }
    }


def _tool_choice(choice: MessagesToolChoice) -> Literal["auto", "none", "required"] | NamedToolChoice:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise BadRequestError("`tool_choice.name` is missing.", "tool_choice.name")
    return {"function": {"name": choice.name}}
