"""The responses of the HTTP API. A field with no default is always sent, even when it is null."""

import struct
from base64 import b64decode
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct, json, to_builtins

from cownose.requests import Document, Message

FinishReason = Literal["stop", "length", "tool_calls", "abort"]
Item = TypeVar("Item")


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int
    reasoning_tokens: int = 0


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class TopLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class CompletionLogprobs(Struct):
    """One entry in each list for each token. Nothing predicts a prompt's first token, so its logprobs are None."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedLogprob(Struct, gc=False):
    logprob: float
    rank: int | None
    """1 for the likeliest token; None for a token outside the alternatives that were asked for."""
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]
"""For each prompt token but the first, that token and its alternatives, by token id."""


class FunctionCall(Struct):
    name: str
    arguments: str
    """JSON text."""

    @property
    def kwargs(self) -> dict[str, Any]:
        """The arguments, decoded. Only a strict tool's are sure to be valid."""
        return json.decode(self.arguments, type=dict[str, Any])


class ToolCall(Struct, tag_field="type", tag="function"):
    id: str
    function: FunctionCall

    def result(self, content: str) -> Message:
        """The message that answers this call."""
        return {"role": "tool", "tool_call_id": self.id, "content": content}


class AssistantMessage(Struct, omit_defaults=True):
    """`reasoning` and `reasoning_content` are the same text, since clients know it by one name or the other."""

    role: Literal["assistant"]
    content: str | None
    tool_calls: list[ToolCall] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChatChoice(Struct, omit_defaults=True):
    index: int
    message: AssistantMessage
    finish_reason: FinishReason | None
    logprobs: ChatLogprobs | None
    token_ids: list[int] | None = None


class ChatCompletion(Struct, omit_defaults=True, tag_field="object", tag="chat.completion"):
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].message.content or ""

    @property
    def reasoning(self) -> str:
        return self.choices[0].message.reasoning or ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].message.tool_calls or []

    @property
    def message(self) -> Message:
        """The first choice, to be added to the conversation."""
        message: Message = to_builtins(self.choices[0].message)
        return message


class FunctionDelta(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class ToolCallDelta(Struct, omit_defaults=True):
    """A piece of a call. Only its first has `id`, `type` and the function's name."""

    index: int
    function: FunctionDelta
    id: str | None = None
    type: Literal["function"] | None = None


class ChatDelta(Struct, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChatChunkChoice(Struct, omit_defaults=True):
    index: int
    delta: ChatDelta
    finish_reason: FinishReason | None
    logprobs: ChatLogprobs | None = None
    token_ids: list[int] | None = None


class ChatChunk(Struct, omit_defaults=True, tag_field="object", tag="chat.completion.chunk"):
    """One event of a chat stream. It has one choice, or none if it only reports usage."""

    id: str
    created: int
    model: str
    choices: list[ChatChunkChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None

    @property
    def text(self) -> str:
        """The text that this event adds to its choice."""
        return (self.choices[0].delta.content or "") if self.choices else ""

    @property
    def reasoning(self) -> str:
        return (self.choices[0].delta.reasoning or "") if self.choices else ""

    @property
    def tool_calls(self) -> list[ToolCallDelta]:
        return (self.choices[0].delta.tool_calls or []) if self.choices else []


class CompletionChoice(Struct, omit_defaults=True):
    index: int
    text: str
    finish_reason: FinishReason | None
    logprobs: CompletionLogprobs | None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class Completion(Struct, omit_defaults=True, tag_field="object", tag="text_completion"):
    """A whole text completion, or one event of a streamed one."""

    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage | None = None

    @property
    def text(self) -> str:
        """The first choice's text; in a stream, the text that this event adds to its choice."""
        return self.choices[0].text if self.choices else ""


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str
    """As a string, it is little-endian float32 in base64."""

    @property
    def vector(self) -> list[float]:
        if isinstance(self.embedding, list):
            return self.embedding
        data = b64decode(self.embedding)
        return list(struct.unpack(f"<{len(data) // 4}f", data))


class Embeddings(Struct, tag_field="object", tag="list"):
    id: str
    model: str
    data: list[Embedding]
    usage: PoolingUsage

    @property
    def vectors(self) -> list[list[float]]:
        """One for each input, in order."""
        return [each.vector for each in self.data]


class RankedDocument(Struct, omit_defaults=True):
    index: int
    """In the request's `documents`."""
    relevance_score: float
    document: Document | None = None


class Ranking(Struct):
    id: str
    model: str
    results: list[RankedDocument]
    """Best first."""
    usage: PoolingUsage


class Tokenization(Struct):
    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str] | None


class Detokenization(Struct):
    prompt: str


class TokenizerInfo(Struct):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None


class Model(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    root: str
    max_model_len: int | None
    """None while no engine is up."""
    parent: str | None = None
    """An adapter's base model."""


class ProcessorInfo(Struct):
    """A logits processor that requests for `model` can name."""

    model: str
    name: str
    description: str
    arguments: dict[str, Any]
    """A JSON schema."""


class Listing(Struct, Generic[Item], tag_field="object", tag="list"):
    data: list[Item]


class EngineStatus(Struct, frozen=True, kw_only=True):
    """One entry of `GET /cluster`."""

    id: str
    model: str
    node: str
    pid: int
    state: str
    running: int
    waiting: int
    kv_blocks_used: int
    kv_blocks_total: int


class ClusterStatus(Struct):
    engines: list[EngineStatus]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class ErrorResponse(Struct):
    error: ErrorDetail
