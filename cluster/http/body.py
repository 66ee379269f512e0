"""Reads a request's JSON body within the limits, and names the field at fault when it is wrong."""

import asyncio
import re
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from cluster.http.gate import caller_of
from cownose.errors import BadRequestError, TooLargeError

MAX_BODY_BYTES = 16 * 2**20
MAX_BRACKETS = 2**19
"""Of `[` and `{` in a body. Each can cost an object, which is twenty times its size."""
MAX_DEPTH = 64
_MAX_INLINE_BYTES = 2**16

T = TypeVar("T")


async def read_request(request: Request, parse: Callable[[bytes], T]) -> T:
    body = await _read_body(request)
    return parse(body) if len(body) <= _MAX_INLINE_BYTES else await asyncio.to_thread(parse, body)


async def _read_body(request: Request) -> bytes:
    too_large = f"The request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB."
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise TooLargeError(too_large)
    body, caller = bytearray(), caller_of(request.scope)
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise TooLargeError(too_large)
        caller.hold(len(chunk))
    if len(body) > MAX_BRACKETS and body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise TooLargeError(f"The request body has more than {MAX_BRACKETS} arrays and objects.")
    return bytes(body).removeprefix(BOM_UTF8)


def decode(body: bytes, type_: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=type_)
    except msgspec.ValidationError as error:
        raise _invalid_field(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequestError(f"The request body is not valid JSON: {error}") from None
    except RecursionError:
        raise BadRequestError(f"The request body is nested more than {MAX_DEPTH} deep.") from None


def check_depth(value: Any, param: str) -> None:
    """Bound a field whose shape is the caller's own, before recursive code meets it."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
        if not (level := [child for container in containers for child in container]):
            return
    raise BadRequestError(f"`{param}` is nested more than {MAX_DEPTH} deep.", param)


def unsupported(param: str) -> BadRequestError:
    return BadRequestError(f"`{param}` is not supported.", param, code="unsupported_parameter")


def _invalid_field(message: str) -> BadRequestError:
    if match := re.fullmatch(r"(.*) - at (?:`key` in )?`\$\.(.*)`", message, re.DOTALL):
        return BadRequestError(f"`{match[2]}` is not valid: {match[1][:200]}", match[2])
    if match := re.fullmatch("Object missing required field `(.*)`", message):
        return BadRequestError(f"`{match[1]}` is missing.", match[1])
    return BadRequestError(f"The request body is not valid: {message}")
