"""A model's tokenizer: text to token ids, and each token's bytes."""

import re
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers

from cluster.text import export
from engine_core.errors import StartupError

BREAK = "\ufdd0\ufde7\ufdd3\ufdef"
"""Put inside a control token's text, this makes it plain text. The tokenizer deletes it only after it has looked for
control tokens, so the rest is encoded as if the break had never been there. It is made of Unicode noncharacters."""


class TokenizerFiles(msgspec.Struct, frozen=True):
    definition: str
    """In the format of `tokenizer.json`."""
    special_tokens: dict[str, Any]
    eos_token_id: int | None
    chat_template: str | None


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    run = subprocess.run([sys.executable, "-P", export.__file__, folder], capture_output=True)
    if run.returncode:
        cause = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartupError(f"Cannot load the tokenizer in {folder}: {cause}")
    return msgspec.json.decode(run.stdout, type=TokenizerFiles)


class PairFrame(NamedTuple):
    """The special tokens around two texts that are encoded as a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    first_segment_extra: int | None
    """How many of them are in the first segment. None if the tokenizer marks no segments."""


class Tokenizer:
    """Byte-level BPE, SentencePiece-style with byte fallback, or WordPiece. Safe to share between threads."""

    def __init__(self, definition: str, control_text: str = "", *, lowercases: bool = False) -> None:
        """An added token is a control token if it is marked special or `control_text`, a template, holds it."""
        parts = msgspec.json.decode(definition)
        added = parts["added_tokens"]
        self.special_tokens: list[str] = [token["content"] for token in added if token["special"]]
        self.control_tokens: list[str] = self.special_tokens + [
            token["content"]
            for token in added
            if not token["special"] and token["content"].strip() and token["content"] in control_text
        ]
        self._backend = _backend(parts, set(self.control_tokens), lowercases)

        decoders = _decoders(parts["decoder"])
        self.adds_leading_space = any(
            step["type"] in ("Strip", "WordPiece")
            or (step["type"] == "Metaspace" and step["prepend_scheme"] != "never")
            for step in decoders
        )
        """Whether a text's first token gets a space that the text does not have."""
        self._bytes = _token_bytes(self._backend.get_vocab(), {step["type"] for step in decoders})
        self._bytes.update({token["id"]: token["content"].encode() for token in added})
        self.added_ids: dict[str, int] = {token["content"]: token["id"] for token in added}
        self.special_ids = frozenset(token["id"] for token in added if token["special"])
        self.size = max(self._bytes) + 1
        self.max_token_bytes = max(map(len, self._bytes.values()))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL and computes no offsets.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """On all cores, without the GIL, and with no special tokens added."""
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def single_frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text."""
        encoding = self._backend.encode("a")
        start, end = _span(encoding, 0)
        return encoding.ids[:start], encoding.ids[end:]

    @cached_property
    def pair_frame(self) -> PairFrame:
        encoding = self._backend.encode("a", "b")
        ids, (start, end), (second_start, second_end) = encoding.ids, _span(encoding, 0), _span(encoding, 1)
        extra = encoding.type_ids.index(1) - (end - start) if 1 in encoding.type_ids else None
        return PairFrame(ids[:start], ids[end:second_start], ids[second_end:], extra)

    def encode_fragment(self, text: str) -> list[int]:
        """Encode text that stands inside a longer one, where it gets no leading space."""
        if self.adds_leading_space:
            newline, ids = self.encode("\n"), self.encode("\n" + text)
            if ids[: len(newline)] == newline:
                return ids[len(newline) :]
        return self.encode(text)

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for the ids that pad a model's vocabulary beyond its tokenizer's."""
        return self._bytes.get(token_id, b"")

    def token_label(self, token_id: int) -> str:
        """The token's text in logprobs. Part of a character is spelled out, so that such tokens stay distinct."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _span(encoding: Any, sequence: int) -> tuple[int, int]:
    start = encoding.sequence_ids.index(sequence)
    return start, start + encoding.sequence_ids.count(sequence)


def _backend(parts: dict[str, Any], control_tokens: set[str], lowercases: bool) -> Any:
    """Build the tokenizer so that it honours `BREAK`, and never truncates or pads."""
    delete_break = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
    steps = [delete_break, lowercases and {"type": "Lowercase"}, parts["normalizer"]]
    normalizer = {"type": "Sequence", "normalizers": list(filter(None, steps))}
    added = [
        token | {"normalized": False} if token["content"] in control_tokens else token
        for token in parts["added_tokens"]
    ]
    changes = {"normalizer": normalizer, "added_tokens": added, "truncation": None, "padding": None}
    return tokenizers.Tokenizer.from_buffer(msgspec.json.encode(parts | changes))


def _decoders(decoder: dict[str, Any] | None) -> list[dict[str, Any]]:
    if decoder is None:
        return []
    if decoder["type"] == "Sequence":
        return [step for inner in decoder["decoders"] for step in _decoders(inner)]
    return [decoder]


def _token_bytes(vocabulary: dict[str, int], decoders: set[str]) -> dict[int, bytes]:
    if "ByteLevel" in decoders:
        # A printable Latin-1 character stands for its own byte. The other bytes take the code points from 256 on.
        unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        table = dict(enumerate(unprintable, start=256))
        return {id_: piece.translate(table).encode("latin-1", "replace") for piece, id_ in vocabulary.items()}
    if decoders & {"Metaspace", "ByteFallback", "Replace"}:
        byte_piece = re.compile("<0x[0-9A-F]{2}>")
        return {
            id_: bytes.fromhex(piece[3:5]) if byte_piece.fullmatch(piece) else piece.replace("▁", " ").encode()
            for piece, id_ in vocabulary.items()
        }
    if "WordPiece" in decoders:
        return {id_: (piece[2:] if piece[:2] == "##" else " " + piece).encode() for piece, id_ in vocabulary.items()}
    raise StartupError("The tokenizer is not supported: it is not byte-level BPE, SentencePiece-style or WordPiece.")
