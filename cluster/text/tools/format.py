"""What the pipeline needs to know about one way of writing tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import msgspec

from cluster.text.parts import PartWriter
from cluster.text.scanner import Reading, Scanner
from sampling.grammar.lark import Lark

Schema = dict[str, Any]
NOT_JSON = object()


class ToolFormat(ABC):
    opener: str
    """The marker that calls begin with."""
    markers: tuple[str, ...]
    """All markers that a tokenizer may have a token for."""
    may_omit_opener = False
    """Whether a reply that starts with a JSON object may be a call."""

    @abstractmethod
    def read_calls(self, scanner: Scanner, out: PartWriter, tools: Mapping[str, Schema]) -> Reading[None]:
        """Read all that belongs to an opener, which has been read."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, schema: Schema | None) -> str:
        """The grammar of one call. Without a schema, it has any arguments. May raise `ValueError`."""

    @abstractmethod
    def calls_rule(self, lark: Lark, call: str) -> tuple[str, str]:
        """The grammars of what follows the first opener: with exactly one call, and with any number."""

    def adapt_history(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Meet the demands that this format's templates make of earlier calls."""
        return messages


def json_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def json_value(text: str) -> Any:
    """The value, or `NOT_JSON`."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return NOT_JSON
