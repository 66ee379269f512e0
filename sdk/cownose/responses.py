"""The responses of the HTTP API. A field with no default is always sent, even when it is null."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

FinishReason = Literal["stop", "length", "abort"]
Item = TypeVar("Item")


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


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


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str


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
        return self.choices[0].message.content


class ChatDelta(Struct, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None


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


class Model(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    root: str
    max_model_len: int | None
    """None while no engine is up."""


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
