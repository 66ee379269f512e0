"""The middleware that every request passes: it shows its key, and has any error put in the envelope."""

import logging
import secrets
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.http.replies import error_response
from cownose.errors import APIError, AuthenticationError, ServerError

logger = logging.getLogger(__name__)

OPEN_PATH = "/health"


class Gate:
    def __init__(self, app: ASGIApp, api_keys: Callable[[], Collection[str]]) -> None:
        self._app = app
        self._api_keys = api_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_started = False

        async def watched_send(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            if scope["path"] != OPEN_PATH:
                self._authenticate(Headers(scope=scope))
            await self._app(scope, receive, watched_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_started:
                raise
            await error_response(as_api_error(error, scope), scope)(scope, receive, send)

    def _authenticate(self, headers: Headers) -> None:
        if not (keys := self._api_keys()):
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip(" ") if scheme.lower() == "bearer" else ""
        if not (given := [key.encode("latin-1") for key in (bearer, headers.get("x-api-key")) if key]):
            raise AuthenticationError("An API key is needed. Send it as `Authorization: Bearer KEY`.")
        if not any(secrets.compare_digest(each, key.encode()) for each in given for key in keys):
            raise AuthenticationError("The API key is wrong.")


def as_api_error(error: Exception, scope: Scope) -> APIError:
    """What the client is told. The cause of an unexpected error goes only to the log."""
    if isinstance(error, APIError):
        return error
    # Ray Serve gives each request that lacks one an `x-request-id`, and puts it on the response.
    logger.error("Request %.140r failed", Headers(scope=scope).get("x-request-id"), exc_info=error)
    return ServerError("The server failed. Its log has the cause, under this response's x-request-id.")
