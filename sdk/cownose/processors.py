"""Specs of the built-in logits processors. On the wire each is `{"type": NAME, **arguments}`."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from cownose.sampling import TokenId

MAX_NGRAM_SIZE = 256


class ProcessorSpec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="type"):
    """Subclass this with `tag=NAME` to give an operator's own processor a typed spec."""


class DisallowedTokens(ProcessorSpec, frozen=True, tag="disallowed_tokens"):
    """Never generate these tokens."""

    token_ids: Sequence[TokenId]


class ThinkingBudget(ProcessorSpec, frozen=True, tag="thinking_budget"):
    """End the model's thinking after `budget` tokens, with a newline and the end marker.

    An id that is not given comes from `preset`, or without one from the tokenizer's `<think>`, `</think>` and newline.
    """

    budget: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    preset: Literal["glm4_moe", "qwen3", "deepseek_r1"] | None = None
    start_token_id: TokenId | None = None
    end_token_id: TokenId | None = None
    newline_token_id: TokenId | None = None


class NoRepeatNgram(ProcessorSpec, frozen=True, tag="no_repeat_ngram"):
    """Ban each token that would repeat an n-gram from the last `window_size` tokens of the prompt and the output.

    Without `window_size`, all of them count. Tokens in `whitelist_token_ids` are never banned.
    """

    ngram_size: Annotated[int, Meta(ge=1, le=MAX_NGRAM_SIZE)]
    window_size: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    whitelist_token_ids: Sequence[TokenId] = ()
