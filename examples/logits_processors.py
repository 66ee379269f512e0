"""Two logits processors of an operator's own, one in each form. docs/logits-processors.md walks through them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from cownose.sampling import TokenId
from sampling.processors import Edits, LogitsProcessor

if TYPE_CHECKING:
    from torch import Tensor


class TopSigmaArgs(Struct):
    sigmas: Annotated[float, Meta(ge=0, le=100)] = 1.0


def top_sigma(token_ids: list[int], logits: Tensor, args: TopSigmaArgs) -> None:
    """Keep the tokens within some standard deviations of the best one."""
    spread = logits[logits.isfinite()].std(correction=0)
    logits[logits < logits.max() - args.sigmas * spread] = -math.inf


class QuotaArgs(Struct):
    token_id: TokenId
    limit: Annotated[int, Meta(ge=0)]


class Quota(LogitsProcessor):
    """Generate a token at most `limit` times."""

    def __init__(self, args: QuotaArgs, prompt_token_ids: Sequence[int], vocab_size: int) -> None:
        self.token_id = args.token_id
        self.left = args.limit

    def observe(self, token_id: int) -> None:
        if token_id == self.token_id:
            self.left -= 1

    def edit(self, edits: Edits) -> None:
        if self.left <= 0:
            edits.ban([self.token_id])
