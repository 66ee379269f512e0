"""A request in flight, with all that is needed to go on with it on another engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from engine_core.hashing import BlockHasher
from engine_core.messages import EngineInfo, KvTransfer, NewRequest, RequestOutput

if TYPE_CHECKING:
    from cluster.routing.view import EngineView

_SUSPECT_AT, _GUILTY_AT = 4, 18
"""The second is for a crash so abrupt that the engine's word on whose step it was never leaves."""
_SUSPICION_OF_PRESENCE, _SUSPICION_OF_STANDSTILL = 1, 3
"""A request that kills engines does so at the same token each time, while a bystander gets on between losses."""
_FIRST_PROBATION_TOKENS = 16


@dataclass(slots=True, eq=False)
class Call:
    """What the requests of one response share."""

    deliver: Callable[[RequestOutput], None]
    started_at: float
    origin: EngineInfo | None = None
    """Of the engine that had it last. One response comes from one set of weights."""
    has_produced: bool = False
    num_placed: int = 0

    @property
    def is_bound(self) -> bool:
        """Whether it is too late to change the weights."""
        return self.has_produced or self.num_placed > 0


@dataclass(slots=True, eq=False)
class Flight:
    request: NewRequest
    call: Call
    token_ids: list[int] = field(default_factory=list)
    """The output so far, which the client has been given."""
    is_replay: bool = False

    engine: "EngineView | None" = None
    num_tokens_at_placement: int = 0
    is_started: bool = False
    """Whether this engine has produced a token of it."""
    is_recalled: bool = False
    """Whether this engine was asked to hand it back even if it runs."""
    is_exported: bool = False
    num_cached_tokens: int = 0
    """What this engine is thought to hold. Like the next two, it matters until the request is started."""
    expected_hashes: Sequence[bytes] = ()
    source: "EngineView | None" = None

    suspicion: int = 0
    probation_tokens: int = _FIRST_PROBATION_TOKENS
    _hashers: dict[bytes, BlockHasher] = field(default_factory=dict)

    @property
    def num_tokens(self) -> int:
        return len(self.request.prompt_token_ids) + len(self.token_ids)

    @property
    def num_tokens_left(self) -> int:
        return 0 if self.request.pooling else self.request.sampling.max_tokens - len(self.token_ids)

    @property
    def is_suspect(self) -> bool:
        return self.suspicion >= _SUSPECT_AT

    @property
    def is_guilty(self) -> bool:
        return self.suspicion >= _GUILTY_AT

    @property
    def has_served_probation(self) -> bool:
        return self.is_suspect and len(self.token_ids) - self.num_tokens_at_placement >= self.probation_tokens

    def witness_loss(self, *, may_have_run: bool) -> None:
        stood_still = may_have_run and not self.is_started
        self.suspicion += _SUSPICION_OF_STANDSTILL if stood_still else _SUSPICION_OF_PRESENCE

    def acquit(self) -> None:
        """One more loss makes it a suspect again, and for twice as long."""
        self.suspicion = _SUSPECT_AT - 1
        self.probation_tokens *= 2

    def reusable_hashes(self, fingerprint: bytes) -> list[bytes]:
        """The blocks that an engine with this fingerprint would look for in its cache."""
        request = self.request
        if request.pooling or (request.sampling.prompt_logprobs is not None and not self.token_ids):
            return []
        if (hasher := self._hashers.get(fingerprint)) is None:
            hasher = self._hashers[fingerprint] = BlockHasher(fingerprint, request)
        hasher.update(request.prompt_token_ids + self.token_ids)
        return hasher.reusable(self.num_tokens)

    def next_request(self, now: float) -> NewRequest:
        """What to send to the engine that it has been placed on."""
        source = self.source.address.endpoint if self.source else None
        return replace(
            self.request,
            output_token_ids=list(self.token_ids),
            kv_transfer=KvTransfer(source=source, export=self.is_exported) if source or self.is_exported else None,
            age=now - self.call.started_at,
            is_replay=self.is_replay,
            is_suspect=self.is_suspect,
        )
