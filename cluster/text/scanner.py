"""Reads text that arrives in pieces, for parsers that are written as if they had all of it.

Each method is a generator that yields while it needs more text. None decides on less than it needs, so no parser built
from them can tell where the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE = " \t\r\n"
_INSIDE_STRING = re.compile(r'["\\]')
_OUTSIDE_STRING = re.compile(r'[]["{}<]')
_SCALAR_END = re.compile(r"[]},<\s]")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is not read yet."""
        self.has_ended = False
        self.was_cut_off = False
        """Whether the end came before the model meant it to."""
        self.record: list[str] | None = None
        """While this is a list, all that is read is added to it."""

    def read(self, length: int) -> str:
        piece, self.text = self.text[:length], self.text[length:]
        if self.record is not None:
            self.record.append(piece)
        return piece

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not (self.text or self.has_ended):
            yield
        return self.text[:1]

    def skip(self, characters: str = SPACE) -> Reading[str]:
        skipped = []
        while (first := (yield from self.peek())) and first in characters:
            skipped.append(self.read(len(self.text) - len(self.text.lstrip(characters))))
        return "".join(skipped)

    def take(self, literal: str) -> Reading[bool]:
        """Read `literal` if it comes next."""
        while literal != self.text and literal.startswith(self.text) and not self.has_ended:
            yield
        if self.text.startswith(literal):
            self.read(len(literal))
            return True
        self._drop_if_cut_off([literal])
        return False

    def until(self, markers: Sequence[str], emit: Emit) -> Reading[str]:
        """Emit the text before the first marker, and return that; or nothing, at the end. None may begin another."""
        while True:
            found = [(start, marker) for marker in markers if (start := self.text.find(marker)) >= 0]
            if found:
                start, marker = min(found)
                emit(self.read(start))
                return self.read(len(marker))
            emit(self.read(min((_start_of_prefix(self.text, marker) for marker in markers), default=len(self.text))))
            if self.has_ended:
                self._drop_if_cut_off(markers)
                emit(self.read(len(self.text)))
                return ""
            yield

    def json_value(self, emit: Emit) -> Reading[bool]:
        """Emit one JSON value, going only by its quotes and brackets. Return whether it was whole."""
        if (yield from self.peek()) not in '"[{':
            return bool((yield from self._up_to(_SCALAR_END, emit)))
        depth, in_string = 0, False
        while True:
            character = yield from self._up_to(_INSIDE_STRING if in_string else _OUTSIDE_STRING, emit)
            if character in ("", "<"):  # A closing tag ends a value whose brackets were left open.
                return False
            emit(self.read(1))
            if character == "\\":
                yield from self.peek()
                emit(self.read(1))
            elif character == '"':
                in_string = not in_string
            else:
                depth += 1 if character in "[{" else -1
            if not (depth or in_string):
                return True

    def _up_to(self, pattern: re.Pattern[str], emit: Emit) -> Reading[str]:
        while (yield from self.peek()):
            if match := pattern.search(self.text):
                emit(self.read(match.start()))
                return match[0]
            emit(self.read(len(self.text)))
        return ""

    def _drop_if_cut_off(self, markers: Sequence[str]) -> None:
        """Half a marker is still markup. One character of it is more likely text."""
        if self.was_cut_off and len(self.text) > 1 and any(marker.startswith(self.text) for marker in markers):
            self.text = ""


def _start_of_prefix(text: str, marker: str) -> int:
    """Where the longest ending of `text` starts that could become `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
