"""Writes a generation's deltas as a chat completion or its chunks."""

from cluster.http.openai.logprobs import chat_logprobs, prompt_logprobs
from cluster.pipeline.choice import Delta
from cluster.pipeline.generation import Generation
from cluster.pipeline.model import ServedModel
from cownose.requests import ChatRequest
from cownose.responses import (
    AssistantMessage,
    ChatChoice,
    ChatChunk,
    ChatChunkChoice,
    ChatCompletion,
    ChatDelta,
    ChatLogprobs,
    FunctionCall,
    FunctionDelta,
    ToolCall,
    ToolCallDelta,
)


class ChatWriter:
    def __init__(self, request: ChatRequest, model: ServedModel, generation: Generation) -> None:
        self._request = request
        self._tokenizer = model.tokenizer
        self._generation = generation
        self._head = (f"chatcmpl-{generation.id}", generation.created, request.model or model.config.name)
        self._started: set[int] = set()
        self._num_calls = [0] * len(generation.choices)

    def whole(self, deltas: list[Delta]) -> ChatCompletion:
        choices = [
            ChatChoice(
                delta.index,
                _message(delta),
                delta.finish_reason,
                self._logprobs(delta),
                delta.token_ids if self._request.return_token_ids else None,
            )
            for delta in deltas
        ]
        completion = ChatCompletion(*self._head, choices, self._generation.usage())
        self._add_prompt(completion, 0)
        return completion

    def chunk(self, delta: Delta) -> ChatChunk | None:
        logprobs = self._logprobs(delta)
        token_ids = delta.token_ids if self._request.return_token_ids else None
        if not (delta.text or delta.parts or delta.finish_reason or logprobs or token_ids):
            return None
        change = self._change(delta) if delta.parts else ChatDelta(None, delta.text)
        chunk = ChatChunk(*self._head, [ChatChunkChoice(delta.index, change, delta.finish_reason, logprobs, token_ids)])
        if delta.index not in self._started:
            if not self._started:
                self._add_prompt(chunk, delta.index)
            self._started.add(delta.index)
            change.role = "assistant"
        return chunk

    def usage_chunk(self) -> ChatChunk:
        return ChatChunk(*self._head, [], self._generation.usage())

    def _change(self, delta: Delta) -> ChatDelta:
        calls = []
        for part in delta.parts:
            if part.name:
                function = FunctionDelta(part.text, part.name)
                calls.append(ToolCallDelta(self._num_calls[delta.index], function, part.call_id, "function"))
                self._num_calls[delta.index] += 1
            elif part.kind == "call":
                calls.append(ToolCallDelta(self._num_calls[delta.index] - 1, FunctionDelta(part.text)))
        reasoning = _reasoning(delta)
        return ChatDelta(None, delta.text or None, calls or None, reasoning, reasoning)

    def _logprobs(self, delta: Delta) -> ChatLogprobs | None:
        if not self._request.logprobs:
            return None
        return chat_logprobs(delta, self._request.top_logprobs or 0, self._tokenizer)

    def _add_prompt(self, response: ChatCompletion | ChatChunk, index: int) -> None:
        choice = self._generation.choices[index]
        response.prompt_token_ids = choice.prompt.token_ids if self._request.return_token_ids else None
        response.prompt_logprobs = prompt_logprobs(choice, self._request.prompt_logprobs, self._tokenizer)


def _message(whole: Delta) -> AssistantMessage:
    calls = [ToolCall(part.call_id, FunctionCall(part.name, part.text)) for part in whole.parts if part.name]
    reasoning = _reasoning(whole)
    return AssistantMessage("assistant", whole.text or (None if calls else ""), calls or None, reasoning, reasoning)


def _reasoning(delta: Delta) -> str | None:
    return "".join([part.text for part in delta.parts if part.kind == "reasoning"]) or None
