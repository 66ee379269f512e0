"""Writes logprobs in each of the three shapes that clients read."""

from collections.abc import Sequence

from cluster.pipeline.choice import Choice, Delta
from cluster.text.tokenizer import Tokenizer
from cownose.responses import (
    ChatLogprobs,
    CompletionLogprobs,
    PromptLogprobs,
    RankedLogprob,
    TokenLogprob,
    TopLogprob,
)
from engine_core.messages import TokenLogprobs

_LOWEST = -9999.0


def chat_logprobs(delta: Delta, count: int, tokenizer: Tokenizer) -> ChatLogprobs:
    def fields(token_id: int, logprob: float) -> tuple[str, float, list[int]]:
        return tokenizer.token_label(token_id), _finite(logprob), list(tokenizer.token_bytes(token_id))

    return ChatLogprobs(
        [
            TokenLogprob(*fields(token_id, entry.logprob), [TopLogprob(*fields(*top)) for top in _top(entry, count)])
            for token_id, entry in zip(delta.token_ids, delta.logprobs, strict=True)
        ]
    )


def completion_logprobs(
    token_ids: Sequence[int],
    entries: Sequence[TokenLogprobs | None],
    offsets: list[int],
    count: int,
    tokenizer: Tokenizer,
) -> CompletionLogprobs:
    def by_text(token_id: int, entry: TokenLogprobs) -> dict[str, float]:
        # Where two tokens have the same text the likelier stays, since evaluators look here for the best logprob.
        top: dict[str, float] = {}
        for id_, logprob in (*_top(entry, count), (token_id, entry.logprob)):
            top.setdefault(tokenizer.token_label(id_), _finite(logprob))
        return top

    return CompletionLogprobs(
        [tokenizer.token_label(token_id) for token_id in token_ids],
        [_finite(entry.logprob) if entry else None for entry in entries],
        [by_text(token_id, entry) if entry else None for token_id, entry in zip(token_ids, entries, strict=True)],
        offsets,
    )


def prompt_logprobs(choice: Choice, count: int | None, tokenizer: Tokenizer) -> PromptLogprobs | None:
    """None if they were not asked for."""
    if count is None:
        return None
    result: PromptLogprobs = [None]
    # A choice that was aborted early has none.
    for token_id, entry in zip(choice.prompt.token_ids[1:], choice.prompt_logprobs, strict=False):
        ranked = {token_id: RankedLogprob(_finite(entry.logprob), None, tokenizer.token_label(token_id))}
        for rank, (id_, logprob) in enumerate(_top(entry, count), start=1):
            ranked[id_] = RankedLogprob(_finite(logprob), rank, tokenizer.token_label(id_))
        result.append(ranked)
    return result


def _top(entry: TokenLogprobs, count: int) -> list[tuple[int, float]]:
    return list(zip(entry.top_token_ids[:count], entry.top_logprobs[:count], strict=True))


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST
