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
    OverloadedError,
    ServerError,
    TooLargeError,
    TransportError,
    UnavailableError,
)
from cownose.processors import DisallowedTokens, NoRepeatNgram, ProcessorSpec, ThinkingBudget
from cownose.requests import ChatRequest, CompletionRequest, Message
from cownose.responses import (
    ChatChunk,
    ChatCompletion,
    ClusterStatus,
    Completion,
    EngineStatus,
    Model,
    ProcessorInfo,
    Usage,
)

__all__ = [
    "APIError",
    "AsyncClient",
    "AuthenticationError",
    "BadRequestError",
    "ChatChunk",
    "ChatCompletion",
    "ChatRequest",
    "Client",
    "ClusterStatus",
    "Completion",
    "CompletionRequest",
    "ContextLengthError",
    "CownoseError",
    "DisallowedTokens",
    "EngineStatus",
    "Message",
    "Model",
    "NoRepeatNgram",
    "NotFoundError",
    "OverloadedError",
    "ProcessorInfo",
    "ProcessorSpec",
    "ServerError",
    "ThinkingBudget",
    "TooLargeError",
    "TransportError",
    "UnavailableError",
    "Usage",
]
