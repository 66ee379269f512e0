"""Works out which tools a reply may call, and the grammar that holds it to them."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from cluster.text.tokenizer import Tokenizer
from cluster.text.tools.format import Schema, ToolFormat
from cownose.errors import BadRequestError
from cownose.requests import ChatRequest, Function
from cownose.sampling import Grammar
from sampling.grammar.lark import Lark
from sampling.grammar.source import check_grammar

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}
"""With any of these, an object may have keys that its `properties` do not list."""


class ToolUse(msgspec.Struct, frozen=True):
    format: ToolFormat
    functions: Sequence[Function]
    is_required: bool
    max_calls: int | None

    @property
    def schemas(self) -> dict[str, Schema]:
        return {function["name"]: function.get("parameters") or _NO_ARGUMENTS for function in self.functions}


def tool_use(request: ChatRequest, format_: ToolFormat) -> ToolUse | None:
    """None if the reply can call nothing."""
    choice = request.tool_choice or "auto"
    functions = [tool["function"] for tool in request.tools or ()]
    if len({function["name"] for function in functions}) < len(functions):
        raise BadRequestError("`tools` has two tools with the same name.", "tools")
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if isinstance(choice, str):
        if not functions:
            raise BadRequestError("`tool_choice` requires a call, but there are no `tools`.", "tool_choice")
        return ToolUse(format_, functions, choice == "required", 1 if request.parallel_tool_calls is False else None)
    name = choice["function"]["name"]
    if not (named := [function for function in functions if function["name"] == name]):
        raise BadRequestError(f"`tool_choice` names {name!r}, which is not in `tools`.", "tool_choice")
    return ToolUse(format_, named, True, 1)


def tool_grammar(use: ToolUse, answer: Grammar | None, tokenizer: Tokenizer) -> Grammar | None:
    """The checked grammar of a reply that is either calls or an answer. None if nothing needs enforcing."""
    schemas = use.schemas
    strict = {function["name"]: schemas[function["name"]] for function in use.functions if function.get("strict")}
    if not (use.is_required or strict or answer):
        return None
    if answer and answer.kind != "json" and not use.is_required:
        message = "`structured_outputs` can be combined with `tools` only as a JSON schema."
        raise BadRequestError(message, "structured_outputs")
    # The schema of a tool that is not strict is only advice, and may use keywords that no grammar can enforce.
    if len(strict) < len(use.functions):
        closed = {name: _closed(schema) for name, schema in schemas.items()}
        with suppress(ValueError):
            return _grammar(use, closed | strict, answer, tokenizer)
    try:
        return _grammar(use, strict, answer, tokenizer)
    except ValueError as error:
        raise BadRequestError(f"`tools` cannot be enforced: {error}", "tools") from None


def _closed(schema: Schema) -> Schema:
    """Clients list a function's parameters without forbidding others, and a model then invents some."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or schema.keys() & _OPENING_KEYWORDS:
        return schema
    is_complete = all(isinstance(key, str) and key in listed for key in required)
    return schema | {"additionalProperties": False} if is_complete else schema


def _grammar(use: ToolUse, enforced: dict[str, Schema], answer: Grammar | None, tokenizer: Tokenizer) -> Grammar:
    format_ = use.format
    lark = Lark(tokenizer.added_ids)
    rules = []
    for name, schema in use.schemas.items():
        if name in enforced and schema.get("type", "object") != "object":
            raise ValueError(f"the parameters of {name!r} must be an object")
        rules.append(format_.call_rule(lark, name, {"type": "object"} | enforced[name] if name in enforced else None))
    one, several = format_.calls_rule(lark, lark.rule(" | ".join(rules)))
    calls = lark.rule(one if use.max_calls else several)
    options = [calls] if format_.may_omit_opener else []
    if use.is_required or answer:
        options.append(f"{lark.marker(format_.opener)} {calls}")
        if answer and not use.is_required:
            schema = msgspec.json.decode(answer.source.removeprefix("\ufeff"))
            options.append(lark.json(schema if isinstance(schema, dict) else {"allOf": [schema]}))
    else:
        # Free text must not be able to spell a call, which the parser would take without its being checked.
        call_start = r'\s*\{[\s,]*"(name|parameters|arguments|type|id)"' if format_.may_omit_opener else ""
        text, text_and_opener = lark.prose(format_.opener, not_starting=call_start)
        options += [text, f"{text_and_opener} {calls}"]
    grammar = Grammar("grammar", lark.source(" | ".join(options)))
    check_grammar(grammar)
    return grammar
