"""The error envelope of `/v1/messages`."""

from cluster.http.anthropic.types import MessagesError, MessagesErrorDetail
from cownose.errors import APIError

MESSAGES_PATH = "/v1/messages"
_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


def messages_error(error: APIError) -> MessagesError:
    return MessagesError(MessagesErrorDetail(_TYPES.get(error.status, error.type), error.message))
