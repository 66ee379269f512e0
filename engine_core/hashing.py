"""The identity of a prefix, equal in every process: one hash for each full block, chained to the one before."""

from collections.abc import Sequence
from hashlib import sha256
from struct import Struct

import msgspec

from engine_core.config import BLOCK_SIZE
from engine_core.messages import NewRequest

HASH_BYTES = 16

_pack_block = Struct(f"<{BLOCK_SIZE}I").pack


def split_hashes(joined: bytes) -> list[bytes]:
    return [joined[start : start + HASH_BYTES] for start in range(0, len(joined), HASH_BYTES)]


class BlockHasher:
    def __init__(self, fingerprint: bytes, request: NewRequest) -> None:
        keys = {"weights": fingerprint, "tenant": request.tenant, "salt": request.cache_salt}
        if request.adapter:
            keys["adapter"] = request.adapter.digest
        self.root = sha256(msgspec.msgpack.encode(keys)).digest()[:HASH_BYTES]
        """The first block's parent. Requests share nothing unless they share this."""
        self.hashes: list[bytes] = []
        self._image_keys: dict[int, bytes] = {}
        """By the end of each block that images overlap."""
        for image in request.images:
            for start in range(image.offset // BLOCK_SIZE * BLOCK_SIZE, image.offset + image.length, BLOCK_SIZE):
                key = msgspec.msgpack.encode(("image", image.digest, image.offset - start))
                self._image_keys[start + BLOCK_SIZE] = self._image_keys.get(start + BLOCK_SIZE, b"") + key

    def reusable(self, num_tokens: int) -> list[bytes]:
        """The hashes that a cache hit can cover. The last token is always computed, for its logits."""
        return self.hashes[: (num_tokens - 1) // BLOCK_SIZE]

    def update(self, token_ids: Sequence[int]) -> None:
        """Hash the blocks that have filled since the last call. `token_ids` is the whole sequence so far."""
        hashes = self.hashes
        for stop in range((len(hashes) + 1) * BLOCK_SIZE, len(token_ids) + 1, BLOCK_SIZE):
            parent = hashes[-1] if hashes else self.root
            content = _pack_block(*token_ids[stop - BLOCK_SIZE : stop]) + self._image_keys.get(stop, b"")
            hashes.append(sha256(parent + content).digest()[:HASH_BYTES])
