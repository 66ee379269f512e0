"""Describes the API from its types: as an OpenAPI document, and as a page that needs no script and no other host."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2
import msgspec
from starlette.requests import Request
from starlette.responses import Response

from cluster.http.anthropic.errors import MESSAGES_PATH
from cluster.http.anthropic.types import MessagesError
from cluster.http.gate import OPEN_PATH
from cownose.responses import ErrorResponse


@dataclass(frozen=True)
class Endpoint:
    """A route. It is a POST if it has a request type. Its handler's docstring describes it."""

    path: str
    handler: Callable[[Request], Awaitable[Response]]
    response: Any
    request: Any = None
    event: Any = None
    """The type of a stream's events, if it can stream."""
    deletes: bool = False

    @property
    def method(self) -> str:
        return "POST" if self.request else "DELETE" if self.deletes else "GET"


def openapi_document(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    used = (type_ for each in endpoints for type_ in (each.request, each.response, each.event) if type_)
    types = [ErrorResponse, MessagesError, *used]
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Cownose", "version": version("cownose")},
        "paths": {
            each.path.replace(":path", ""): {each.method.lower(): _operation(each, schemas)} for each in endpoints
        },
        "components": {"schemas": components, "securitySchemes": keys},
        "security": [{name: []} for name in keys],
    }


def _operation(endpoint: Endpoint, schemas: dict[Any, Any]) -> dict[str, Any]:
    def content(type_: Any, media_type: str = "application/json") -> dict[str, Any]:
        return {media_type: {"schema": schemas[type_]}}

    answers = content(endpoint.response) | (content(endpoint.event, "text/event-stream") if endpoint.event else {})
    error = MessagesError if endpoint.path.startswith(MESSAGES_PATH) else ErrorResponse
    operation: dict[str, Any] = {
        "operationId": endpoint.handler.__name__,
        "summary": endpoint.handler.__doc__,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"\{(\w+)", endpoint.path)
        ],
        "responses": {
            "200": {"description": "The answer", "content": answers},
            "default": {"description": "An error", "content": content(error)},
        },
    }
    if endpoint.request:
        operation["requestBody"] = {"required": True, "content": content(endpoint.request)}
    return operation | {"security": []} if endpoint.path == OPEN_PATH else operation


def reference_page(document: dict[str, Any]) -> str:
    source = files("cluster.http").joinpath("reference.html").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    return template.render(document)
