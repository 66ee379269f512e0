"""The sampling parameters that edit logits before the request's own processors do."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence

from sampling.processors.edits import Edits, token_mask
from sampling.processors.interface import LogitsProcessor


class AllowedTokens(LogitsProcessor):
    def __init__(self, token_ids: Iterable[int], vocab_size: int) -> None:
        self._mask = token_mask(token_ids, vocab_size)

    def edit(self, edits: Edits) -> None:
        edits.keep(self._mask)


class BadSequences(LogitsProcessor):
    """Bans the last token of each sequence whose other tokens end the output."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for sequence in filter(None, sequences):
            self._endings.setdefault(tuple(sequence[:-1]), []).append(sequence[-1])
        self._always = self._endings.pop((), [])
        self._lengths: dict[int, set[int]] = {}
        """Of the prefixes that end in each token, so that most tokens cost one look-up."""
        for prefix in self._endings:
            self._lengths.setdefault(prefix[-1], set()).add(len(prefix))
        self._recent: deque[int] = deque(maxlen=max(map(len, self._endings), default=0))

    def observe(self, token_id: int) -> None:
        self._recent.append(token_id)

    def edit(self, edits: Edits) -> None:
        edits.ban(self._always)
        if self._recent and (lengths := self._lengths.get(self._recent[-1])):
            recent = tuple(self._recent)
            for length in lengths:
                edits.ban(self._endings.get(recent[-length:], ()))


class MinTokens(LogitsProcessor):
    def __init__(self, min_tokens: int, end_token_ids: Collection[int]) -> None:
        self._tokens_owed = min_tokens
        self._end_token_ids = end_token_ids

    def observe(self, token_id: int) -> None:
        self._tokens_owed -= 1

    def edit(self, edits: Edits) -> None:
        if self._tokens_owed > 0:
            edits.ban(self._end_token_ids)


class LogitBias(LogitsProcessor):
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._biases = biases

    def edit(self, edits: Edits) -> None:
        edits.bias(self._biases)
