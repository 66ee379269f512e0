"""Holds one request's output to its grammar."""

from collections.abc import Collection

import numpy as np

from sampling.errors import ConstraintError
from sampling.grammar.compiler import CompiledGrammar
from sampling.processors.edits import Edits, mask_words, token_mask
from sampling.processors.interface import LogitsProcessor


class GrammarConstraint(LogitsProcessor):
    """It also applies `min_tokens`, which yields when the grammar allows nothing but an end."""

    def __init__(
        self, grammar: CompiledGrammar, min_tokens: int, end_token_ids: Collection[int], vocab_size: int
    ) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()
        self._mask = np.empty(mask_words(vocab_size), np.int32)
        self._mask_address = self._mask.ctypes.data
        self._tokens_owed = min_tokens
        self._not_ends = ~token_mask(end_token_ids, vocab_size)

    def observe(self, token_id: int) -> None:
        self._tokens_owed -= 1
        if token_id in self._grammar.eos_token_ids:
            allowed = self._matcher.is_accepting()
        else:
            allowed = self._matcher.try_consume_tokens([token_id]) == 1
        if not allowed:
            self._check()
            raise ConstraintError(f"a logits processor chose token {token_id}, which the grammar does not allow there")

    def edit(self, edits: Edits) -> None:
        self._matcher.unsafe_compute_mask_ptr(self._mask_address, self._mask.nbytes)
        self._check()
        if self._tokens_owed > 0 and (going_on := self._mask & self._not_ends).any():
            edits.keep(going_on)
        else:
            edits.keep(self._mask)

    def forced_token_ids(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            self._grammar.exhausted = True
            cause = self._matcher.get_error().partition("\n")[0]
            raise ConstraintError(f"the grammar cannot be followed further: {cause:.200}")
