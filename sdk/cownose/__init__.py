"""The Cownose client SDK and the public types."""

from cownose.async_client import AsyncClient
from cownose.client import Client
from cownose.errors import (
    APIError,
    AuthenticationError,
    BadRequestError,
    ContextLengthError,
    CownoseError,
    NotFoundError,
    OutputError,
    OverloadedError,
    ServerError,
    TooLargeError,
    TransportError,
    UnavailableError,
)
from cownose.images import image
from cownose.processors import DisallowedTokens, NoRepeatNgram, ProcessorSpec, ThinkingBudget
from cownose.requests import ChatRequest, CompletionRequest, EmbeddingRequest, Message, RerankRequest, Tool
from cownose.responses import (
    ChatChunk,
    ChatCompletion,
    ClusterStatus,
    Completion,
    Embeddings,
    EngineStatus,
    Model,
    ProcessorInfo,
    Ranking,
    TokenizerInfo,
    ToolCall,
    Usage,
)
from cownose.schemas import tool
from cownose.streams import AsyncChatStream, ChatStream

__all__ = [
    "APIError",
    "AsyncChatStream",
    "AsyncClient",
    "AuthenticationError",
    "BadRequestError",
    "ChatChunk",
    "ChatCompletion",
    "ChatRequest",
    "ChatStream",
    "Client",
    "ClusterStatus",
    "Completion",
    "CompletionRequest",
    "ContextLengthError",
    "CownoseError",
    "DisallowedTokens",
    "EmbeddingRequest",
    "Embeddings",
    "EngineStatus",
    "Message",
    "Model",
    "NoRepeatNgram",
    "NotFoundError",
    "OutputError",
    "OverloadedError",
    "ProcessorInfo",
    "ProcessorSpec",
    "Ranking",
    "RerankRequest",
    "ServerError",
    "ThinkingBudget",
    "TokenizerInfo",
    "TooLargeError",
    "Tool",
    "ToolCall",
    "TransportError",
    "UnavailableError",
    "Usage",
    "image",
    "tool",
]
