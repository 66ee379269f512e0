"""Which engines hold which blocks: those that they have reported, and those of prompts on their way to them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from engine_core.hashing import split_hashes
from engine_core.messages import BlockEvents


@dataclass(slots=True)
class _Holdings:
    bit: int
    number: int | None = None
    """Of the last events applied. None while a snapshot is awaited."""
    cached: set[bytes] = field(default_factory=set)
    expected: Counter[bytes] = field(default_factory=Counter)


class BlockIndex:
    """Each hash maps to a mask with a bit for each engine, so a look-up walks a prefix once for all engines."""

    def __init__(self) -> None:
        self._holdings: dict[str, _Holdings] = {}
        self._engine_of: dict[int, str] = {}
        self._cached: dict[bytes, int] = {}
        self._expected: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._cached) + len(self._expected)

    def __contains__(self, engine_id: str) -> bool:
        return engine_id in self._holdings

    def add(self, engine_id: str) -> None:
        """Follow an engine. Its events count from its next snapshot."""
        bit = next(bit for shift in count() if (bit := 1 << shift) not in self._engine_of)
        self._holdings[engine_id], self._engine_of[bit] = _Holdings(bit), engine_id

    def remove(self, engine_id: str) -> None:
        if holdings := self._holdings.pop(engine_id, None):
            del self._engine_of[holdings.bit]
            _clear(self._cached, holdings.cached, holdings.bit)
            _clear(self._expected, holdings.expected, holdings.bit)

    def apply(self, engine_id: str, events: BlockEvents) -> bool:
        """Return False if events were missed, once for each gap. The engine then holds nothing until a snapshot."""
        holdings = self._holdings[engine_id]
        if not events.is_snapshot:
            if holdings.number is None or events.number <= holdings.number:
                return True
            if events.number > holdings.number + 1:
                self._evict(holdings, set(holdings.cached))
                holdings.number = None
                return False
        stored = set(split_hashes(events.stored))
        evicted = holdings.cached - stored if events.is_snapshot else set(split_hashes(events.evicted))
        self._evict(holdings, evicted)
        holdings.cached |= stored
        _set(self._cached, stored, holdings.bit)
        holdings.number = events.number
        return True

    def expect(self, engine_id: str, hashes: Sequence[bytes]) -> None:
        """Note blocks that an engine is about to compute, so that a burst with a new prefix stays together."""
        if holdings := self._holdings.get(engine_id):
            holdings.expected.update(hashes)
            _set(self._expected, hashes, holdings.bit)

    def settle(self, engine_id: str, hashes: Sequence[bytes]) -> None:
        """Undo one `expect`: by now the engine has reported the blocks, or never will."""
        if holdings := self._holdings.get(engine_id):
            expected, gone = holdings.expected, []
            for block_hash in hashes:
                if (remaining := expected.pop(block_hash, 0)) > 1:
                    expected[block_hash] = remaining - 1
                elif remaining:
                    gone.append(block_hash)
            _clear(self._expected, gone, holdings.bit)

    def match(self, hashes: Sequence[bytes], *, with_expected: bool = True) -> dict[str, int]:
        """How many leading blocks each engine holds. Engines with none are left out."""
        cached, expected = self._cached, self._expected if with_expected else {}
        depths: dict[str, int] = {}
        holders = cached.get(hashes[0], 0) | expected.get(hashes[0], 0) if hashes else 0
        for depth, block_hash in enumerate([*hashes, b""]):
            if not holders:
                break
            ended = holders & ~(cached.get(block_hash, 0) | expected.get(block_hash, 0))
            holders ^= ended
            while ended:
                bit = ended & -ended
                depths[self._engine_of[bit]] = depth
                ended ^= bit
        return depths

    def _evict(self, holdings: _Holdings, hashes: set[bytes]) -> None:
        _clear(self._cached, hashes & holdings.cached, holdings.bit)
        holdings.cached -= hashes


def _set(masks: dict[bytes, int], hashes: Iterable[bytes], bit: int) -> None:
    for block_hash in hashes:
        masks[block_hash] = masks[block_hash] | bit if block_hash in masks else bit


def _clear(masks: dict[bytes, int], hashes: Iterable[bytes], bit: int) -> None:
    for block_hash in hashes:
        if mask := masks.pop(block_hash) & ~bit:
            masks[block_hash] = mask
