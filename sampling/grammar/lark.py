"""Builds a grammar in llguidance's Lark out of text, markers and JSON schemas."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from sampling.grammar.source import JSON_LAYOUT


class Lark:
    """Each method returns an expression, to be used in a rule."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the markers that are tokens of their own, which text in a grammar does not match."""
        self._marker_ids = marker_ids
        self._names: dict[tuple[str, str, str], str] = {}

    def source(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (_, options, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str) -> str:
        return self._define("rule", "", body)

    def text(self, text: str) -> str:
        return msgspec.json.encode(text).decode().replace("\x7f", "\\u007f")

    def marker(self, text: str) -> str:
        return f"<[{self._marker_ids[text]}]>" if text in self._marker_ids else self.text(text)

    def json(self, schema: dict[str, Any]) -> str:
        own = schema.get("x-guidance")
        options = JSON_LAYOUT | own if isinstance(own, dict) else JSON_LAYOUT
        return self.rule("%json " + msgspec.json.encode(schema | {"x-guidance": options}).decode())

    def through(self, text: str) -> str:
        """Anything up to and including the first `text`."""
        return self._define("rule", "[lazy]", f"/(?s:.*)/ {self.text(text)}")

    def prose(self, marker: str, *, not_starting: str = "") -> tuple[str, str]:
        """Free text without the marker, and free text that ends with it. Neither starts with the regex given."""
        barred = f" & ~/{not_starting}(?s:.*)/" if not_starting else ""
        anything = self._define("TEXT", "", f"/(?s:.*)/{barred}")
        pattern = re.escape(marker).replace("/", "\\/")
        without = self._define("TEXT", "", f"{anything} & ~/(?s:.*){pattern}(?s:.*)/")
        if marker in self._marker_ids:
            return f"{without}?", f"{without}? {self.marker(marker)}"
        return f"{without}?", self._define("rule", "[lazy]", f"{anything} {self.text(marker)}")

    def _define(self, prefix: str, options: str, body: str) -> str:
        return self._names.setdefault((prefix, options, body), f"{prefix}_{len(self._names)}")
