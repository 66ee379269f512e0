"""The middleware that every request passes: it gets an id, shows its key, and has any error put in the envelope."""

import logging
import re
import secrets
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.http.replies import error_response
from cownose.errors import APIError, AuthenticationError, ServerError

logger = logging.getLogger(__name__)

_OPEN_PATH = "/health"
_SAFE_REQUEST_ID = re.compile(r"[!-~]{1,128}")


class Gate:
    def __init__(self, app: ASGIApp, api_keys: Callable[[], Collection[str]]) -> None:
        self._app = app
        self._api_keys = api_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        request_id = headers.get("x-request-id", "")
        if not _SAFE_REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(16)
        has_started = False

        async def send_with_id(message: Message) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            if scope["path"] != _OPEN_PATH:
                self._authenticate(headers)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_started:
                raise
            await error_response(as_api_error(error, request_id))(scope, receive, send_with_id)

    def _authenticate(self, headers: Headers) -> None:
        if not (keys := self._api_keys()):
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (given := given.strip(" ")):
            raise AuthenticationError("An API key is needed. Send it as `Authorization: Bearer KEY`.")
        if not any(secrets.compare_digest(given.encode("latin-1"), key.encode()) for key in keys):
            raise AuthenticationError("The API key is wrong.")


def as_api_error(error: Exception, request_id: str) -> APIError:
    """What the client is told. The cause of an unexpected error goes only to the log."""
    if isinstance(error, APIError):
        return error
    logger.error("Request %s failed", request_id, exc_info=error)
    return ServerError(f"The server failed. Its log has the cause, under {request_id}.")
