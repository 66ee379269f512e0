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
)


class ChatWriter:
    def __init__(self, request: ChatRequest, model: ServedModel, generation: Generation) -> None:
        self._request = request
        self._tokenizer = model.tokenizer
        self._generation = generation
        self._head = (f"chatcmpl-{generation.id}", generation.created, model.config.name)
        self._started: set[int] = set()

    def whole(self, deltas: list[Delta]) -> ChatCompletion:
        choices = [
            ChatChoice(
                delta.index,
                AssistantMessage("assistant", delta.text),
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
        if not (delta.text or delta.finish_reason or logprobs or token_ids):
            return None
        change = ChatDelta(None, delta.text)
        chunk = ChatChunk(*self._head, [ChatChunkChoice(delta.index, change, delta.finish_reason, logprobs, token_ids)])
        if delta.index not in self._started:
            if not self._started:
                self._add_prompt(chunk, delta.index)
            self._started.add(delta.index)
            change.role = "assistant"
        return chunk

    def usage_chunk(self) -> ChatChunk:
        return ChatChunk(*self._head, [], self._generation.usage())

    def _logprobs(self, delta: Delta) -> ChatLogprobs | None:
        if not self._request.logprobs:
            return None
        return chat_logprobs(delta, self._request.top_logprobs or 0, self._tokenizer)

    def _add_prompt(self, response: ChatCompletion | ChatChunk, index: int) -> None:
        choice = self._generation.choices[index]
        response.prompt_token_ids = choice.prompt.token_ids if self._request.return_token_ids else None
        response.prompt_logprobs = prompt_logprobs(choice, self._request.prompt_logprobs, self._tokenizer)
