"""The requests of the HTTP API, with the bounds on each field. `None` means that a field is absent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Required, TypedDict

from msgspec import Meta, Struct

from cownose.sampling import (
    LogitBias,
    LogprobCount,
    Penalty,
    Probability,
    RepetitionPenalty,
    Seed,
    Temperature,
    TokenCount,
    TokenId,
    TopK,
)

if TYPE_CHECKING:
    from cownose.processors import ProcessorSpec

    Processor = ProcessorSpec | dict[str, Any]
else:
    # A spec is encoded as an object, and the server reads it as one, since operators add types of their own.
    Processor = dict[str, Any]

TOOL_NAME = r"[\w.:/-]{1,128}"
MAX_TOOLS = 1024
MAX_MESSAGES = 16384
MAX_INPUTS = 2048

Phrase = Annotated[str, Meta(max_length=1024)]
Stops = Annotated[Sequence[Phrase], Meta(max_length=64)]
ToolName = Annotated[str, Meta(pattern=f"^{TOOL_NAME}$(?!\\n)")]
Priority = Annotated[float, Meta(ge=-1.7976931348623157e308, le=1.7976931348623157e308)]
ServiceTier = Literal["auto", "default", "standard_only", "scale", "flex", "priority"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ImageUrl(TypedDict):
    url: str


class ContentPart(TypedDict, total=False):
    type: Required[str]
    text: str | None
    refusal: str | None
    image_url: ImageUrl | str | None


class Function(TypedDict, total=False):
    name: Required[ToolName]
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool | None


class Tool(TypedDict, total=False):
    """A function that the model may call. With `strict`, its arguments always fit the JSON schema `parameters`."""

    type: Literal["function"] | None
    function: Required[Function]


class FunctionName(TypedDict):
    name: ToolName


class NamedToolChoice(TypedDict, total=False):
    type: Literal["function"] | None
    function: Required[FunctionName]


class CalledFunction(TypedDict, total=False):
    name: Required[str]
    arguments: str | dict[str, Any] | None


class EarlierCall(TypedDict, total=False):
    id: str | None
    type: Literal["function"] | None
    function: Required[CalledFunction]


class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | list[ContentPart] | None
    name: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[EarlierCall] | None
    tool_call_id: str | None


class JsonSchema(TypedDict, total=False):
    name: str | None
    schema: dict[str, Any] | None
    strict: bool | None


class ResponseFormat(TypedDict, total=False):
    type: Required[Literal["text", "json_object", "json_schema"]]
    json_schema: JsonSchema | None


class StructuredOutputs(TypedDict, total=False):
    """What the output must match. Give exactly one."""

    json: dict[str, Any] | str | None
    json_object: bool | None
    regex: str | None
    choice: Annotated[list[str], Meta(min_length=1)] | None
    grammar: str | None


class Prediction(TypedDict, total=False):
    """A guess at the output. Where it is right, the same output comes sooner."""

    type: Literal["content"] | None
    content: Required[str | list[ContentPart]]


class StreamOptions(TypedDict, total=False):
    include_usage: bool | None
    continuous_usage_stats: bool | None


Messages = Annotated[Sequence[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[Sequence[Tool], Meta(max_length=MAX_TOOLS)]


class GenerationRequest(Struct, kw_only=True, omit_defaults=True):
    """The fields that chat and text completions share."""

    model: Phrase | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    priority: Priority | None = None
    service_tier: ServiceTier | None = None
    cache_salt: Phrase | None = None
    prediction: Prediction | None = None

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount | None = None
    stop: Phrase | Stops | None = None
    stop_token_ids: Annotated[Sequence[TokenId], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None

    seed: Seed | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    allowed_token_ids: Annotated[Sequence[TokenId], Meta(min_length=1, max_length=2**18)] | None = None
    bad_words: Annotated[Sequence[Annotated[str, Meta(max_length=128)]], Meta(max_length=1024)] | None = None
    logit_bias: Annotated[dict[TokenId, LogitBias], Meta(max_length=2**18)] | None = None
    logits_processors: Sequence[Processor] | None = None
    thinking_token_budget: TokenCount | None = None

    prompt_logprobs: LogprobCount | None = None
    return_token_ids: bool | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class _Messages(GenerationRequest):
    messages: Messages


class ChatRequest(_Messages, kw_only=True):
    """The body of `POST /v1/chat/completions`."""

    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class _Prompt(GenerationRequest):
    prompt: str | Annotated[Sequence[str | TokenId | list[TokenId]], Meta(min_length=1)]


class CompletionRequest(_Prompt, kw_only=True):
    """The body of `POST /v1/completions`. A prompt is text or token ids, and several come as a list."""

    logprobs: LogprobCount | None = None
    echo: bool | None = None


class PoolingRequest(Struct, kw_only=True, omit_defaults=True):
    """The fields that embedding and reranking share."""

    model: Phrase | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None = None
    priority: Priority | None = None
    cache_salt: Phrase | None = None


class _Input(PoolingRequest):
    input: str | Annotated[Sequence[str | TokenId | list[TokenId]], Meta(min_length=1)]


class EmbeddingRequest(_Input, kw_only=True):
    """The body of `POST /v1/embeddings`. An input is text or token ids, and several come as a list."""

    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    add_special_tokens: bool | None = None


class Document(TypedDict):
    text: str


class _Documents(PoolingRequest):
    query: str
    documents: Annotated[Sequence[str | Document], Meta(min_length=1, max_length=MAX_INPUTS)]


class RerankRequest(_Documents, kw_only=True):
    """The body of `POST /v1/rerank`."""

    top_n: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=1, lt=2**31)] | None = None

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each["text"] for each in self.documents]


class AdapterRequest(Struct, omit_defaults=True):
    """The body of `POST /admin/adapters`. `source` is a folder on the server, or a Hub name. `model` is the base."""

    name: Phrase
    source: Annotated[str, Meta(min_length=1, max_length=4096)]
    model: Phrase | None = None


class TokenizeRequest(Struct, omit_defaults=True):
    """The body of `POST /tokenize`. Give `prompt`, or `messages` with the fields that shape a chat's prompt."""

    prompt: str | None = None
    messages: Messages | None = None
    model: Phrase | None = None
    tools: Tools | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Struct, omit_defaults=True):
    """The body of `POST /detokenize`."""

    tokens: Annotated[Sequence[TokenId], Meta(max_length=2**20)]
    model: Phrase | None = None
