"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, holding back only an ending that could still become a stop string."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self._include_stop = include_stop
        self._held = ""
        self.found = ""
        """The stop string that was met."""

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """Return the text that is now certain. A stop string that ends in this piece counts only if `may_stop`."""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece
        text = self._held + piece
        if may_stop and (match := self._first_match(text)):
            start, end = match
            self.found, self._held = text[start:end], ""
            return text[: end if self._include_stop else start]
        certain = next((start for start in range(len(text)) if self._begins_stop(text, start)), len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start, start + len(stop)) for start, stop in starts if start >= 0), default=None)

    def _begins_stop(self, text: str, start: int) -> bool:
        if text[start] not in self._first_characters:
            return False
        ending = text[start:]
        return any(stop.startswith(ending) and stop != ending for stop in self._stops)
