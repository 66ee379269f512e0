"""The interface between the scheduler and whatever runs the model: a step plan goes in, a step result comes out."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from engine_core.messages import Failure, NewRequest, TokenLogprobs


@dataclass(slots=True)
class Admission:
    """Gives a row to a request that is new, or that resumes after preemption."""

    row: int
    request: NewRequest
    token_ids: list[int]
    """The prompt and all output so far. From here on the executor appends what it samples."""
    prepared: Any = None
    """The result of the request's `Executor.prepare`."""


@dataclass(slots=True)
class Chunk:
    """One row's work in a step: compute its tokens `start` to `stop`, and then its drafts."""

    row: int
    start: int
    stop: int
    new_block_ids: Sequence[int] = ()
    """To be appended to the row's block table."""
    samples: bool = False
    """Whether `stop` is the end of the row's tokens, and the next one is wanted."""
    draft_token_ids: Sequence[int] = ()
    scores_prompt: bool = False
    """Whether to report the logprob of the prompt token after each computed one."""
    trailing_block_ids: Sequence[Mapping[int, int]] = ()
    """For each trailing cache, the entries to set in the row's table."""


@dataclass(slots=True)
class StepPlan:
    """Applied in the order of the fields: a row that is released can be given out again in the same step."""

    released_rows: list[int] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


@dataclass(slots=True)
class ChunkResult:
    token_ids: Sequence[int] = ()
    """The drafts that were accepted, and then one more token."""
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    forced_token_ids: Sequence[int] = ()
    """What the row's grammar says must come next. They are drafts like any other."""
    grammar_ended: bool = False
    """The last of `token_ids` is an end-of-sequence token that the grammar chose, which `ignore_eos` cannot lift."""
    vector: bytes = b""
    failure: Failure | None = None
    """Ends the request, after `token_ids`."""


class Executor(Protocol):
    @property
    def max_steps_in_flight(self) -> int:
        """2 lets a step be planned while the one before it runs; 1 does not."""

    @property
    def step_overhead(self) -> float:
        """The fixed cost of a step, mostly reading the weights, as a multiple of the cost of one more token in it."""

    def takes_drafts(self, request: NewRequest) -> bool: ...

    def prepare(self, request: NewRequest) -> Future[Any] | None:
        """Start what must precede the request's first step, such as compiling a grammar or loading an adapter.

        A `ValueError` from the future refuses the request.
        """

    def submit(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        """Start a step, to run after those submitted before. The callable waits for one result per chunk."""

    def use_idle_time(self) -> bool:
        """With no step in flight, do a few milliseconds of work that speeds later steps. False if there is none."""

    def read_blocks(self, block_ids: Sequence[int]) -> bytes:
        """`EngineInfo.block_bytes` for each in turn, as the steps submitted so far leave them."""

    def write_blocks(self, block_ids: Sequence[int], data: bytes) -> None:
        """Store what a peer's `read_blocks` gave, after the steps submitted so far."""

    def close(self) -> None:
        """Stop its threads."""
