"""The error envelope of `/v1/messages`."""

from cluster.http.anthropic.types import MessagesError, MessagesErrorDetail
from cownose.errors import APIError, ContextLengthError

MESSAGES_PATH = "/v1/messages"
_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


def messages_error(error: APIError) -> MessagesError:
    # Anthropic's clients know by these words when to shorten a conversation.
    prefix = "prompt is too long: " if isinstance(error, ContextLengthError) else ""
    return MessagesError(MessagesErrorDetail(_TYPES.get(error.status, error.type), prefix + error.message))
