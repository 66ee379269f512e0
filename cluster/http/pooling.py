"""Answers `/v1/embeddings` and `/v1/rerank`."""

import asyncio
from base64 import b64encode
from typing import Any

import numpy as np
from msgspec import Raw
from msgspec.json import encode
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.adapters.catalog import Target
from cluster.http.gate import caller_of
from cluster.http.replies import json_response
from cluster.pipeline.pooling import Pooled, embed, score
from cownose.errors import BadRequestError
from cownose.requests import EmbeddingRequest, RerankRequest
from cownose.responses import Embedding, Embeddings, PoolingUsage, RankedDocument, Ranking

_MAX_INLINE_VALUES = 2**13


async def answer_embeddings(
    target: Target, request: EmbeddingRequest, scope: Scope, receive: Receive, send: Send
) -> None:
    _refuse_foreign_ids(request, scope)
    pooled = await embed(target.model, request, caller_of(scope), target.adapter)
    if pooled.values.size > _MAX_INLINE_VALUES:
        response = await asyncio.to_thread(_embeddings, target.name, request, pooled)
    else:
        response = _embeddings(target.name, request, pooled)
    await response(scope, receive, send)


def _refuse_foreign_ids(request: EmbeddingRequest, scope: Scope) -> None:
    """To OpenAI's packages, ids are tiktoken's. Read as this model's, they would give the vector of another text."""
    is_from_openai = "OpenAI/" in Headers(scope=scope).get("user-agent", "")
    is_text = isinstance(request.input, str) or isinstance(request.input[0], str)
    if is_from_openai and not is_text and request.add_special_tokens is not False:
        raise BadRequestError(
            "`input` has token ids, which from an OpenAI client are usually tiktoken's and not this model's. "
            "Send text: in LangChain, set `check_embedding_ctx_length=False`. If the ids are this model's, set "
            "`add_special_tokens` to false.",
            "input",
        )


def _embeddings(name: str, request: EmbeddingRequest, pooled: Pooled) -> Response:
    # Row by row, so that the GIL is given up in between.
    rows: list[Any]
    if request.encoding_format == "base64":
        rows = [b64encode(row.tobytes()).decode() for row in pooled.values]
    else:
        rows = [Raw(encode(row.tolist())) for row in pooled.values]
    data = [Embedding(index, row) for index, row in enumerate(rows)]
    return _response(Embeddings(f"embd-{pooled.call_id}", name, data, _usage(pooled)), pooled)


async def answer_rerank(target: Target, request: RerankRequest, scope: Scope, receive: Receive, send: Send) -> None:
    pooled = await score(target.model, request, caller_of(scope), target.adapter)
    scores, texts = pooled.values.tolist(), request.texts
    results = [
        RankedDocument(index, scores[index], None if request.return_documents is False else {"text": texts[index]})
        for index in np.argsort(-pooled.values, kind="stable")[: request.top_n or None].tolist()
    ]
    ranking = Ranking(f"rerank-{pooled.call_id}", target.name, results, _usage(pooled))
    await _response(ranking, pooled)(scope, receive, send)


def _usage(pooled: Pooled) -> PoolingUsage:
    return PoolingUsage(pooled.num_tokens, pooled.num_tokens)


def _response(content: object, pooled: Pooled) -> Response:
    return json_response(content, headers={"x-engine-id": pooled.engine_id})
