"""Writes a generation's deltas as a text completion or its chunks."""

from cluster.http.openai.logprobs import completion_logprobs, prompt_logprobs
from cluster.pipeline.choice import Delta
from cluster.pipeline.generation import Generation
from cluster.pipeline.model import ServedModel
from cluster.pipeline.prompts import Prompt
from cluster.text.detokenizer import Detokenizer
from cluster.text.tokenizer import Tokenizer
from cownose.requests import CompletionRequest
from cownose.responses import Completion, CompletionChoice
from engine_core.messages import TokenLogprobs


class CompletionWriter:
    def __init__(self, request: CompletionRequest, model: ServedModel, generation: Generation) -> None:
        self._request = request
        self._tokenizer = model.tokenizer
        self._generation = generation
        self._head = (f"cmpl-{generation.id}", generation.created, request.model or model.config.name)
        self._echo_lengths: dict[int, int] = {}
        """Has an entry for each choice that has started."""

    def whole(self, deltas: list[Delta]) -> Completion:
        return Completion(*self._head, [self._choice(delta) for delta in deltas], self._generation.usage())

    def chunk(self, delta: Delta) -> Completion | None:
        if not (delta.text or delta.finish_reason or delta.logprobs or self._request.return_token_ids):
            return None
        return Completion(*self._head, [self._choice(delta)])

    def usage_chunk(self) -> Completion:
        return Completion(*self._head, [], self._generation.usage())

    def _choice(self, delta: Delta) -> CompletionChoice:
        request = self._request
        token_ids = delta.token_ids if request.return_token_ids else None
        written = CompletionChoice(delta.index, delta.text, delta.finish_reason, None, token_ids)
        echoed = self._start(written) if delta.index not in self._echo_lengths else None
        if request.logprobs is not None:
            ids, entries, offsets = echoed or ([], [], [])
            written.logprobs = completion_logprobs(
                ids + delta.token_ids,
                [*entries, *delta.logprobs],
                offsets + [self._echo_lengths[delta.index] + offset for offset in delta.text_offsets],
                request.logprobs,
                self._tokenizer,
            )
        return written

    def _start(self, written: CompletionChoice) -> tuple[list[int], list[TokenLogprobs | None], list[int]] | None:
        """Add what is said of the prompt to a choice's first part. Return the echoed ids, logprobs and offsets."""
        choice = self._generation.choices[written.index]
        token_ids = choice.prompt.token_ids
        written.prompt_token_ids = token_ids if self._request.return_token_ids else None
        written.prompt_logprobs = prompt_logprobs(choice, self._request.prompt_logprobs, self._tokenizer)
        self._echo_lengths[written.index] = 0
        if not self._request.echo:
            return None
        text, offsets = _echo(choice.prompt, self._tokenizer)
        self._echo_lengths[written.index] = len(text)
        written.text = text + written.text
        unknown: list[TokenLogprobs | None] = [None] * (len(token_ids) - len(choice.prompt_logprobs))
        return token_ids, [*unknown, *choice.prompt_logprobs], offsets


def _echo(prompt: Prompt, tokenizer: Tokenizer) -> tuple[str, list[int]]:
    """The prompt's text, and where each of its tokens begins."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False, starts_text=True)
    pieces, offsets, length = [], [], 0
    for token_id in prompt.token_ids:
        piece = detokenizer.push(token_id)
        offsets.append(length)
        was_added = (
            prompt.text is not None and token_id in tokenizer.special_ids and not prompt.text.startswith(piece, length)
        )
        if not was_added:
            pieces.append(piece)
            length += len(piece)
    return "".join(pieces) + detokenizer.flush() if prompt.text is None else prompt.text, offsets
