"""Finds the grammar that a request asks for, in either of its two spellings."""

from typing import Any, Literal

import msgspec

from cownose.errors import BadRequestError
from cownose.requests import GenerationRequest, ResponseFormat, StructuredOutputs
from cownose.sampling import Grammar
from sampling.grammar.source import check_grammar

_ANY_OBJECT = {"type": "object"}


def requested_grammar(request: GenerationRequest) -> Grammar | None:
    """Return the grammar, checked. That can take a while."""
    grammar, param = _from_response_format(request.response_format), "response_format"
    if request.structured_outputs and any(value is not None for value in request.structured_outputs.values()):
        if grammar:
            raise BadRequestError("Give `response_format` or `structured_outputs`, not both.", "structured_outputs")
        grammar, param = _from_structured_outputs(request.structured_outputs), "structured_outputs"
    if grammar:
        try:
            check_grammar(grammar)
        except ValueError as error:
            raise BadRequestError(f"`{param}` cannot be used: {error}", param) from None
    return grammar


def _from_response_format(format_: ResponseFormat | None) -> Grammar | None:
    if format_ is None or format_["type"] == "text":
        return None
    if format_["type"] == "json_object":
        return _grammar("json", _ANY_OBJECT)
    schema = (format_.get("json_schema") or {}).get("schema")
    if schema is None:
        param = "response_format.json_schema.schema"
        raise BadRequestError(f"`{param}` is missing.", param)
    return _grammar("json", schema)


def _from_structured_outputs(outputs: StructuredOutputs) -> Grammar:
    kinds: tuple[Literal["json", "regex", "choice", "grammar"], ...] = ("json", "regex", "choice", "grammar")
    grammars = [_grammar(kind, source) for kind in kinds if (source := outputs.get(kind)) is not None]
    if outputs.get("json_object"):
        grammars.append(_grammar("json", _ANY_OBJECT))
    if len(grammars) != 1:
        message = "`structured_outputs` needs exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`."
        raise BadRequestError(message, "structured_outputs")
    return grammars[0]


def _grammar(kind: Literal["json", "regex", "choice", "grammar"], source: Any) -> Grammar:
    return Grammar(kind, source if isinstance(source, str) else msgspec.json.encode(source).decode())
