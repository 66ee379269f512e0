"""Guesses at a request's next tokens. A guess is kept only if it equals the sampled token, so it can only save time."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Protocol

from engine_core.request import Request

MAX_DRAFTS = 24
RECENT_TOKENS = 32_768
"""How much finished output is kept for each tenant and cache salt."""
RECENT_NAMESPACES = 256

_LONGEST_MATCH = 32
_EVEN_ODDS_MATCH = 4
"""Until a request shows otherwise, a match of this length is taken to go on for one more token half of the time."""
_PRIOR_WEIGHT = 3
_BOUNDARY = chr(0x10FFFF)


class Drafter(Protocol):
    def propose(self, request: Request, min_chance: float) -> Sequence[int]:
        """The tokens likely to come next, for as long as the chance that all are right stays above `min_chance`."""

    def forget(self, request: Request) -> None:
        """The request has ended."""


class SuffixDrafter:
    """Finds the request's last tokens in its prediction, its own history or recent outputs, and reads on from there.

    Token sequences are held as strings, one character for each token, so that `str.rfind` is the whole index.
    """

    def __init__(self) -> None:
        self._cursors: dict[Request, _Cursor] = {}
        self._recent: OrderedDict[bytes, str] = OrderedDict()

    def propose(self, request: Request, min_chance: float) -> Sequence[int]:
        if (cursor := self._cursors.get(request)) is None:
            cursor = self._cursors[request] = _Cursor(request)
        cursor.follow(request.token_ids)
        if not cursor.ahead(1):
            # Under load only long matches are worth checking, and those are also quicker to search for.
            shortest = min(1 + int(_EVEN_ODDS_MATCH * min_chance / (1 - min_chance)), _LONGEST_MATCH // 2)
            cursor.search(self._recent.get(request.hasher.root, ""), shortest)
        return cursor.draft(min_chance)

    def forget(self, request: Request) -> None:
        if (cursor := self._cursors.pop(request, None)) is None:
            return
        cursor.follow(request.token_ids)
        output = cursor.history[len(request.spec.prompt_token_ids) :]
        namespace = request.hasher.root
        self._recent[namespace] = (self._recent.pop(namespace, "") + output + _BOUNDARY)[-RECENT_TOKENS:]
        if len(self._recent) > RECENT_NAMESPACES:
            self._recent.popitem(last=False)


class _Cursor:
    """A place in some text, where the `length` tokens before it equal the end of one request's history."""

    def __init__(self, request: Request) -> None:
        self.history = _text(request.spec.prompt_token_ids)
        self._prediction = _text(request.spec.predicted_token_ids)
        self._source, self._place, self._length = self._prediction, 0, _EVEN_ODDS_MATCH
        # By the bit length of the match: how often the next token was the one expected, whether drafted or not.
        self._right = [0] * (_LONGEST_MATCH.bit_length() + 1)
        self._seen = self._right.copy()

    def ahead(self, count: int) -> str:
        return self._source[self._place : self._place + count].partition(_BOUNDARY)[0]

    def follow(self, token_ids: Sequence[int]) -> None:
        """Catch up with the request, moving along the source for as long as it agrees."""
        news = _text(token_ids[len(self.history) :])
        self.history += news
        for token in news:
            if not (expected := self.ahead(1)):
                break
            self._seen[self._length.bit_length()] += 1
            if token != expected:
                self._source = ""
                break
            self._right[self._length.bit_length()] += 1
            self._place += 1
            self._length = min(self._length + 1, _LONGEST_MATCH)

    def search(self, recent: str, shortest: int) -> None:
        """Move to the longest match of at least `shortest` tokens; among equals, the latest in the first source."""
        history, length = self.history, shortest
        limit = min(len(history), _LONGEST_MATCH)
        for source in (self._prediction, history, recent):
            stop = len(source) - 1
            while length <= limit and (start := source.rfind(history[-length:], 0, stop)) >= 0:
                stop = start + length
                while length < min(limit, stop) and source[stop - length - 1] == history[-length - 1]:
                    length += 1
                self._source, self._place, self._length = source, stop, length
                length += 1

    def draft(self, min_chance: float) -> list[int]:
        drafts: list[int] = []
        chance = 1.0
        for token in self.ahead(MAX_DRAFTS):
            length = min(self._length + len(drafts), _LONGEST_MATCH)
            prior, bucket = length / (length + _EVEN_ODDS_MATCH), length.bit_length()
            chance *= (self._right[bucket] + _PRIOR_WEIGHT * prior) / (self._seen[bucket] + _PRIOR_WEIGHT)
            if chance <= min_chance:
                break
            drafts.append(ord(token))
        return drafts


def _text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))
