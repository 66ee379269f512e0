"""Moves prefix blocks between engines, by hash. It only ever fills the cache, so a failure costs nothing but time."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from engine_core.blocks import BlockPool, blocks_for
from engine_core.executor import Executor
from engine_core.hashing import split_hashes
from engine_core.load import Ratio
from engine_core.messages import Endpoint, EngineInfo
from engine_core.peers import Peers
from engine_core.request import Request
from engine_core.stats import EngineStats
from engine_core.waiting import WaitingQueue
from engine_core.wire import Blocks, Fetch

logger = logging.getLogger(__name__)

PIECE_BYTES = 16 * 2**20
"""The most that either end copies between two steps, unless one block is larger."""


class _Lease(NamedTuple):
    hashes: Sequence[bytes]
    expires_at: float


class Exports:
    """The giving end. Any cached block can be fetched; a lease only keeps a prefix from being evicted meanwhile."""

    def __init__(self, info: EngineInfo, pool: BlockPool, executor: Executor, stats: EngineStats) -> None:
        self.leases: dict[bytes, list[_Lease]] = {}
        """By their last hash, oldest first."""
        self._info = info
        self._pool = pool
        self._executor = executor
        self._stats = stats

    def lease(self, hashes: Sequence[bytes], expires_at: float) -> None:
        if hashes and self._info.block_bytes:
            self._pool.reserve(hashes)
            self.leases.setdefault(hashes[-1], []).append(_Lease(hashes, expires_at))

    def expire(self, now: float) -> None:
        for last in list(self.leases):
            while last in self.leases and self.leases[last][0].expires_at <= now:
                self._end_lease(last)
                self._stats.expired_leases += 1

    def answer(self, message: Fetch) -> Blocks:
        if message.fingerprint != self._info.fingerprint or not self._info.block_bytes:
            return Blocks(0, b"")
        hashes = split_hashes(message.hashes)[: _piece_blocks(self._info)]
        blocks = self._pool.find(hashes)
        try:
            data = self._executor.read_blocks(blocks) if blocks else b""
        except Exception:
            logger.exception("Blocks could not be read for a peer.")
            return Blocks(0, b"")
        for block_hash in hashes[: len(blocks)]:
            if block_hash in self.leases:
                self._end_lease(block_hash)
        self._stats.exported_blocks += len(blocks)
        return Blocks(len(blocks), data)

    def _end_lease(self, last: bytes) -> None:
        self._pool.unreserve(self.leases[last].pop(0).hashes)
        if not self.leases[last]:
            del self.leases[last]


@dataclass(slots=True)
class _Piece:
    """One fetch, for all the requests that lack the same block next."""

    prefix: Sequence[bytes]
    """The hashes of the blocks that were here, and then of those asked for."""
    start: int
    answer: Future[Blocks]
    asked_at: float
    requests: dict[Request, Future[None]] = field(default_factory=dict)
    """Each with its gate."""


class Pulls:
    """The taking end. Blocks arrive as free, cached ones, so a parked request holds none."""

    def __init__(
        self,
        info: EngineInfo,
        pool: BlockPool,
        executor: Executor,
        stats: EngineStats,
        waiting: WaitingQueue,
        peers: Peers,
        clock: Callable[[], float],
        timeout: float,
    ) -> None:
        self.pieces: dict[bytes, _Piece] = {}
        """By the first hash asked for."""
        self.bytes_per_second = Ratio()
        self._info = info
        self._pool = pool
        self._executor = executor
        self._stats = stats
        self._waiting = waiting
        self._peers = peers
        self._clock = clock
        self._timeout = timeout

    def start(self, request: Request) -> Future[None] | None:
        """Return a gate if there is something to pull. It always opens, whatever was pulled."""
        if not self._info.block_bytes or not _source(request):
            return None
        gate = Future[None]()
        self._ask(request, gate)
        return None if gate.done() else gate

    def forget(self, request: Request) -> None:
        for first, piece in list(self.pieces.items()):
            if gate := piece.requests.pop(request, None):
                gate.set_result(None)
                if not piece.requests:
                    self.pieces.pop(first).answer.cancel()

    def advance(self) -> None:
        """Store what has arrived, ask for what follows it, and open the gates of those with no more to get."""
        now, budget = self._clock(), _piece_blocks(self._info)
        for first, piece in list(self.pieces.items()):
            if budget <= 0:
                break
            if not piece.answer.done() and now < piece.asked_at + self._timeout:
                continue
            del self.pieces[first]
            count = self._finish(piece, now)
            budget -= count
            stop = piece.start + count
            unavailable = piece.prefix[stop : stop + 1]
            for request, gate in piece.requests.items():
                if not count or (unavailable and request.reusable_hashes[stop : stop + 1] == unavailable):
                    gate.set_result(None)
                else:
                    self._ask(request, gate, stop)

    def _ask(self, request: Request, gate: Future[None], num_pulled: int = 0) -> None:
        hashes, source = request.reusable_hashes, _source(request)
        start = len(self._pool.find(hashes))
        # Blocks pulled beyond this room would only evict those of the requests that go first, or its own.
        room = self._room() - blocks_for(self._waiting.num_tokens_ahead(request.spec.priority))
        stop = min(len(hashes), start + min(room, _piece_blocks(self._info)))
        if not source or stop <= start or start < num_pulled:
            gate.set_result(None)
            return
        if hashes[start] not in self.pieces:
            message = Fetch(self._info.fingerprint, b"".join(hashes[start:stop]))
            answer = self._peers.fetch(source, message, self._timeout)
            self.pieces[hashes[start]] = _Piece(hashes[:stop], start, answer, self._clock())
        self.pieces[hashes[start]].requests[request] = gate

    def _finish(self, piece: _Piece, now: float) -> int:
        """Return how many of the piece's blocks are now in the cache."""
        try:
            if not piece.answer.done():
                piece.answer.cancel()
                raise TimeoutError("the peer did not answer in time")
            blocks = piece.answer.result()
            count = self._store(piece, blocks)
        except Exception as error:
            self._stats.failed_pulls += 1
            logger.warning("Request %r recomputes its prefix: %s", next(iter(piece.requests)).spec.id, error)
            return 0
        if count:
            self.bytes_per_second.add(len(blocks.data), now - piece.asked_at)
        return count

    def _store(self, piece: _Piece, answer: Blocks) -> int:
        size, stop = self._info.block_bytes, piece.start + answer.count
        if not piece.start <= stop <= len(piece.prefix) or len(answer.data) != answer.count * size:
            raise ValueError(f"the peer sent {len(answer.data)} bytes as {answer.count} blocks")
        held = self._pool.find(piece.prefix[:stop])
        if len(held) < piece.start:
            return 0  # The blocks before these were evicted meanwhile.
        self._pool.share(held)
        first = len(held)
        held += self._pool.take(min(stop - first, self._room()))
        try:
            if new := held[first:]:
                data = answer.data[(first - piece.start) * size : (len(held) - piece.start) * size]
                self._executor.write_blocks(new, data)
                for block, block_hash in zip(new, piece.prefix[first:], strict=False):
                    self._pool.publish(block, block_hash)
                self._stats.pulled_blocks += len(new)
        finally:
            self._pool.release(held)
        return len(held) - piece.start

    def _room(self) -> int:
        return self._pool.num_free - self._pool.num_reserved


def _source(request: Request) -> Endpoint | None:
    return request.spec.kv_transfer.source if request.spec.kv_transfer else None


def _piece_blocks(info: EngineInfo) -> int:
    return max(1, PIECE_BYTES // info.block_bytes)
