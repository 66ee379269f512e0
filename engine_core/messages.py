"""What routers and engines say to each other about requests, load and caches."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from cownose.sampling import SamplingParams, TokenId

Priority = Annotated[float, Meta(ge=-1.7976931348623157e308, le=1.7976931348623157e308)]
FinishReason = Literal["stop", "length", "abort", "error"]


Count = Annotated[int, Meta(ge=0, lt=2**31)]
Task = Literal["generate", "embed", "score"]
Role = Literal["both", "prefill", "decode"]


class Image(Struct, frozen=True, kw_only=True):
    """One input of the vision encoder, such as a tile of a picture. Its vectors replace placeholders in the prompt."""

    digest: bytes
    """Of the pixels and their shape."""
    offset: Count
    length: Count
    height: Count
    width: Count
    pixels: bytes
    """[height, width, RGB], one byte each, already resized. The engine scales and normalises them."""


class Adapter(Struct, frozen=True):
    """A LoRA adapter. An engine that does not hold this digest loads the folder, and checks that it still matches."""

    digest: bytes
    source: str


class Pooling(Struct, frozen=True):
    """Asks for the prompt's vector in place of tokens. How it is pooled and normalised is the model's own matter."""

    second_segment: Count | None = None
    """Where a cross-encoder's second text starts."""


class Endpoint(Struct, frozen=True, kw_only=True):
    """Where an engine listens, and the keys that it made for itself. Whoever holds this can submit work."""

    address: str
    server_key: str
    client_key: str
    client_secret: str

    def __repr__(self) -> str:
        return f"Endpoint({self.address})"


class KvTransfer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Made by the router, never by a client. It changes where blocks are computed, and never the tokens."""

    source: Endpoint | None = None
    """A peer to pull the prefix blocks from that this engine lacks. Whatever goes wrong, they are computed instead."""
    export: bool = False
    """Hand the request back after its next token, unless that ends it, and hold its blocks under a lease for a peer.

    The router then replays it on another engine, with this one as the `source`.
    """


class NewRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sequence to generate. It holds all that is needed to generate the same tokens again, on any engine."""

    id: str
    """Made by the router, and unique across the cluster."""
    prompt_token_ids: Annotated[list[TokenId], Meta(min_length=1)]
    sampling: SamplingParams
    eos_token_ids: tuple[TokenId, ...] = ()
    choice: Count = 0
    """Which of a call's `n` choices this is. Each draws different noise from the one seed."""
    priority: Priority = 0.0
    """Lower goes first."""
    tenant: str = ""
    cache_salt: str = ""
    output_token_ids: list[TokenId] = []
    """Tokens that were generated elsewhere. They count as output, and are not sent again."""
    predicted_token_ids: list[TokenId] = []
    """The caller's guess at the output, a source of drafts."""
    images: tuple[Image, ...] = ()
    """In the order of their offsets."""
    adapter: Adapter | None = None
    pooling: Pooling | None = None
    """With this, `sampling` is not used."""
    kv_transfer: KvTransfer | None = None
    age: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    """Seconds since a router first submitted it. They count towards its deadlines, so moving it does not renew them."""
    is_replay: bool = False
    """Its last engine was lost or drained. It is counted, and it is among the last to be shed."""
    is_suspect: bool = False
    """It may be what killed earlier engines, so it shares no step with another request. See `wire.Solo`."""


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """The model's own log-probability of one token, and the likeliest tokens at that position, best first."""

    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]


class Failure(Struct, frozen=True, array_like=True):
    """Why a request ended in `error`: it is the caller's fault, the queue was full, or something broke."""

    kind: Literal["invalid", "overloaded", "nan", "internal"]
    message: str


class Event(Struct, frozen=True, array_like=True):
    kind: Literal["queued", "scheduled", "preempted"]
    time: float
    """On the engine's monotonic clock."""


class RequestOutput(Struct, omit_defaults=True):
    """What happened to a request since its last output.

    The first output accepts the request (a `queued` event) or refuses it (a `failure`), without waiting for its turn.
    The last one, and only that, has a `finish_reason`.
    """

    request_id: str
    token_ids: list[int] = []
    """When the finish reason is `stop`, the last of these is the end-of-sequence or stop token."""
    logprobs: list[TokenLogprobs] = []
    """One for each of `token_ids`, if they were asked for."""
    prompt_logprobs: list[TokenLogprobs] = []
    """One for each prompt token but the first. Sent once, no later than the first token."""
    num_cached_tokens: int | None = None
    """Prompt tokens found in the cache. Sent once, no later than the first token."""
    vector: bytes = b""
    """A pooling request's result, as little-endian float32: an embedding, or a cross-encoder's score."""
    num_accepted_drafts: int = 0
    num_rejected_drafts: int = 0
    events: list[Event] = []
    finish_reason: FinishReason | None = None
    failure: Failure | None = None
    handed_back: bool = False
    """With the finish reason `abort`: it was withdrawn or exported, and the router is to replay it elsewhere.

    This output's tokens count. An `abort` without this, that the router did not ask for, is a deadline that passed.
    """


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What is fixed for an engine's life."""

    fingerprint: bytes
    """Of the weights, dtype and KV layout. Block hashes start from it."""
    weights_digest: bytes = b""
    """The same without the KV layout, which depends on the hardware. A response can go on wherever this is equal."""
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    kv_blocks_total: int
    task: Task = "generate"
    role: Role = "both"
    """What routers should send it. Every engine can serve a whole request."""
    block_bytes: int = 0
    """What pulling one block moves. 0 if this engine can neither pull blocks nor give them."""


class PriorityLoad(Struct, frozen=True, array_like=True):
    """An engine's requests at one priority."""

    priority: float
    running: int = 0
    waiting: int = 0
    pending_tokens: int = 0
    """Known and not computed yet. A request that is generating has one."""
    kv_blocks: int = 0
    """Those that the running ones hold and the waiting ones need. A shared block counts once for each."""


class EngineLoad(Struct, frozen=True, array_like=True):
    """It includes every request whose first output has been sent. Rows are free up to `max_num_seqs` less `running`."""

    running: int = 0
    waiting: int = 0
    kv_blocks_used: int = 0
    """Held by live requests."""
    pending_tokens: int = 0
    """Tokens that are known and not computed yet, over all requests."""
    priorities: tuple[PriorityLoad, ...] = ()
    """Best first; empty when idle. Of more than `MAX_PRIORITY_LOADS`, the last entry also has all that are worse.

    A newcomer waits for those at its own priority or better, and takes the rows and blocks of the others.
    """
    prefill_tokens_per_second: float = 0.0
    """Measured over recent steps that computed prompts. Like the next two, 0 until there is a measurement."""
    step_seconds: float = 0.0
    """Of recent steps that computed no prompt."""
    pull_bytes_per_second: float = 0.0
    """Over recent pulls from peers, with the wait for them."""


MAX_PRIORITY_LOADS = 8


class BlockEvents(Struct, frozen=True, array_like=True):
    """How an engine's prefix cache has changed. Hashes are joined, `HASH_BYTES` each; none is in both fields."""

    number: int
    """One more than that of the last events or snapshot. A snapshot has the number of the last events that it holds."""
    stored: bytes = b""
    evicted: bytes = b""
    is_snapshot: bool = False
    """`stored` is the whole cache, and replaces what the router knew."""
