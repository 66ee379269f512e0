"""Turns a request's fields into an engine's sampling parameters."""

from typing import Any

import msgspec

from cluster.config import GenerationDefaults
from cluster.pipeline.grammars import requested_grammar
from cluster.pipeline.prompts import check_token_ids
from cluster.pipeline.thinking import model_markers
from cluster.pipeline.tools import ToolUse, tool_grammar
from cluster.text.tokenizer import Tokenizer
from cownose.errors import BadRequestError
from cownose.requests import ChatRequest, CompletionRequest, GenerationRequest
from cownose.sampling import SamplingParams
from engine_core.messages import EngineInfo
from sampling.processors.registry import ProcessorRegistry
from sampling.vocabulary import Vocabulary

_DEFAULTED = [name for name in GenerationDefaults.__struct_fields__ if name != "max_new_tokens"]
_COMPLETION_MAX_TOKENS = 16


def sampling_params(
    request: ChatRequest | CompletionRequest,
    defaults: GenerationDefaults,
    tokenizer: Tokenizer,
    processors: ProcessorRegistry,
    info: EngineInfo,
    tools: ToolUse | None,
) -> SamplingParams:
    """What all of a call's prompts share. Each still needs its seed, and its lengths clamped to the room it leaves."""
    for param in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        check_token_ids(getattr(request, param) or (), info.vocab_size, param)
    defaulted = {
        name: value
        for name in _DEFAULTED
        if (value := getattr(request, name)) is not None or (value := getattr(defaults, name)) is not None
    }
    logprobs = _logprob_count(request)
    prompt_logprobs = request.prompt_logprobs
    if isinstance(request, CompletionRequest) and request.echo and logprobs is not None:
        prompt_logprobs = max(logprobs, prompt_logprobs or 0)
    grammar = requested_grammar(request)
    return SamplingParams(
        max_tokens=_max_tokens(request, defaults, info),
        min_tokens=request.min_tokens or 0,
        ignore_eos=bool(request.ignore_eos),
        stop_token_ids=tuple(request.stop_token_ids or ()),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        grammar=tool_grammar(tools, grammar, tokenizer) if tools else grammar,
        allowed_token_ids=tuple(request.allowed_token_ids) if request.allowed_token_ids else None,
        bad_token_sequences=_bad_token_sequences(request, tokenizer, info),
        logit_bias=request.logit_bias or {},
        logits_processors=_processor_specs(request, processors, tokenizer, info),
        **defaulted,
    )


def _max_tokens(request: ChatRequest | CompletionRequest, defaults: GenerationDefaults, info: EngineInfo) -> int:
    is_chat, min_tokens = isinstance(request, ChatRequest), request.min_tokens or 0
    param = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
    given: int | None = getattr(request, param)
    if given is None:
        return max(min_tokens, defaults.max_new_tokens or (info.max_model_len if is_chat else _COMPLETION_MAX_TOKENS))
    if given == 0 and is_chat:
        raise BadRequestError(f"`{param}` must be at least 1.", param)
    if min_tokens > given:
        raise BadRequestError(f"`min_tokens` ({min_tokens}) is more than `{param}` ({given}).", "min_tokens")
    return given


def _logprob_count(request: ChatRequest | CompletionRequest) -> int | None:
    if isinstance(request, CompletionRequest):
        return request.logprobs
    if request.top_logprobs and not request.logprobs:
        raise BadRequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    return (request.top_logprobs or 0) if request.logprobs else None


def _bad_token_sequences(
    request: GenerationRequest, tokenizer: Tokenizer, info: EngineInfo
) -> tuple[tuple[int, ...], ...]:
    sequences = set()
    for word in request.bad_words or ():
        bare = word.lstrip(" ")
        if not bare:
            raise BadRequestError("`bad_words` has an empty word.", "bad_words")
        for spelling in {word, bare, " " + bare}:
            token_ids = tuple(tokenizer.encode_fragment(spelling))
            check_token_ids(token_ids, info.vocab_size, "bad_words")
            sequences.add(token_ids)
    return tuple(sorted(sequences - {()}))


def _processor_specs(
    request: GenerationRequest, processors: ProcessorRegistry, tokenizer: Tokenizer, info: EngineInfo
) -> tuple[dict[str, Any], ...]:
    given = {"logits_processors": msgspec.to_builtins(request.logits_processors)}
    budget, markers = request.thinking_token_budget, model_markers(tokenizer)
    if budget is None and markers and isinstance(request, ChatRequest) and request.reasoning_effort == "none":
        budget = 0  # Not every template has a way to turn thinking off.
    if budget is not None:
        ids = {"start_token_id": markers[0], "end_token_id": markers[1]} if markers else {}
        given["thinking_token_budget"] = [{"type": "thinking_budget", "budget": budget, **ids}]
    specs: tuple[dict[str, Any], ...] = ()
    for param, unchecked in given.items():
        if not unchecked:
            continue
        try:
            specs += processors.validate(unchecked, Vocabulary(info.vocab_size, tokenizer.encode_fragment))
        except ValueError as error:
            raise BadRequestError(f"`{param}` cannot be used: {error}", param) from None
    return specs
