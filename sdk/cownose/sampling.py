"""Sampling parameters, and the bounds on each, which the HTTP requests share."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_LOGPROBS = 20

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
TokenCount = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Temperature = Annotated[float, Meta(ge=0, le=1e6)]
TopK = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=1e-3, le=1e3)]
LogitBias = Annotated[float, Meta(ge=-100, le=100)]
LogprobCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]


class Thinking(Struct, frozen=True):
    """Thinking that an output may begin with. `is_open` says that the prompt has begun it."""

    start_token_id: TokenId
    end_token_id: TokenId
    is_open: bool
    gap_token_id: TokenId | None = None
    """The blank line that a model puts between its thinking and its answer."""


class Grammar(Struct, frozen=True):
    """What the output must match. `source` is JSON text for a schema or a list of choices, else the text itself."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: str
    thinking: Thinking | None = None
    """The grammar starts after it."""


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one request's tokens are chosen, with every default resolved and all text turned into token ids."""

    max_tokens: TokenCount = 16
    """0 computes the prompt, for its logprobs, and generates nothing."""
    min_tokens: TokenCount = 0
    ignore_eos: bool = False
    stop_token_ids: tuple[TokenId, ...] = ()

    seed: Seed = 0
    temperature: Temperature = 1.0
    top_k: TopK = 0
    """0, -1 and anything beyond the vocabulary mean off."""
    top_p: Probability = 1.0
    min_p: Probability = 0.0

    logprobs: LogprobCount | None = None
    """How many alternatives to report beside each generated token; None reports no logprobs."""
    prompt_logprobs: LogprobCount | None = None

    grammar: Grammar | None = None
    allowed_token_ids: tuple[TokenId, ...] | None = None
    bad_token_sequences: tuple[tuple[TokenId, ...], ...] = ()
    logit_bias: dict[TokenId, LogitBias] = {}
    logits_processors: tuple[dict[str, Any], ...] = ()
    """Specs of the form `{"type": NAME, **arguments}`, applied in order."""
    repetition_penalty: RepetitionPenalty = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
