"""The bodies of `/v1/responses`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cownose.requests import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ContentPart,
    Phrase,
    Priority,
    ReasoningEffort,
    ServiceTier,
    ToolName,
)
from cownose.sampling import Probability, Seed, Temperature, TokenCount

Status = Literal["in_progress", "completed", "incomplete"]


class InputItem(Struct):
    """Of type `message`, which is the default, `reasoning`, `function_call` or `function_call_output`."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None


class ResponsesTool(Struct):
    """Tools of any type but `function` are accepted, and not offered to the model."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ResponsesToolChoice(Struct):
    type: Literal["function"]
    name: ToolName


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | None = None


class ReasoningConfig(Struct):
    effort: ReasoningEffort | None = None


class ResponsesRequest(Struct):
    """The body of `POST /v1/responses`."""

    input: str | Annotated[list[InputItem], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: Phrase | None = None
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    stream: bool | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    thinking_token_budget: TokenCount | None = None
    service_tier: ServiceTier | None = None
    priority: Priority | None = None
    seed: Seed | None = None
    cache_salt: Phrase | None = None


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    status: Status
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: Status
    content: list[ReasoningText]
    summary: list[Any] = []


class FunctionCallItem(Struct, tag="function_call"):
    id: str
    status: Status
    call_id: str
    name: str
    arguments: str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem


class ResponsesUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class ResponsesResponse(Struct, kw_only=True, tag_field="object", tag="response"):
    id: str
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[OutputItem] = []
    usage: ResponsesUsage | None = None
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    text: TextConfig
    tools: list[ResponsesTool]
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice
    parallel_tool_calls: bool
    store: bool = False
