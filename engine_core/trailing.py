"""Caches of which a request needs only the end: sliding windows, and recurrent state.

Each kind has a pool and a block table of its own. The pool has room for every row at once, so unlike the cache of full
attention it never causes a preemption.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from engine_core.blocks import BlockPool, blocks_for
from engine_core.config import BLOCK_SIZE
from engine_core.request import Request

NO_BLOCK = -1


@dataclass(frozen=True)
class Window:
    """Keys and values, of which a token sees the last `size`, its own included."""

    size: int

    def blocks_needed(self, rows: int, step_tokens: int) -> int:
        # A window need not start at a block's edge. Two steps in flight can each add a budget of tokens.
        return rows * (blocks_for(self.size) + 2) + 2 * blocks_for(step_tokens)


@dataclass(frozen=True)
class RecurrentState:
    """A block holds the state after the last of its tokens that was computed, so a full block is a snapshot.

    Most of a prompt's blocks are skipped. Drafts leave the state as it was, and are computed again if accepted.
    """

    size = 2
    """A token reads the state that the token before it left."""

    def blocks_needed(self, rows: int, step_tokens: int) -> int:
        return rows * 4  # The state read, the state left, and two snapshots.


TrailingKind = Window | RecurrentState


class TrailingCache:
    def __init__(self, kind: TrailingKind, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.is_recurrent = isinstance(kind, RecurrentState)
        self._size = kind.size
        self._held: dict[Request, dict[int, int]] = {}
        """Each running request's blocks, by their index in its table."""
        self._unsent: dict[Request, dict[int, int]] = {}
        self._in_this_step: set[int] = set()
        """Snapshots that the step being planned writes. Unlike keys, they cannot be read in the same step."""

    def can_resume(self, hashes: Sequence[bytes], count: int) -> bool:
        """Whether all is cached that a request needs, to go on after its first `count` blocks."""
        needed = hashes[self._first_needed(count * BLOCK_SIZE) : count]
        return len(self.pool.find(needed)) == len(needed)

    def must_wait(self, hashes: Sequence[bytes], count: int) -> bool:
        return not self._in_this_step.isdisjoint(self.pool.find(hashes[max(0, count - 1) : count]))

    def begin_step(self) -> None:
        """Free the blocks that have fallen behind, and those of rejected drafts."""
        self._in_this_step.clear()
        for request, held in self._held.items():
            first, stop = self._first_needed(request.num_computed_tokens), blocks_for(request.num_computed_tokens)
            for index in [index for index in held if index < first or (index >= stop and not request.num_placeholders)]:
                self.pool.release([held.pop(index)])
                if self.is_recurrent and len(request.spec.prompt_token_ids) < index * BLOCK_SIZE:
                    # Of the snapshots of an output, a next turn can use only the last.
                    self.pool.demote(request.hasher.hashes[index - 1])

    def admit(self, request: Request, count: int) -> None:
        first = self._first_needed(count * BLOCK_SIZE)
        hits = self.pool.find(request.hasher.hashes[first:count])
        self.pool.share(hits)
        self._held[request] = dict(enumerate(hits, first))
        self._unsent[request] = dict(enumerate(hits, first))

    def extend(self, request: Request, start: int, stop: int) -> None:
        """Take blocks for the tokens `start` to `stop`."""
        held, indexes = self._held[request], range(start // BLOCK_SIZE, blocks_for(stop))
        # Snapshots go where others may branch off: at the last edge, and where this prompt left a cached one.
        kept = (indexes[-1], stop // BLOCK_SIZE - 1, request.num_known_blocks - 1) if self.is_recurrent else indexes
        for index in indexes:
            if index in held:
                continue
            if index in kept:
                (held[index],) = self.pool.take(1)
            self._unsent.setdefault(request, {})[index] = held.get(index, NO_BLOCK)
        if self.is_recurrent:
            self._in_this_step.update(held[index] for index in indexes if index in held)

    def take_unsent(self, request: Request) -> dict[int, int]:
        return self._unsent.pop(request, {})

    def publish(self, request: Request, indexes: Iterable[int]) -> None:
        held = self._held[request]
        for index in indexes:
            if index in held:
                self.pool.publish(held[index], request.hasher.hashes[index])

    def release(self, request: Request) -> None:
        self._unsent.pop(request, None)
        self.pool.release(list(self._held.pop(request).values()))

    def _first_needed(self, position: int) -> int:
        return max(0, position - self._size + 1) // BLOCK_SIZE
