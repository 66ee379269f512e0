"""Turns texts to embed, and pairs of texts to score, into token ids that fit the model."""

from collections.abc import Iterator, Sequence

from cluster.pipeline.prompts import check_token_ids
from cluster.text.tokenizer import Tokenizer
from cownose.errors import BadRequestError, ContextLengthError
from cownose.requests import MAX_INPUTS, EmbeddingRequest, PoolingRequest, RerankRequest
from engine_core.messages import EngineInfo, Pooling

MAX_TEXT_CHARACTERS = 2**20
"""Also what is tokenized at once: the tokenizer needs up to two hundred times a text's size in memory."""
MAX_CALL_TOKENS = 2**21

Input = tuple[list[int], Pooling]


def embedding_inputs(request: EmbeddingRequest, prefix: str, tokenizer: Tokenizer, info: EngineInfo) -> list[Input]:
    given = [request.input] if isinstance(request.input, str) else request.input
    token_ids = [item for item in given if isinstance(item, int)]
    items = [token_ids] if len(token_ids) == len(given) else given
    if len(items) > MAX_INPUTS:
        raise BadRequestError(f"`input` has {len(items)} entries, and the limit is {MAX_INPUTS}.", "input")
    before, after = ([], []) if request.add_special_tokens is False else tokenizer.single_frame
    limit = _limit(request, info, len(before) + len(after))
    encoded = _encode([prefix + item for item in items if isinstance(item, str)], request, tokenizer, "input")
    inputs, pooling = _Inputs(info, "input"), Pooling()
    for item in items:
        if isinstance(item, int):
            raise BadRequestError("`input` mixes token ids with whole inputs.", "input")
        if isinstance(item, str):
            inputs.add(before + next(encoded)[: limit and limit - len(before) - len(after)] + after, pooling)
        else:
            inputs.add(item[:limit], pooling)
    return inputs.all


def rerank_inputs(request: RerankRequest, prefix: str, tokenizer: Tokenizer, info: EngineInfo) -> list[Input]:
    before, between, after, first_segment_extra = tokenizer.pair_frame
    num_added = len(before) + len(between) + len(after)
    limit = _limit(request, info, num_added + 1)
    (query,) = _encode([prefix + request.query], request, tokenizer, "query")
    inputs = _Inputs(info, "documents")
    for document in _encode(request.texts, request, tokenizer, "documents"):
        first, second = query, document[: request.max_tokens_per_doc]
        if limit:
            first, second = _truncated(first, second, limit - num_added)
        second_segment = None if first_segment_extra is None else len(first) + first_segment_extra
        inputs.add(before + first + between + second + after, Pooling(second_segment))
    return inputs.all


def _limit(request: PoolingRequest, info: EngineInfo, num_reserved: int) -> int | None:
    """The length to cut each input to, if the request asks for that."""
    param, given = "truncate_prompt_tokens", request.truncate_prompt_tokens
    if given is None:
        return None
    limit = info.max_model_len if given == -1 else min(given, info.max_model_len)
    if limit <= num_reserved:
        raise BadRequestError(f"`{param}` must be -1, or more than {num_reserved} to leave room for text.", param)
    return limit


def _truncated(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """Cut the longer text until both fit, as `transformers` does."""
    shorter = min(len(first), len(second), room // 2)
    if len(first) > len(second):
        return first[: room - shorter], second[:shorter]
    return first[:shorter], second[: room - shorter]


def _encode(texts: Sequence[str], request: PoolingRequest, tokenizer: Tokenizer, param: str) -> Iterator[list[int]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        if len(text) > MAX_TEXT_CHARACTERS and request.truncate_prompt_tokens is None:
            raise BadRequestError(f"`{param}` has a text of over {MAX_TEXT_CHARACTERS:,} characters.", param)
        if size + len(text) > MAX_TEXT_CHARACTERS:
            yield from tokenizer.encode_batch(batch)
            batch, size = [], 0
        batch.append(text[:MAX_TEXT_CHARACTERS])
        size += len(text)
    yield from tokenizer.encode_batch(batch)


class _Inputs:
    """Checks each input as it is made, so that a call past a limit costs no more than the limit."""

    def __init__(self, info: EngineInfo, param: str) -> None:
        self.all: list[Input] = []
        self._info = info
        self._param = param
        self._num_tokens = 0

    def add(self, token_ids: list[int], pooling: Pooling) -> None:
        param = f"{self._param}[{len(self.all)}]"
        if not token_ids:
            raise BadRequestError(f"`{param}` is empty.", param)
        if len(token_ids) > self._info.max_model_len:
            raise ContextLengthError(
                f"This model's maximum context length is {self._info.max_model_len} tokens, and `{param}` makes "
                f"{len(token_ids)}. Shorten it, or set `truncate_prompt_tokens` to -1.",
                param,
            )
        check_token_ids(token_ids, self._info.vocab_size, param)
        self._num_tokens += len(token_ids)
        if self._num_tokens > MAX_CALL_TOKENS:
            raise BadRequestError(f"`{self._param}` makes over {MAX_CALL_TOKENS:,} tokens in all.", self._param)
        self.all.append((token_ids, pooling))
