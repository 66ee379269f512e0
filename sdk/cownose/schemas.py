"""Turns Python types and functions into JSON schemas, and a model's JSON back into those types."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_type_hints

import msgspec

from cownose.errors import OutputError
from cownose.requests import ResponseFormat, Tool
from cownose.responses import ChatCompletion

T = TypeVar("T")


def tool(source: Callable[..., Any], *, strict: bool = True) -> Tool:
    """Describe an annotated function, or a type that holds the arguments, by its name and docstring."""
    schema = json_schema(source if isinstance(source, type) else _arguments_type(source))
    parameters = {key: value for key, value in schema.items() if key not in ("title", "description")}
    description = inspect.cleandoc(source.__doc__ or "")
    return {
        "type": "function",
        "function": {"name": source.__name__, "description": description, "parameters": parameters, "strict": strict},
    }


def json_schema(type_: Any) -> dict[str, Any]:
    """Of a pydantic model, or of any type that msgspec knows. Objects are closed, or models invent properties."""
    schema = type_.model_json_schema() if hasattr(type_, "model_json_schema") else msgspec.json.schema(type_)
    definitions = schema.pop("$defs", {})
    for each in (schema, *definitions.values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        schema |= definitions[name]
        if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
            del definitions[name]
    return {**schema, "$defs": definitions} if definitions else dict(schema)


def response_format(type_: Any) -> ResponseFormat:
    return {"type": "json_schema", "json_schema": {"schema": json_schema(type_)}}


def parse_answer(completion: ChatCompletion, type_: type[T]) -> T:
    if (reason := completion.choices[0].finish_reason) != "stop":
        raise OutputError(f"There is no whole answer: the finish reason is {reason!r}.", completion)
    try:
        if hasattr(type_, "model_validate_json"):
            return cast(T, cast(Any, type_).model_validate_json(completion.text))
        return msgspec.json.decode(completion.text, type=type_)
    except (ValueError, msgspec.DecodeError) as error:
        raise OutputError(f"The answer does not fit the type: {error}", completion) from error


def _arguments_type(function: Callable[..., Any]) -> type:
    hints = get_type_hints(function, include_extras=True)
    fields = [
        (name, hints.get(name, Any), msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    return msgspec.defstruct(function.__name__, fields, kw_only=True)
