"""The routes of the HTTP API."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from cluster import metrics
from cluster.adapters.catalog import Catalog, Target
from cluster.adapters.settings import AdapterSetting
from cluster.adapters.store import LocalStore
from cluster.http.anthropic.errors import MESSAGES_PATH
from cluster.http.anthropic.request import parse_messages
from cluster.http.anthropic.types import InputTokens, MessagesRequest, MessagesResponse
from cluster.http.anthropic.writer import MessagesWriter
from cluster.http.blocks import Event, answer_in_blocks
from cluster.http.body import decode, read_request
from cluster.http.gate import OPEN_PATH, Gate, as_api_error, caller_of
from cluster.http.openai.answers import answer
from cluster.http.openai.parsing import parse_request
from cluster.http.openapi import Endpoint, openapi_document, reference_page
from cluster.http.policy import Policy
from cluster.http.pooling import answer_embeddings, answer_rerank
from cluster.http.replies import UntilDisconnect, error_response, json_response
from cluster.http.responses.request import parse_responses
from cluster.http.responses.types import ResponsesRequest, ResponsesResponse
from cluster.http.responses.writer import ResponsesWriter
from cluster.pipeline.caller import Caller
from cluster.pipeline.model import ServedModel
from cluster.pipeline.thinking import model_markers
from cluster.pipeline.tokenization import detokenize, tokenize, tokenize_chat
from cownose.errors import APIError, AuthenticationError, NotFoundError, UnavailableError
from cownose.requests import (
    AdapterRequest,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    RerankRequest,
    TokenizeRequest,
)
from cownose.responses import (
    ChatChunk,
    ChatCompletion,
    ClusterStatus,
    Completion,
    Detokenization,
    Embeddings,
    Listing,
    Model,
    ProcessorInfo,
    Ranking,
    Tokenization,
    TokenizerInfo,
)


def create_app(
    models: Sequence[ServedModel],
    api_keys: Callable[[], Collection[str]],
    policy: Callable[[], Policy] = Policy,
    catalog: Catalog | None = None,
) -> Starlette:
    """With no API key and no tenant, the server is open. Both are asked for at each request, so they can change.

    The default `catalog` is for a router that is the only one. Making it blocks, and may raise `StartupError`.
    """
    api = _Api(models, policy, catalog or Catalog(models, LocalStore()))
    app = Starlette(
        routes=[
            *(Route(each.path, each.handler, methods=[each.method]) for each in api.endpoints()),
            *(Route(path, api.rerank, methods=["POST"]) for path in ("/rerank", "/v2/rerank")),
            Route("/metrics", api.metrics),
            Route("/openapi.json", api.openapi),
            Route("/docs", api.docs),
        ],
        middleware=[Middleware(Gate, api_keys, policy)],
        exception_handlers={HTTPException: _routing_error},
    )
    # A redirect would be built from the `Host` header, and is wrong behind a proxy that ends TLS.
    app.router.redirect_slashes = False
    return app


class _Api:
    def __init__(self, models: Sequence[ServedModel], policy: Callable[[], Policy], catalog: Catalog) -> None:
        self._models = {model.config.name: model for model in models}
        self._policy = policy
        self._catalog = catalog

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/v1/chat/completions", self.chat, ChatCompletion, ChatRequest, ChatChunk),
            Endpoint("/v1/completions", self.complete, Completion, CompletionRequest, Completion),
            Endpoint("/v1/responses", self.responses, ResponsesResponse, ResponsesRequest, Event),
            Endpoint(MESSAGES_PATH, self.messages, MessagesResponse, MessagesRequest, Event),
            Endpoint(f"{MESSAGES_PATH}/count_tokens", self.count_tokens, InputTokens, MessagesRequest),
            Endpoint("/v1/embeddings", self.embeddings, Embeddings, EmbeddingRequest),
            Endpoint("/v1/rerank", self.rerank, Ranking, RerankRequest),
            Endpoint("/tokenize", self.tokenize, Tokenization, TokenizeRequest),
            Endpoint("/detokenize", self.detokenize, Detokenization, DetokenizeRequest),
            Endpoint("/tokenizer_info", self.tokenizer_info, TokenizerInfo),
            Endpoint("/v1/models", self.models, Listing[Model]),
            Endpoint("/v1/models/{name:path}", self.model, Model),
            Endpoint("/v1/logits_processors", self.logits_processors, Listing[ProcessorInfo]),
            Endpoint(OPEN_PATH, self.health, dict[str, str]),
            Endpoint("/cluster", self.cluster, ClusterStatus),
            Endpoint("/admin/adapters", self.load_adapter, Model, AdapterRequest),
            Endpoint("/admin/adapters/{name:path}", self.unload_adapter, Model, deletes=True),
        ]

    async def chat(self, http: Request) -> Response:
        """Answer a conversation."""
        request = await read_request(http, partial(parse_request, type_=ChatRequest))
        return UntilDisconnect(partial(answer, await self._catalog.find(request.model), request))

    async def complete(self, http: Request) -> Response:
        """Continue a prompt."""
        request = await read_request(http, partial(parse_request, type_=CompletionRequest))
        return UntilDisconnect(partial(answer, await self._catalog.find(request.model), request))

    async def responses(self, http: Request) -> Response:
        """Answer a conversation, as OpenAI's Responses API does. Nothing is stored."""
        request = await read_request(http, parse_responses)
        target = await self._catalog.find(request.model)
        writer = partial(ResponsesWriter, target.name, request)
        return UntilDisconnect(partial(answer_in_blocks, target, request, writer))

    async def messages(self, http: Request) -> Response:
        """Answer a conversation, as Anthropic's Messages API does."""
        request = await read_request(http, parse_messages)
        target = await self._catalog.find(request.model)
        # Agents always send a budget, and a model that never thinks keeps it.
        if not model_markers(target.model.tokenizer):
            request.thinking_token_budget = None
        return UntilDisconnect(partial(answer_in_blocks, target, request, partial(MessagesWriter, target.name)))

    async def count_tokens(self, http: Request) -> Response:
        """Count the prompt tokens of a Messages request."""
        request = await read_request(http, parse_messages)
        target = await self._catalog.find(request.model)
        return json_response(InputTokens(len(await tokenize_chat(target.model, request, caller_of(http.scope)))))

    async def embeddings(self, http: Request) -> Response:
        """Turn texts into vectors."""
        request = await read_request(http, partial(decode, type_=EmbeddingRequest))
        return UntilDisconnect(partial(answer_embeddings, await self._catalog.find(request.model), request))

    async def rerank(self, http: Request) -> Response:
        """Order documents by how well they answer a query."""
        request = await read_request(http, partial(decode, type_=RerankRequest))
        return UntilDisconnect(partial(answer_rerank, await self._catalog.find(request.model), request))

    async def tokenize(self, http: Request) -> Response:
        """Turn a prompt or a conversation into token ids."""
        request = await read_request(http, partial(parse_request, type_=TokenizeRequest))
        model = (await self._catalog.find(request.model)).model
        max_model_len = await _max_model_len(model)
        token_ids = await tokenize(model, request, caller_of(http.scope))

        def respond() -> Response:
            labels = [model.tokenizer.token_label(id_) for id_ in token_ids] if request.return_token_strs else None
            return json_response(Tokenization(len(token_ids), max_model_len, token_ids, labels))

        return await asyncio.to_thread(respond)

    async def detokenize(self, http: Request) -> Response:
        """Turn token ids into text."""
        request = await read_request(http, partial(decode, type_=DetokenizeRequest))
        target = await self._catalog.find(request.model)
        text = await asyncio.to_thread(detokenize, target.model, request.tokens)
        return json_response(Detokenization(text))

    async def tokenizer_info(self, http: Request) -> Response:
        """Give the special tokens and the chat template. Among several models, `?model=` chooses."""
        target = await self._catalog.find(http.query_params.get("model"))
        return json_response(target.model.tokenizer_info)

    async def openapi(self, http: Request) -> Response:
        return json_response(self._document)

    async def docs(self, http: Request) -> Response:
        return HTMLResponse(await asyncio.to_thread(reference_page, self._document))

    @cached_property
    def _document(self) -> dict[str, Any]:
        return openapi_document(self.endpoints())

    async def models(self, http: Request) -> Response:
        """List the served models and adapters."""
        return json_response(Listing([await _describe(target) for target in await self._catalog.targets()]))

    async def model(self, http: Request) -> Response:
        """Describe one model or adapter."""
        return json_response(await _describe(await self._catalog.find(_name(http))))

    async def logits_processors(self, http: Request) -> Response:
        """List the logits processors that requests can name."""
        entries = [(name, entry) for name, model in self._models.items() for entry in model.processors.describe()]
        return json_response(Listing([ProcessorInfo(model=name, **entry) for name, entry in entries]))

    async def health(self, http: Request) -> Response:
        """Say whether a request would be served."""
        if not all(model.engines.is_ready for model in self._models.values()):
            raise UnavailableError("No engine is ready.")
        return json_response({"status": "ok"})

    async def cluster(self, http: Request) -> Response:
        """Give each engine's state and load."""
        engines = [status for model in self._models.values() for status in model.engines.statuses()]
        return json_response({"engines": engines})

    async def metrics(self, http: Request) -> Response:
        text = metrics.render({name: model.engines for name, model in self._models.items()})
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def load_adapter(self, http: Request) -> Response:
        """Serve a LoRA adapter under a name, on every router. It needs an admin key."""
        caller = self._admin(http)
        request = await read_request(http, partial(decode, type_=AdapterRequest))
        target = await self._catalog.load(request.name, AdapterSetting(request.source, request.model), caller)
        return json_response(await _describe(target))

    async def unload_adapter(self, http: Request) -> Response:
        """Stop serving an adapter. Requests that are running go on. It needs an admin key."""
        self._admin(http)
        return json_response(await _describe(await self._catalog.unload(_name(http))))

    def _admin(self, http: Request) -> Caller:
        if not (caller := caller_of(http.scope)).is_admin:
            off = "Routes under /admin/ are off, since the server has no --admin-key."
            raise AuthenticationError("This route needs an admin key." if self._policy().admin_keys else off)
        return caller


def _name(http: Request) -> str:
    if not (name := http.path_params["name"]):
        raise HTTPException(404)
    return str(name)


async def _max_model_len(model: ServedModel) -> int | None:
    return (await model.engines.info()).max_model_len if model.engines.is_ready else None


async def _describe(target: Target) -> Model:
    """An adapter's `root` is its base model's, since that is where clients look for the tokenizer."""
    config = target.model.config
    parent = config.name if target.adapter else None
    return Model(target.name, target.created, "cownose", config.model, await _max_model_len(target.model), parent)


async def _routing_error(http: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        raise error
    kind = NotFoundError if error.status_code == 404 else APIError
    refusal = kind(f"{error.detail}: {http.method} {http.scope['path']}", status=error.status_code)
    response = error_response(as_api_error(refusal, http.scope), http.scope)
    response.headers.update(error.headers or {})
    return response
