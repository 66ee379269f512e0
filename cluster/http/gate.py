"""The middleware that every request passes: it shows its key, is counted, and has any error logged and enveloped."""

import logging
import re
import secrets
import traceback
from collections.abc import Callable, Collection
from contextlib import closing

from msgspec.structs import replace
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.http.admission import Admission, Holding
from cluster.http.policy import Policy
from cluster.http.replies import error_response
from cluster.pipeline.caller import Caller
from cownose.errors import APIError, AuthenticationError, ServerError

logger = logging.getLogger(__name__)

OPEN_PATH = "/health"

_CALLER = "cownose.caller"
_UNSAFE = re.compile(r"[^\w.:/=+-]", re.ASCII)
_MAX_LABEL = 64


class Gate:
    def __init__(self, app: ASGIApp, api_keys: Callable[[], Collection[str]], policy: Callable[[], Policy]) -> None:
        self._app = app
        self._api_keys = api_keys
        self._policy = policy
        self._admission = Admission()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_started = False

        async def watched_send(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        # Ray Serve gives each request that lacks one an `x-request-id`, and puts it on the response.
        headers, policy = Headers(scope=scope), self._policy()
        caller = scope[_CALLER] = Caller(request_id=_UNSAFE.sub("_", headers.get("x-request-id", "")[:_MAX_LABEL]))
        try:
            if scope["path"] != OPEN_PATH:
                caller = scope[_CALLER] = self._authenticate(caller, headers, policy)
            if scope["method"] != "POST":  # An overloaded router must still be able to say so.
                return await self._app(scope, receive, watched_send)
            with closing(Holding(self._admission, policy, caller.tenant)) as holding:
                scope[_CALLER] = replace(caller, hold=holding.add)
                await self._app(scope, receive, watched_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_started:
                raise
            await error_response(as_api_error(error, scope), scope)(scope, receive, send)

    def _authenticate(self, caller: Caller, headers: Headers, policy: Policy) -> Caller:
        api_keys = self._api_keys()
        if not (api_keys or policy.tenants or policy.admin_keys):
            return caller
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip(" ") if scheme.lower() == "bearer" else ""
        given = [key.encode("latin-1") for key in (bearer, headers.get("x-api-key")) if key]
        for key in given:
            if name := policy.tenant_of(key):
                return replace(caller, tenant=name, best_priority=policy.tenants[name].best_priority)
        if _has_one(given, policy.admin_keys):
            return replace(caller, is_admin=True)
        if _has_one(given, api_keys) or not (api_keys or policy.tenants):
            return caller
        missing = "An API key is needed. Send it as `Authorization: Bearer KEY`."
        raise AuthenticationError("The API key is wrong." if given else missing)


def _has_one(given: list[bytes], keys: Collection[str]) -> bool:
    return any(secrets.compare_digest(each, key.encode()) for each in given for key in keys)


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope[_CALLER]
    return caller


def as_api_error(error: Exception, scope: Scope) -> APIError:
    """Log the failure, and return what the client is told.

    The text of a refusal, an engine's failure or an unexpected exception can quote the request, so none is logged.
    """
    if not isinstance(error, APIError):
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        _log(logging.ERROR, scope, f"{type(error).__name__} at\n{frames}")
        return ServerError("The server failed. Its log has the cause, under this response's x-request-id.")
    if error.status < 500:
        _log(logging.INFO, scope, f"{error.status} {error.code or error.type}")
    elif scope["path"] != OPEN_PATH:
        cause = error.code if error.code == "internal" else repr(error.message[:300])
        _log(logging.WARNING, scope, f"{error.status} {cause}")
    return error


def _log(level: int, scope: Scope, cause: str) -> None:
    caller = caller_of(scope)
    tenant = f" of tenant {caller.tenant}" if caller.tenant else ""
    logger.log(level, "Request %s%s to %.100r failed: %s", caller.request_id, tenant, scope["path"], cause)
