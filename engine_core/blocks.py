"""The pool of KV blocks, which is also the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from engine_core.config import BLOCK_SIZE
from engine_core.messages import BlockEvents


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class BlockPool:
    """A block is held by one or more requests, or it is free. A free block keeps its hash until it is taken again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))
        """Free, with nothing worth keeping. A stack, so that memory already touched is used first."""
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """Free and cached, least recently used first."""
        self._reserved: OrderedDict[int, None] = OrderedDict()
        """Free, cached and under a lease. They are taken only when no other is left, so a lease holds up no request."""
        self._reservations = Counter[bytes]()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: list[bytes | None] = [None] * size
        self._changes: dict[bytes, bool] = {}
        """Since the last events: whether each hash came or went. One that did both is left out, which bounds this."""
        self._num_events = 0

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable) + len(self._reserved)

    @property
    def num_reserved(self) -> int:
        return len(self._reserved)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        found = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            found.append(block)
        return found

    def room(self, hits: Sequence[int], releases: Iterable[Sequence[int]]) -> Iterator[int]:
        """How many blocks could be taken beside `hits`: now, and then after each release in turn. Changes nothing."""
        room = self.num_free - sum(not self._holders[block] for block in hits)
        yield room
        kept, released = set(hits), Counter[int]()
        for blocks in releases:
            released.update(blocks)
            room += sum(released[block] == self._holders[block] and block not in kept for block in blocks)
            yield room

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._holders[block]:
                del (self._reserved if block in self._reserved else self._evictable)[block]
            self._holders[block] += 1

    def take(self, count: int) -> list[int]:
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        """Tail first, since a block is of no use without those before it."""
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if (block_hash := self._hash_of[block]) is None:
                self._blank.append(block)
            elif block_hash in self._reservations:
                self._reserved[block] = None
            else:
                self._evictable[block] = None

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a full block to other requests, unless an equal one is on offer already."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._note(block_hash, True)

    def reserve(self, hashes: Sequence[bytes]) -> None:
        """Keep a prefix in the cache until as many calls of `unreserve`, unless a request needs its memory."""
        self._reservations.update(hashes)
        for block_hash in reversed(hashes):
            if (block := self._block_of.get(block_hash, -1)) in self._evictable:
                self._reserved[block] = self._evictable.pop(block)

    def unreserve(self, hashes: Sequence[bytes]) -> None:
        for block_hash in reversed(hashes):
            self._reservations[block_hash] -= 1
            if not self._reservations[block_hash]:
                del self._reservations[block_hash]
                if (block := self._block_of.get(block_hash, -1)) in self._reserved:
                    self._evictable[block] = self._reserved.pop(block)

    def take_events(self) -> BlockEvents | None:
        if not self._changes:
            return None
        changes, self._changes = self._changes, {}
        self._num_events += 1
        stored = b"".join([block_hash for block_hash, is_stored in changes.items() if is_stored])
        evicted = b"".join([block_hash for block_hash, is_stored in changes.items() if not is_stored])
        return BlockEvents(self._num_events, stored, evicted)

    def snapshot(self) -> BlockEvents:
        """Without the changes that the next events will report."""
        return BlockEvents(self._num_events, b"".join(self._block_of.keys() ^ self._changes.keys()), is_snapshot=True)

    def demote(self, block_hash: bytes) -> None:
        """Make a cached block the next to be evicted, if it is free."""
        if (block := self._block_of.get(block_hash, -1)) in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def _evict(self) -> int:
        block, _ = (self._evictable or self._reserved).popitem(last=False)
        if (block_hash := self._hash_of[block]) is not None:
            del self._block_of[block_hash]
            self._note(block_hash, False)
        self._hash_of[block] = None
        return block

    def _note(self, block_hash: bytes, is_stored: bool) -> None:
        if self._changes.pop(block_hash, None) is None:
            self._changes[block_hash] = is_stored
