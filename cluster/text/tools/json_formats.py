"""The formats whose arguments are JSON: Hermes (also Qwen's), Llama 3 and Mistral."""

import re
from collections.abc import Container, Mapping
from hashlib import sha256
from typing import Any

from cluster.text.parts import PartWriter
from cluster.text.scanner import SPACE, Reading, Scanner
from cluster.text.tools.format import Schema, ToolFormat, json_text, json_value
from cownose.requests import TOOL_NAME
from sampling.grammar.lark import Lark

_ANY_OBJECT = {"type": "object"}
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("type", "id")


class Hermes(ToolFormat):
    """`<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`"""

    opener = "<tool_call>"
    markers = (opener, "</tool_call>")

    def read_calls(self, scanner: Scanner, out: PartWriter, tools: Mapping[str, Schema]) -> Reading[None]:
        if (yield from _read_call_object(scanner, out)):
            yield from scanner.skip(SPACE + "}")
            yield from scanner.take("</tool_call>")

    def call_rule(self, lark: Lark, name: str, schema: Schema | None) -> str:
        return _object_rule(lark, name, "arguments", schema)

    def calls_rule(self, lark: Lark, call: str) -> tuple[str, str]:
        body = f'"\\n" {call} "\\n" {lark.marker("</tool_call>")}'
        return body, f'{body} ("\\n" {lark.marker(self.opener)} {body})*'


class Llama(ToolFormat):
    """`{"name": NAME, "parameters": {...}}`, at the start of the reply or after `<|python_tag|>`."""

    opener = "<|python_tag|>"
    markers = (opener,)
    may_omit_opener = True

    def read_calls(self, scanner: Scanner, out: PartWriter, tools: Mapping[str, Schema]) -> Reading[None]:
        # With no markup around it, only its name tells a call from an answer in JSON.
        while (yield from _read_call_object(scanner, out, tools)) and not out.is_full:
            yield from scanner.skip(SPACE + ";,")

    def call_rule(self, lark: Lark, name: str, schema: Schema | None) -> str:
        return _object_rule(lark, name, "parameters", schema)

    def calls_rule(self, lark: Lark, call: str) -> tuple[str, str]:
        return call, f'{call} ("; " {call})*'

    def adapt_history(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The templates take one call a message."""
        adapted: list[dict[str, Any]] = []
        for message in messages:
            adapted += [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
        return adapted


class Mistral(ToolFormat):
    """`[TOOL_CALLS][{"name": NAME, "arguments": {...}}]`, or in later models `[TOOL_CALLS]NAME[ARGS]{...}`."""

    opener = "[TOOL_CALLS]"
    markers = (opener, "[ARGS]", "[CALL_ID]")

    def __init__(self, *, writes_list: bool) -> None:
        self._writes_list = writes_list

    def read_calls(self, scanner: Scanner, out: PartWriter, tools: Mapping[str, Schema]) -> Reading[None]:
        yield from scanner.skip()
        if (yield from scanner.take("[")):
            while (yield from _read_call_object(scanner, out)) and not out.is_full:
                yield from scanner.skip(SPACE + ",")
            yield from scanner.take("]")
            return
        pieces: list[str] = []
        marker = yield from scanner.until(["[ARGS]", "[CALL_ID]"], pieces.append)
        if marker == "[CALL_ID]":
            marker = yield from scanner.until(["[ARGS]"], lambda _: None)
        if marker and _is_name(name := "".join(pieces).strip()):
            out.begin_call(name)
            yield from scanner.skip()
            if (yield from _read_arguments(scanner, out)):
                out.end_call()

    def call_rule(self, lark: Lark, name: str, schema: Schema | None) -> str:
        if self._writes_list:
            return _object_rule(lark, name, "arguments", schema)
        return f"{lark.text(name)} {lark.marker('[ARGS]')} {lark.json(schema or _ANY_OBJECT)}"

    def calls_rule(self, lark: Lark, call: str) -> tuple[str, str]:
        if self._writes_list:
            return f'" "? "[" {call} "]"', f'" "? "[" {call} (", " {call})* "]"'
        return call, f"{call} ({lark.marker(self.opener)} {call})*"

    def adapt_history(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The templates refuse an id that is not nine letters and digits."""
        for message in messages:
            for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
                if key in holder:
                    holder[key] = sha256(holder[key].encode()).hexdigest()[:9]
        return messages


def _object_rule(lark: Lark, name: str, key: str, schema: Schema | None) -> str:
    head = lark.text(f'{{"name": {json_text(name)}, "{key}": ')
    return f'{head} {lark.json(schema or _ANY_OBJECT)} "}}"'


def _is_name(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(TOOL_NAME, value) is not None


def _read_call_object(scanner: Scanner, out: PartWriter, names: Container[str] | None = None) -> Reading[bool]:
    """Read an object with a name and arguments, in either order. Return whether a call began."""
    yield from scanner.skip()
    if not (yield from scanner.take("{")):
        return False
    has_begun = has_arguments = False
    early_arguments = ""
    while True:
        yield from scanner.skip(SPACE + ",")
        if (yield from scanner.peek()) != '"':
            break
        key = json_value((yield from _read_value(scanner)))
        yield from scanner.skip(SPACE + ":")
        if key in _ARGUMENT_KEYS and not has_arguments:
            has_arguments = True
            if not has_begun:
                early_arguments = yield from _read_value(scanner)
            elif not (yield from _read_arguments(scanner, out)):
                return True
        elif has_begun or key in _OTHER_KEYS:
            yield from _read_value(scanner)
        elif key == "name":
            name = json_value((yield from _read_value(scanner)))
            if not _is_name(name) or (names is not None and name not in names):
                return False
            out.begin_call(name)
            out.arguments(early_arguments and _as_object(early_arguments))
            has_begun = True
        else:
            return False
    if has_begun and ((yield from scanner.take("}")) or not scanner.was_cut_off):
        out.arguments("" if has_arguments else "{}")
        out.end_call()
    return has_begun


def _read_value(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from scanner.json_value(pieces.append)
    return "".join(pieces)


def _read_arguments(scanner: Scanner, out: PartWriter) -> Reading[bool]:
    if (yield from scanner.peek()) == "{":
        return (yield from scanner.json_value(out.arguments))
    text = yield from _read_value(scanner)
    out.arguments(_as_object(text))
    return bool(text)


def _as_object(text: str) -> str:
    """Some models write null for no arguments, or put the object inside a string."""
    value = json_value(text)
    return "{}" if value is None else value if isinstance(value, str) else text
