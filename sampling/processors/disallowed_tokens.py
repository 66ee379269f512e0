"""The `disallowed_tokens` processor."""

from collections.abc import Sequence

from cownose.processors import DisallowedTokens
from sampling.processors.edits import Edits, token_mask
from sampling.processors.interface import LogitsProcessor

_MASK_ABOVE = 128
"""With more tokens than this, one pass of the mask kernel over the row costs less than a write for each."""


class DisallowedTokensProcessor(LogitsProcessor):
    """Never generate these tokens."""

    def __init__(self, args: DisallowedTokens, prompt_token_ids: Sequence[int], vocab_size: int) -> None:
        self._token_ids = args.token_ids
        self._others = ~token_mask(args.token_ids, vocab_size) if len(args.token_ids) > _MASK_ABOVE else None

    def edit(self, edits: Edits) -> None:
        if self._others is None:
            edits.ban(self._token_ids)
        else:
            edits.keep(self._others)
