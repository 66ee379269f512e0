"""Splits a model's text into reasoning, answer and tool calls, as it arrives."""

from collections.abc import Mapping

from msgspec import Struct

from cluster.text.parts import Part, PartWriter
from cluster.text.scanner import Reading, Scanner
from cluster.text.tools.format import Schema, ToolFormat


class ReplySyntax(Struct, frozen=True, kw_only=True):
    """The markup that one reply may hold."""

    thinking_markers: tuple[str, str] | None = None
    starts_thinking: bool = False
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Schema] = {}
    max_calls: int | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.thinking_markers or ()), *(self.tool_format.markers if self.tool_format else ()))


class ReplyParser:
    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        self._scanner = Scanner()
        self._out = PartWriter(syntax.max_calls)
        self.is_thinking = syntax.starts_thinking
        self._reading = self._reply()

    @property
    def is_full(self) -> bool:
        """Whether the reply has all the calls that it may have. Nothing after them is read."""
        return self._out.is_full

    @property
    def has_whole_calls(self) -> bool:
        return self._out.num_calls > 0 and not self._out.is_in_call

    def push(self, text: str) -> list[Part]:
        """Return the pieces that are now certain."""
        self._scanner.text += text
        next(self._reading, None)
        parts, self._out.parts = self._out.parts, []
        return parts

    def finish(self, text: str = "", *, was_cut_off: bool) -> list[Part]:
        parts = self.push(text)
        self._scanner.has_ended, self._scanner.was_cut_off = True, was_cut_off
        return parts + self.push("")

    def _reply(self) -> Reading[None]:
        if self._syntax.thinking_markers:
            yield from self._thinking(*self._syntax.thinking_markers)
        if self._syntax.tool_format:
            yield from self._answer_with_calls(self._syntax.tool_format)
        else:
            yield from self._scanner.until((), self._plain_text)
        if not self._out.num_calls:
            self._out.flush_space("text")

    def _plain_text(self, text: str) -> None:
        self._out.text(text)
        self._out.flush_space("text")

    def _thinking(self, start: str, end: str) -> Reading[None]:
        scanner, out = self._scanner, self._out
        space = yield from scanner.skip()
        if not (yield from scanner.take(start)) and not self._syntax.starts_thinking:
            scanner.text = space + scanner.text
            return
        self.is_thinking = True
        yield from scanner.skip()
        yield from scanner.until([end], out.reasoning)
        self.is_thinking = False
        out.drop_space()
        yield from scanner.skip("\n")

    def _answer_with_calls(self, format_: ToolFormat) -> Reading[None]:
        scanner, out = self._scanner, self._out
        if format_.may_omit_opener:
            out.text((yield from scanner.skip()))
            if (yield from scanner.peek()) == "{":
                yield from self._calls(format_, "")
        while not out.is_full and (opener := (yield from scanner.until([format_.opener], out.text))):
            yield from self._calls(format_, opener)

    def _calls(self, format_: ToolFormat, opener: str) -> Reading[None]:
        """Markup that turns out to name no tool is text, unless it was only cut off."""
        scanner, out = self._scanner, self._out
        scanner.record = record = [opener]
        calls_before = out.num_calls
        yield from format_.read_calls(scanner, out, self._syntax.tools)
        scanner.record = None
        if scanner.was_cut_off:
            scanner.text = ""
        elif out.num_calls == calls_before:
            out.text("".join(record))
        elif not out.is_full:
            yield from scanner.skip()
