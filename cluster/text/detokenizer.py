"""Turns tokens into text, one at a time and in constant time each."""

from codecs import utf_8_decode
from collections.abc import Iterable

from cluster.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character. Invalid bytes become U+FFFD."""

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool, starts_text: bool, markers: Iterable[str] = ()
    ) -> None:
        """`starts_text` says that the tokens begin a text of their own, rather than continue one.

        `markers` are never skipped, since a parser needs them.
        """
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if markers:
            self._skipped -= {tokenizer.added_ids.get(marker) for marker in markers}
        self._special_ids = tokenizer.special_ids
        self._drop_space = starts_text and tokenizer.adds_leading_space
        self._pending = b""

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._pending + self._token_bytes(token_id)
        if self._drop_space and token_id not in self._special_ids:
            data, self._drop_space = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")
