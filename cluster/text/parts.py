"""What a reply is made of: reasoning, text and tool calls."""

import secrets
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from cluster.text.scanner import SPACE

Kind = Literal["reasoning", "text", "call"]


class Part(Struct, gc=False):
    """Reasoning, text, or a call's arguments as JSON; or a piece of one. Only a call's first piece has a name."""

    kind: Kind
    text: str
    name: str = ""
    call_id: str = ""

    def continues(self, kind: Kind) -> bool:
        return self.kind == kind and not self.name


def joined(pieces: Iterable[Part]) -> list[Part]:
    runs: list[list[Part]] = []
    for piece in pieces:
        if runs and piece.continues(runs[-1][0].kind):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return [Part(run[0].kind, "".join(piece.text for piece in run), run[0].name, run[0].call_id) for run in runs]


class PartWriter:
    """Collects a parser's findings. It holds back trailing whitespace, which belongs to any markup that follows."""

    def __init__(self, max_calls: int | None) -> None:
        self.parts: list[Part] = []
        self.num_calls = 0
        self.is_in_call = False
        self._max_calls = max_calls
        self._space = ""

    @property
    def is_full(self) -> bool:
        """Whether the last call that is allowed has ended."""
        return self.num_calls == self._max_calls and not self.is_in_call

    def reasoning(self, text: str) -> None:
        self._write("reasoning", text)

    def text(self, text: str) -> None:
        self._write("text", text)

    def drop_space(self) -> None:
        self._space = ""

    def flush_space(self, kind: Kind) -> None:
        if self._space:
            self.parts.append(Part(kind, self._space))
            self._space = ""

    def begin_call(self, name: str) -> None:
        self.drop_space()
        self.num_calls += 1
        self.is_in_call = True
        self.parts.append(Part("call", "", name, f"call_{secrets.token_hex(12)}"))

    def arguments(self, text: str) -> None:
        if text:
            self.parts.append(Part("call", text))

    def end_call(self) -> None:
        self.is_in_call = False

    def _write(self, kind: Kind, text: str) -> None:
        if certain := text.rstrip(SPACE):
            self.parts.append(Part(kind, self._space + certain))
            self._space = text[len(certain) :]
        else:
            self._space += text
