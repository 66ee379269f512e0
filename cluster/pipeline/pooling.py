"""Calls that end in vectors: embedding texts, and scoring documents against a query."""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cluster.pipeline.caller import Caller
from cluster.pipeline.generation import failure_error
from cluster.pipeline.model import ServedModel
from cluster.pipeline.pooling_inputs import Input, embedding_inputs, rerank_inputs
from cownose.errors import BadRequestError, UnavailableError
from cownose.requests import EmbeddingRequest, PoolingRequest, RerankRequest
from cownose.sampling import SamplingParams
from engine_core.messages import Adapter, NewRequest, Pooling

_MAX_SLICE = 256
_SLICES_PER_ENGINE = 2
"""One runs while the next waits. So a large call keeps every engine busy, and fills no engine's queue."""
_NO_TOKENS = SamplingParams(max_tokens=0)


class Pooled(Struct, frozen=True):
    call_id: str
    engine_id: str
    num_tokens: int
    values: NDArray[np.float32]
    """[inputs, dimensions] for embeddings, [inputs] for scores."""


async def embed(model: ServedModel, request: EmbeddingRequest, caller: Caller, adapter: Adapter | None) -> Pooled:
    info, files = await model.info("embed"), model.pooling_files
    make_inputs = partial(embedding_inputs, request, files.prefix, model.tokenizer, info)
    call = _Call(model, request, caller, adapter, request.dimensions or 0)
    vectors = await call.run(make_inputs)
    if request.dimensions and request.dimensions < vectors.shape[1]:
        vectors = vectors[:, : request.dimensions]
        if files.normalizes:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
    return call.result(vectors)


async def score(model: ServedModel, request: RerankRequest, caller: Caller, adapter: Adapter | None) -> Pooled:
    info, files = await model.info("score"), model.pooling_files
    call = _Call(model, request, caller, adapter, 0)
    logits = await call.run(partial(rerank_inputs, request, files.prefix, model.tokenizer, info))
    if logits.shape[1] != 1:
        raise BadRequestError(f"This model gives {logits.shape[1]} labels' scores, and ranking needs one.", "model")
    return call.result(np.array(list(map(files.activation, logits[:, 0].tolist())), np.float32))


async def try_adapter(model: ServedModel, adapter: Adapter, caller: Caller) -> None:
    """Have an engine load the adapter. Raises `APIError` if it cannot."""
    request = NewRequest(
        id=caller.engine_id_prefix(secrets.token_hex(8)) + "0",
        prompt_token_ids=[0],
        sampling=_NO_TOKENS,
        adapter=adapter,
        pooling=None if (await model.info()).task == "generate" else Pooling(),
    )
    with closing(await model.submit([request])) as submission:
        while not (last := (await submission.receive())[-1]).finish_reason:
            pass
    if last.finish_reason == "error":
        raise failure_error(last.failure)
    if last.finish_reason == "abort":
        raise UnavailableError("The server ended the request.")


class _Call:
    def __init__(
        self, model: ServedModel, request: PoolingRequest, caller: Caller, adapter: Adapter | None, dimensions: int
    ) -> None:
        self._model = model
        self._id = secrets.token_hex(16)
        self._prefix = caller.engine_id_prefix(self._id)
        self._new_request = partial(
            NewRequest,
            sampling=_NO_TOKENS,
            priority=model.priority(request.priority, None, caller),
            tenant=caller.tenant,
            cache_salt=request.cache_salt or "",
            adapter=adapter,
        )
        self._dimensions = dimensions
        self._engine_id = ""
        self._num_tokens = 0
        self._vectors: dict[str, bytes] = {}

    async def run(self, make_inputs: Callable[[], list[Input]]) -> NDArray[np.float32]:
        """One vector for each input. If any fails, the rest are aborted."""
        requests = await asyncio.to_thread(self._requests, make_inputs)
        num_lanes = _SLICES_PER_ENGINE * max(1, len(self._model.engines.statuses()))
        size = max(1, min(_MAX_SLICE, self._model.config.max_waiting_requests // (2 * _SLICES_PER_ENGINE)))
        starts = range(0, len(requests), size)
        slices = (requests[start : start + size] for start in starts)
        try:
            async with asyncio.TaskGroup() as lanes:
                for _ in starts[:num_lanes]:
                    lanes.create_task(self._run_slices(slices))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        data = b"".join([self._vectors[request.id] for request in requests])
        return np.frombuffer(data, "<f4").reshape(len(requests), -1)

    def result(self, values: NDArray[np.float32]) -> Pooled:
        return Pooled(self._id, self._engine_id, self._num_tokens, values)

    def _requests(self, make_inputs: Callable[[], list[Input]]) -> list[NewRequest]:
        inputs = make_inputs()
        self._num_tokens = sum(len(token_ids) for token_ids, _ in inputs)
        return [
            self._new_request(id=f"{self._prefix}{index}", prompt_token_ids=token_ids, pooling=pooling)
            for index, (token_ids, pooling) in enumerate(inputs)
        ]

    async def _run_slices(self, slices: Iterator[Sequence[NewRequest]]) -> None:
        for requests in slices:
            with closing(await self._model.submit(requests)) as submission:
                self._engine_id = self._engine_id or submission.engine_id
                num_open = len(requests)
                while num_open:
                    for output in await submission.receive():
                        if output.finish_reason == "error":
                            raise failure_error(output.failure)
                        if output.finish_reason:
                            self._take(output.request_id, output.vector)
                            num_open -= 1

    def _take(self, request_id: str, vector: bytes) -> None:
        if not vector:
            raise UnavailableError("The server ended the request.")
        if self._dimensions > (size := len(vector) // 4):
            raise BadRequestError(f"`dimensions` must be at most this model's {size}.", "dimensions")
        self._vectors[request_id] = vector
