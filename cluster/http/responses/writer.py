"""Writes a reply as a response or its events."""

from itertools import count
from typing import Any

from msgspec.structs import replace

from cluster.http.blocks import Event
from cluster.http.responses.types import (
    FunctionCallItem,
    MessageItem,
    OutputItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
    ResponsesResponse,
    ResponsesTool,
    ResponsesToolChoice,
    ResponsesUsage,
    Status,
    TextConfig,
    TextFormat,
)
from cluster.pipeline.generation import Generation
from cluster.text.parts import Kind, Part
from cownose.errors import APIError
from cownose.requests import ChatRequest
from cownose.responses import FinishReason

_EVENT_NAMES = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesWriter:
    def __init__(self, model: str, request: ChatRequest, generation: Generation) -> None:
        self._generation = generation
        self._sequence = count()
        choice, format_ = request.tool_choice or "auto", request.response_format or {"type": "text"}
        details = format_.get("json_schema") if format_["type"] == "json_schema" else None
        self._begun = ResponsesResponse(
            id=f"resp_{generation.id}",
            created_at=generation.created,
            model=model,
            status="in_progress",
            # LangChain parses a streamed answer only if the response repeats its format.
            text=TextConfig(TextFormat(format_["type"], **(details or {}))),
            tools=[ResponsesTool("function", **tool["function"]) for tool in request.tools or ()],
            tool_choice=choice if isinstance(choice, str) else ResponsesToolChoice("function", **choice["function"]),
            parallel_tool_calls=request.parallel_tool_calls is not False,
        )

    def whole(self, blocks: list[Part], finish_reason: FinishReason) -> ResponsesResponse:
        status: Status = "incomplete" if finish_reason == "length" else "completed"
        output = [
            self._item(index, block, status if index == len(blocks) - 1 else "completed")
            for index, block in enumerate(blocks)
        ]
        details = {"reason": "max_output_tokens"} if finish_reason == "length" else None
        return replace(self._begun, status=status, output=output, usage=self._usage(), incomplete_details=details)

    def start(self) -> list[Event]:
        return [self._event(name, response=self._begun) for name in ("created", "in_progress")]

    def open(self, index: int, first: Part) -> list[Event]:
        item = self._item(index, replace(first, text=""), "in_progress")
        if isinstance(item, FunctionCallItem):
            return [self._event("output_item.added", output_index=index, item=item)]
        return [
            self._event("output_item.added", output_index=index, item=replace(item, content=[])),
            self._event("content_part.added", **self._place(index, first.kind), part=item.content[0]),
        ]

    def add(self, index: int, piece: Part) -> Event:
        return self._text_event("delta", index, piece.kind, delta=piece.text)

    def close(self, index: int, block: Part, *, is_whole: bool) -> list[Event]:
        item = self._item(index, block, "completed" if is_whole else "incomplete")
        if isinstance(item, FunctionCallItem):
            events = [self._text_event("done", index, block.kind, name=block.name, arguments=block.text)]
        else:
            events = [
                self._text_event("done", index, block.kind, text=block.text),
                self._event("content_part.done", **self._place(index, block.kind), part=item.content[0]),
            ]
        return [*events, self._event("output_item.done", output_index=index, item=item)]

    def finish(self, blocks: list[Part], finish_reason: FinishReason) -> list[Event]:
        response = self.whole(blocks, finish_reason)
        return [self._event(response.status, response=response)]

    def fail(self, error: APIError) -> list[Event]:
        detail = {"code": _ERROR_CODES.get(error.status, "server_error"), "message": error.message}
        # openai-python raises only for an `error` at the top of an event.
        return [self._event("failed", response=replace(self._begun, status="failed", error=detail), error=detail)]

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence), **fields}

    def _text_event(self, stage: str, index: int, kind: Kind, **fields: Any) -> Event:
        if kind == "text":
            fields["logprobs"] = []
        return self._event(f"{_EVENT_NAMES[kind]}.{stage}", **self._place(index, kind), **fields)

    def _place(self, index: int, kind: Kind) -> dict[str, Any]:
        place = {"item_id": self._item_id(index, kind), "output_index": index}
        return place if kind == "call" else place | {"content_index": 0}

    def _item_id(self, index: int, kind: Kind) -> str:
        return f"{_ID_PREFIXES[kind]}_{self._generation.id}{index}"

    def _item(self, index: int, block: Part, status: Status) -> OutputItem:
        id_ = self._item_id(index, block.kind)
        if block.kind == "call":
            return FunctionCallItem(id_, status, block.call_id, block.name, block.text)
        if block.kind == "reasoning":
            return ReasoningItem(id_, status, [ReasoningText(block.text)])
        return MessageItem(id_, status, [OutputText(block.text)])

    def _usage(self) -> ResponsesUsage:
        usage = self._generation.usage()
        return ResponsesUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.total_tokens,
            {"cached_tokens": usage.prompt_tokens_details.cached_tokens, "cache_write_tokens": 0},
            {"reasoning_tokens": usage.completion_tokens_details.reasoning_tokens},
        )
