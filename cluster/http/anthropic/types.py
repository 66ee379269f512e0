"""The bodies of `/v1/messages`."""

from typing import Annotated, Any, Literal, Required, TypedDict

from msgspec import Meta, Struct

from cownose.requests import MAX_MESSAGES, MAX_TOOLS, ContentPart, Phrase, Priority, ServiceTier, Stops, ToolName
from cownose.sampling import Probability, Seed, Temperature, TokenCount, TopK


class ImageSource(TypedDict, total=False):
    """Of type `base64` or `url`."""

    type: Required[str]
    data: str | None
    url: str | None


class ResultBlock(TypedDict, total=False):
    """Of type `text` or `image`."""

    type: Required[str]
    text: str | None
    source: ImageSource | None


class InputBlock(ResultBlock, total=False):
    """Of type `text`, `image`, `thinking`, `redacted_thinking`, `tool_use` or `tool_result`."""

    thinking: str | None
    id: str | None
    name: str | None
    input: dict[str, Any] | None
    tool_use_id: str | None
    content: str | list[ResultBlock] | None
    is_error: bool | None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


class MessagesTool(Struct):
    name: ToolName
    type: Literal["custom"] | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    format: OutputFormat | None = None


class MessagesRequest(Struct):
    """The body of `POST /v1/messages` and of its `count_tokens`."""

    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: Phrase | None = None
    system: str | list[ContentPart] | None = None
    max_tokens: TokenCount | None = None
    stream: bool | None = None
    stop_sequences: Stops | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    service_tier: ServiceTier | None = None
    priority: Priority | None = None
    seed: Seed | None = None
    cache_salt: Phrase | None = None
    mcp_servers: Annotated[list[Any], Meta(max_length=0, description="Not supported.")] | None = None


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


Block = TextBlock | ThinkingBlock | ToolUseBlock
StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class MessagesUsage(Struct):
    """`input_tokens` leaves out the tokens that were read from the cache."""

    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0


class MessagesResponse(Struct, tag="message"):
    id: str
    model: str
    content: list[Block]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessagesUsage
    role: Literal["assistant"] = "assistant"


class InputTokens(Struct):
    input_tokens: int


class MessagesErrorDetail(Struct):
    type: str
    message: str


class MessagesError(Struct, tag="error"):
    error: MessagesErrorDetail
