"""A request inside an engine: its status, its tokens, and how far their computation has come."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, Literal

import msgspec

from engine_core.hashing import BlockHasher
from engine_core.messages import EngineInfo, Event, FinishReason, NewRequest, TokenLogprobs

_DECODED_GROWTH = 10
"""About how much larger lists and maps of numbers are in Python than on the wire."""
_BYTES_PER_TOKEN = 48
"""An integer object, and its place in two lists."""


class Status(Enum):
    WAITING = auto()
    WAITING_FOR_PREPARATION = auto()
    """For its grammar or its adapter."""
    WAITING_FOR_REMOTE_KV = auto()
    RUNNING = auto()
    PREEMPTED = auto()
    STOPPED = auto()
    LENGTH_CAPPED = auto()
    ABORTED = auto()
    HANDED_BACK = auto()
    IGNORED = auto()
    FAILED = auto()


FINISH_REASONS: dict[Status, FinishReason] = {
    Status.STOPPED: "stop",
    Status.LENGTH_CAPPED: "length",
    Status.ABORTED: "abort",
    Status.HANDED_BACK: "abort",
    Status.IGNORED: "length",
    Status.FAILED: "error",
}


class Request:
    def __init__(self, spec: NewRequest, router: bytes, arrival: int, info: EngineInfo, now: float) -> None:
        self.spec = spec
        self.router = router
        self.rank = (spec.priority, arrival)
        """Lower is better. `arrival` is a sequence number, so no two ranks tie."""
        self.status = Status.WAITING
        self.events: list[Event] = []
        """Those not reported yet."""
        self.prepared: Any = None
        self.submitted_at = now - spec.age
        self.last_token_at: float | None = None

        self._token_ids = spec.prompt_token_ids + spec.output_token_ids
        self.hasher = BlockHasher(info.fingerprint, spec)
        self.hasher.update(self._token_ids)
        self.max_tokens = 0 if spec.pooling else spec.sampling.max_tokens
        self.max_num_tokens = min(len(spec.prompt_token_ids) + self.max_tokens, info.max_model_len)
        self._stop_token_ids = {
            *spec.sampling.stop_token_ids,
            *(() if spec.sampling.ignore_eos else spec.eos_token_ids),
        }

        self._sampling_bytes = _DECODED_GROWTH * len(msgspec.msgpack.encode(spec.sampling))
        self.is_prompt_reported = bool(spec.output_token_ids)
        self.num_cached_tokens: int | None = None
        """Prompt tokens found in the cache when it first ran."""
        self.num_preemptions = 0
        self.forget_progress()

    def forget_progress(self) -> None:
        """Drop all that lasts only while it runs."""
        self.row = -1
        self.block_ids: list[int] = []
        self.num_sent_blocks = 0
        self.num_published_blocks = 0
        self.num_known_blocks = 0
        """The prefix that the cache of full attention held at admission. A trailing cache may have held less."""
        self.num_computed_tokens = 0
        """Steps in flight count; drafts do not, until they are accepted."""
        self.num_placeholders = 0
        """Tokens that steps in flight will sample."""
        self.draft_token_ids: Sequence[int] = ()
        self.prompt_logprobs: list[TokenLogprobs] = []

    @property
    def token_ids(self) -> Sequence[int]:
        """The prompt and the output."""
        return self._token_ids

    @property
    def has_streamed(self) -> bool:
        """Whether its client has had tokens, or has already lost an engine."""
        return len(self._token_ids) > len(self.spec.prompt_token_ids) or self.spec.is_replay

    @property
    def has_started(self) -> bool:
        return self.num_cached_tokens is not None or self.has_streamed

    @property
    def num_bytes(self) -> int:
        """Roughly the memory that it takes. The choices of a call share their pixels."""
        spec = self.spec
        pixels = 0 if spec.choice else sum(len(image.pixels) for image in spec.images)
        return pixels + self._sampling_bytes + _BYTES_PER_TOKEN * (len(self._token_ids) + len(spec.predicted_token_ids))

    @property
    def num_pending_tokens(self) -> int:
        """The gap that the scheduler spends its budget on."""
        return len(self._token_ids) + self.num_placeholders - self.num_computed_tokens

    @property
    def room(self) -> int:
        """How many more tokens it may generate, after those in flight."""
        return self.max_num_tokens - len(self._token_ids) - self.num_placeholders

    @property
    def scores_prompt(self) -> bool:
        return not self.is_prompt_reported and self.spec.sampling.prompt_logprobs is not None

    @property
    def reusable_hashes(self) -> Sequence[bytes]:
        """A prompt whose logprobs are wanted is computed whole."""
        return () if self.scores_prompt else self.hasher.reusable(len(self._token_ids))

    def record(self, kind: Literal["queued", "scheduled", "preempted"], now: float) -> None:
        self.events.append(Event(kind, now))

    def append(self, token_ids: Sequence[int]) -> tuple[int, Status | None]:
        """Take tokens up to the one that ends the request. Return how many were taken, and the ending if any."""
        known, ending = len(self._token_ids), None
        for token_id in token_ids:
            self._token_ids.append(token_id)
            if token_id in self._stop_token_ids:
                ending = Status.STOPPED
                break
            if len(self._token_ids) >= self.max_num_tokens:
                ending = Status.LENGTH_CAPPED
                break
        self.hasher.update(self._token_ids)
        return len(self._token_ids) - known, ending
