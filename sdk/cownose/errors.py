"""The errors that the server reports and the clients raise.

CownoseError
├── TransportError              no answer, or one that was cut short
├── OutputError                 the answer is not of the type that was asked for
└── APIError                    the server answered with an error
    ├── BadRequestError         400
    │   ├── ContextLengthError  400, the prompt leaves no room for output
    │   └── TooLargeError       413
    ├── AuthenticationError     401
    ├── NotFoundError           404
    ├── OverloadedError         429
    └── ServerError             500
        └── UnavailableError    503
"""

from cownose.responses import ChatCompletion, ErrorDetail, ErrorResponse


class CownoseError(Exception):
    """The base of all errors."""


class TransportError(CownoseError):
    """The server could not be reached, or its answer was cut short or made no sense."""


class OutputError(CownoseError):
    """The answer was cut off, or is not of the type that was asked for. `completion` has it."""

    def __init__(self, message: str, completion: ChatCompletion) -> None:
        super().__init__(message)
        self.completion = completion


class APIError(CownoseError):
    """The server answered with an error. `param` names the field at fault, if there is one."""

    status = 400
    type = "invalid_request_error"
    code: str | None = None
    retry_after: float | None = None
    """Seconds to wait before trying again."""
    request_id: str | None = None

    def __init__(
        self, message: str, param: str | None = None, *, code: str | None = None, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.code
        self.status = status or self.status

    def response(self) -> ErrorResponse:
        return ErrorResponse(ErrorDetail(self.message, self.type, self.param, self.code))


class BadRequestError(APIError):
    """The request is wrong, and would be so again."""


class ContextLengthError(BadRequestError):
    """The prompt leaves no room for output."""

    code = "context_length_exceeded"


class TooLargeError(BadRequestError):
    """The body is over the limit."""

    status = 413
    code = "request_too_large"


class AuthenticationError(APIError):
    """The API key is missing or wrong."""

    status = 401
    type = "authentication_error"
    code = "invalid_api_key"


class NotFoundError(APIError):
    """There is no such model or route."""

    status = 404
    type = "not_found_error"


class OverloadedError(APIError):
    """The router was full, or an engine's queue was and this request was the least urgent."""

    status = 429
    type = "rate_limit_error"
    code = "overloaded"
    retry_after = 1


class ServerError(APIError):
    """Something broke in the server."""

    status = 500
    type = "server_error"


class UnavailableError(ServerError):
    """No engine is up."""

    status = 503
    code = "unavailable"
    retry_after = 1
