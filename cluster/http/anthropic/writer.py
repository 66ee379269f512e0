"""Writes a reply as a message or its events."""

import msgspec

from cluster.http.anthropic.errors import messages_error
from cluster.http.anthropic.types import (
    Block,
    MessagesResponse,
    MessagesUsage,
    StopReason,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
)
from cluster.http.blocks import Event
from cluster.pipeline.generation import Generation
from cluster.text.parts import Part
from cluster.text.tools.format import json_value
from cownose.errors import APIError
from cownose.responses import FinishReason

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS: dict[FinishReason, StopReason] = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesWriter:
    def __init__(self, model: str, generation: Generation) -> None:
        self._model = model
        self._generation = generation

    def whole(self, blocks: list[Part], finish_reason: FinishReason | None) -> MessagesResponse:
        usage = self._generation.usage()
        cached = usage.prompt_tokens_details.cached_tokens
        message = MessagesResponse(
            f"msg_{self._generation.id}",
            self._model,
            [_block(block, block.text) for block in blocks],
            _STOP_REASONS[finish_reason] if finish_reason else None,
            None,
            MessagesUsage(usage.prompt_tokens - cached, usage.completion_tokens, cached),
        )
        if finish_reason == "stop" and (stop := self._generation.choices[0].stop_string):
            message.stop_reason, message.stop_sequence = "stop_sequence", stop
        return message

    def start(self) -> list[Event]:
        return [{"type": "message_start", "message": self.whole([], None)}]

    def open(self, index: int, first: Part) -> list[Event]:
        return [{"type": "content_block_start", "index": index, "content_block": _block(first, "")}]

    def add(self, index: int, piece: Part) -> Event:
        type_, field = _DELTAS[piece.kind]
        return {"type": "content_block_delta", "index": index, "delta": {"type": type_, field: piece.text}}

    def close(self, index: int, block: Part, *, is_whole: bool) -> list[Event]:
        return [{"type": "content_block_stop", "index": index}]

    def finish(self, blocks: list[Part], finish_reason: FinishReason) -> list[Event]:
        message = self.whole([], finish_reason)
        delta = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
        return [{"type": "message_delta", "delta": delta, "usage": message.usage}, {"type": "message_stop"}]

    def fail(self, error: APIError) -> list[Event]:
        return [msgspec.to_builtins(messages_error(error))]


def _block(part: Part, text: str) -> Block:
    if part.kind == "call":
        arguments = json_value(text)
        return ToolUseBlock(part.call_id, part.name, arguments if isinstance(arguments, dict) else {})
    return TextBlock(text) if part.kind == "text" else ThinkingBlock(text, "")
