"""Changes to one request's logits, written down so that a whole batch's can be applied in a few tensor operations."""

from array import array
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

TokenMask = NDArray[np.int32]
"""[ceil(vocabulary / 32)]. Token t is bit `t % 32` of word `t // 32`, and `~mask` holds all other tokens."""


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def token_mask(token_ids: Iterable[int], vocab_size: int) -> TokenMask:
    """Pack a set of tokens for `Edits.keep`."""
    ids = np.fromiter(token_ids, np.int64)
    if ids.size and not 0 <= ids.min() <= ids.max() < vocab_size:
        raise ValueError(f"a token id is outside the vocabulary of {vocab_size}")
    bits = np.zeros(mask_words(vocab_size) * 32, np.bool_)
    bits[ids] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class Edits:
    """What is to be done to one row of logits. The methods take effect in the order in which they are called.

    Only `force` does not commute with the others, and it forgets all that came before. So applying `forced`, `mask`,
    the biases and `banned`, in that order, equals any sequence of calls.
    """

    __slots__ = ("banned", "biased", "biases", "forced", "mask", "vocab_size")

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.forced: int | None = None
        self.mask: TokenMask | None = None
        self.biased = array("Q")
        self.biases = array("f")
        self.banned = array("Q")

    def ban(self, token_ids: Iterable[int]) -> None:
        """Set these tokens' logits to minus infinity."""
        self.banned += self._checked(token_ids)

    def bias(self, biases: Mapping[int, float]) -> None:
        """Add to these tokens' logits."""
        token_ids, amounts = self._checked(biases), array("f", list(biases.values()))
        self.biased += token_ids
        self.biases += amounts

    def keep(self, mask: TokenMask) -> None:
        """Ban every token that is not in `mask`. For large sets this is faster than `ban`."""
        if mask.dtype != np.int32 or mask.shape != (mask_words(self.vocab_size),):
            raise ValueError("a mask must come from token_mask")
        self.mask = mask if self.mask is None else self.mask & mask

    def force(self, token_id: int) -> None:
        """Leave only this token, even if it was banned before."""
        self.mask = token_mask((token_id,), self.vocab_size)
        self.forced = int(token_id)
        del self.biased[:], self.biases[:], self.banned[:]

    def _checked(self, token_ids: Iterable[int]) -> "array[int]":
        listed = list(token_ids)
        if listed and max(listed) >= self.vocab_size:
            raise ValueError(f"token id {max(listed)} is outside the vocabulary of {self.vocab_size}")
        return array("Q", listed)  # Unsigned, so a negative id raises too.
