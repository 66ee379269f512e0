"""Qwen's XML format, whose values have no types but those of the tool's schema."""

import re
from collections.abc import Mapping
from typing import Any

from cluster.text.parts import PartWriter
from cluster.text.scanner import Reading, Scanner
from cluster.text.tools.format import NOT_JSON, Schema, json_text, json_value
from cluster.text.tools.json_formats import Hermes
from cownose.requests import TOOL_NAME
from sampling.grammar.lark import Lark

_END = "</parameter>"
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", str: "string"}


class QwenXml(Hermes):
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, a line for each."""

    def read_calls(self, scanner: Scanner, out: PartWriter, tools: Mapping[str, Schema]) -> Reading[None]:
        name = yield from _read_tag(scanner, "<function=")
        if name is None or not re.fullmatch(TOOL_NAME, name):
            return
        out.begin_call(name)
        properties = tools.get(name, {}).get("properties")
        out.arguments("{")
        separator = ""
        while (key := (yield from _read_tag(scanner, "<parameter="))) is not None:
            out.arguments(f"{separator}{json_text(key)}: ")
            separator = ", "
            if not (yield from _read_value(scanner, out, properties.get(key) if isinstance(properties, dict) else {})):
                return
        if (yield from scanner.take("</function>")) or not scanner.was_cut_off:
            out.arguments("}")
            out.end_call()
        yield from scanner.skip()
        yield from scanner.take("</tool_call>")

    def call_rule(self, lark: Lark, name: str, schema: Schema | None) -> str:
        if schema is None:
            parameters = f'("<parameter=" /[^<>\\n]+/ ">\\n" {lark.through(_END)} "\\n")*'
        else:
            parameters = _parameters_rule(lark, schema)
        head = lark.text(f"<function={name}>\n")
        return f'{head} {parameters} "</function>"'


def _read_tag(scanner: Scanner, start: str) -> Reading[str | None]:
    yield from scanner.skip()
    pieces: list[str] = []
    if (yield from scanner.take(start)) and (yield from scanner.until([">"], pieces.append)):
        return "".join(pieces)
    return None


def _read_value(scanner: Scanner, out: PartWriter, schema: Any) -> Reading[bool]:
    yield from scanner.take("\n")
    ends = ["\n" + _END, _END]
    if _is_bare_string(schema):
        out.arguments('"')
        end = yield from scanner.until(ends, lambda text: out.arguments(json_text(text)[1:-1]))
        out.arguments('"' if end else "")
    else:
        pieces: list[str] = []
        if end := (yield from scanner.until(ends, pieces.append)):
            out.arguments(_typed("".join(pieces), schema))
    return bool(end)


def _is_bare_string(schema: Any) -> bool:
    """Whether the value is written as it is. A grammar has every other value written as JSON."""
    return (
        isinstance(schema, dict) and schema.get("type") == "string" and set(schema) <= {"type", "enum", *_ANNOTATIONS}
    )


def _typed(text: str, schema: Any) -> str:
    """The JSON for a value: what it spells if the schema may allow that, else a string."""
    spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
    value, types = json_value(spelled), _types(schema)
    name = _TYPE_NAMES.get(type(value), "null")
    fits = "string" not in types or None in types or name in types or (name == "integer" and "number" in types)
    return spelled if value is not NOT_JSON and fits else json_text(text)


def _types(schema: Any) -> list[Any]:
    """The types that a schema names, with None for a branch that names none."""
    if not isinstance(schema, dict):
        return [None]
    if isinstance(branches := schema.get("anyOf") or schema.get("oneOf"), list):
        return [name for branch in branches for name in _types(branch)]
    return names if isinstance(names := schema.get("type"), list) else [names]


def _parameters_rule(lark: Lark, schema: Schema) -> str:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if unknown := sorted(set(schema) - _OBJECT_KEYWORDS):
        raise ValueError(f"this model's tool format cannot enforce `{unknown[0]}` at the top of a schema")
    if not (isinstance(properties, dict) and isinstance(required, list)) or any(
        not isinstance(key, str) or key not in properties for key in required
    ):
        raise ValueError("`required` must list keys of `properties`")
    if re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json_text(schema)):
        raise ValueError("this model's tool format can enforce a `$ref` only into `$defs`")
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    rules = []
    for key, value in properties.items():
        if ">" in key:
            raise ValueError("this model's tool format cannot write a property whose name has `>`")
        head = lark.text(f"<parameter={key}>\n")
        rules.append(f'({head} {_value_rule(lark, value, definitions)} "\\n"){"" if key in required else "?"}')
    return " ".join(rules)


def _value_rule(lark: Lark, schema: Any, definitions: Schema) -> str:
    if not _is_bare_string(schema):
        value = lark.json(definitions | schema if isinstance(schema, dict) else {"allOf": [schema]})
        return f'{value} "\\n{_END}"'
    if "enum" not in schema:
        return lark.through(_END)
    if not (isinstance(schema["enum"], list) and (choices := [c for c in schema["enum"] if isinstance(c, str)])):
        raise ValueError("a string's `enum` must list strings")
    return "(" + " | ".join(lark.text(f"{choice}\n{_END}") for choice in choices) + ")"
