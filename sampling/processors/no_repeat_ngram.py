"""The `no_repeat_ngram` processor."""

import math
from collections import deque
from collections.abc import Sequence

from cownose.processors import NoRepeatNgram
from sampling.processors.edits import Edits
from sampling.processors.interface import LogitsProcessor

_TOKEN_BYTES = 4


class NoRepeatNgramProcessor(LogitsProcessor):
    """Ban each token that would repeat an n-gram from the last `window_size` tokens of the prompt and the output."""

    def __init__(self, args: NoRepeatNgram, prompt_token_ids: Sequence[int], vocab_size: int) -> None:
        self._whitelist = frozenset(args.whitelist_token_ids)
        self._prefix_bytes = (args.ngram_size - 1) * _TOKEN_BYTES
        self._max_ngrams = (args.window_size or math.inf) - args.ngram_size + 1
        self._tail = b""
        """The last n-1 tokens."""
        self._window: deque[tuple[int, int]] = deque()
        """The n-grams in the window, oldest first, each as the 64-bit hash of its first n-1 tokens, and its last."""
        self._endings: dict[int, dict[int, int]] = {}
        """The same n-grams, counted by prefix and last token, less the whitelisted ones."""
        for token_id in prompt_token_ids[-args.window_size :] if args.window_size else prompt_token_ids:
            self.observe(token_id)

    def observe(self, token_id: int) -> None:
        prefix = hash(self._tail)
        self._tail += token_id.to_bytes(_TOKEN_BYTES)
        if len(self._tail) <= self._prefix_bytes:
            return
        self._tail = self._tail[_TOKEN_BYTES:]
        self._window.append((prefix, token_id))
        if token_id not in self._whitelist:
            counts = self._endings.setdefault(prefix, {})
            counts[token_id] = counts.get(token_id, 0) + 1
        if len(self._window) > self._max_ngrams:
            self._forget(*self._window.popleft())

    def _forget(self, prefix: int, token_id: int) -> None:
        if token_id in self._whitelist:
            return
        counts = self._endings[prefix]
        if counts[token_id] > 1:
            counts[token_id] -= 1
        elif len(counts) > 1:
            del counts[token_id]
        else:
            del self._endings[prefix]

    def edit(self, edits: Edits) -> None:
        if endings := self._endings.get(hash(self._tail)):
            edits.ban(endings)
