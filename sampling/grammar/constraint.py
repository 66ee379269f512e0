"""Holds one request's output to its grammar."""

from collections.abc import Callable, Collection
from time import thread_time
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher

from cownose.sampling import Thinking
from sampling.errors import ConstraintError
from sampling.grammar.compiler import CompiledGrammar
from sampling.processors.edits import Edits, mask_words, token_mask
from sampling.processors.interface import LogitsProcessor

T = TypeVar("T")

SECONDS_PER_TOKEN = 0.005
SECONDS_IN_HAND = 0.25
"""Every stream waits while a grammar is matched, so it earns CPU time with each token, and can save up this much.
Ordinary schemas use about a thousandth of what they earn."""


class GrammarConstraint(LogitsProcessor):
    """It also applies `min_tokens`, which yields when the grammar allows nothing but an end."""

    def __init__(
        self, grammar: CompiledGrammar, min_tokens: int, end_token_ids: Collection[int], vocab_size: int
    ) -> None:
        self._grammar = grammar
        self._vocab_size = vocab_size
        self._consumed: list[int] = []
        self._seconds_left = SECONDS_IN_HAND
        self._mask = np.empty(mask_words(vocab_size), np.int32)
        self._mask_address = self._mask.ctypes.data
        self._tokens_owed = min_tokens
        self._not_ends = ~token_mask(end_token_ids, vocab_size)
        self._thinking = thinking = grammar.thinking
        self._is_thinking = thinking is not None and thinking.is_open
        self._way_round = thinking.start_token_id if thinking and not thinking.is_open else None
        """A token that may come next although the grammar does not have it: the thinking's start, or the gap after."""
        self._copy_matcher()

    def observe(self, token_id: int) -> None:
        self._tokens_owed -= 1
        if self._thinking and self._passes_by(token_id, self._thinking):
            return
        self._seconds_left = min(self._seconds_left + SECONDS_PER_TOKEN, SECONDS_IN_HAND)
        if token_id in self._grammar.eos_token_ids:
            allowed = self._call(LLMatcher.is_accepting)
        else:
            allowed = self._call(LLMatcher.try_consume_tokens, [token_id]) == 1
            self._consumed.append(token_id)
        if not allowed:
            raise ConstraintError(f"a logits processor chose token {token_id}, which the grammar does not allow there")

    def edit(self, edits: Edits) -> None:
        if self._is_thinking:
            edits.keep(self._not_ends)
            return
        self._call(LLMatcher.unsafe_compute_mask_ptr, self._mask_address, self._mask.nbytes)
        if self._way_round is not None:
            self._mask |= token_mask([self._way_round], self._vocab_size)
        if self._tokens_owed > 0 and (going_on := self._mask & self._not_ends).any():
            edits.keep(going_on)
        else:
            edits.keep(self._mask)

    def forced_token_ids(self) -> list[int]:
        return [] if self._is_thinking or self._way_round is not None else self._call(LLMatcher.compute_ff_tokens)

    def _passes_by(self, token_id: int, thinking: Thinking) -> bool:
        """Follow the thinking. Return whether the token is a part of it, which the grammar does not see."""
        if self._is_thinking:
            if token_id == thinking.end_token_id:
                self._is_thinking, self._way_round = False, thinking.gap_token_id
            return True
        way_round, self._way_round = self._way_round, None
        self._is_thinking = token_id == way_round == thinking.start_token_id
        return token_id == way_round

    def _copy_matcher(self) -> None:
        self._original = self._grammar.sound_matcher()
        self._matcher = self._original.deep_copy()
        if self._consumed:
            self._matcher.consume_tokens(self._consumed)

    def _call(self, method: Callable[..., T], *args: object) -> T:
        if self._original is not self._grammar.matcher:
            self._copy_matcher()
        start = thread_time()
        result = method(self._matcher, *args)
        self._seconds_left -= thread_time() - start
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            if not cause.lower().startswith("parser error"):
                self._grammar.matcher = None
            raise ConstraintError(f"the grammar cannot be followed further: {cause:.200}")
        if self._seconds_left < 0:
            raise ConstraintError(f"the grammar is too slow: it needs over {SECONDS_PER_TOKEN * 1000:g} ms per token")
        return result
