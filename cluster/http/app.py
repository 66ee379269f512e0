"""The routes of the HTTP API."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from cluster.http.anthropic.errors import MESSAGES_PATH
from cluster.http.anthropic.request import parse_messages
from cluster.http.anthropic.types import InputTokens, MessagesRequest, MessagesResponse
from cluster.http.anthropic.writer import MessagesWriter
from cluster.http.blocks import Event, answer_in_blocks
from cluster.http.body import decode, read_request
from cluster.http.gate import OPEN_PATH, Gate
from cluster.http.openai.answers import answer
from cluster.http.openai.parsing import parse_request
from cluster.http.openapi import Endpoint, openapi_document, reference_page
from cluster.http.replies import UntilDisconnect, error_response, json_response
from cluster.http.responses.request import parse_responses
from cluster.http.responses.types import ResponsesRequest, ResponsesResponse
from cluster.http.responses.writer import ResponsesWriter
from cluster.pipeline.model import ServedModel
from cluster.pipeline.thinking import model_markers
from cluster.pipeline.tokenization import detokenize, tokenize, tokenize_chat
from cownose.errors import APIError, BadRequestError, NotFoundError, UnavailableError
from cownose.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from cownose.responses import (
    ChatChunk,
    ChatCompletion,
    ClusterStatus,
    Completion,
    Detokenization,
    Listing,
    Model,
    ProcessorInfo,
    Tokenization,
    TokenizerInfo,
)


def create_app(models: Sequence[ServedModel], api_keys: Callable[[], Collection[str]]) -> Starlette:
    """`api_keys` is called for each request, so that keys can change while serving. With none, the server is open."""
    api = _Api(models)
    app = Starlette(
        routes=[
            *(Route(each.path, each.handler, methods=[each.method]) for each in api.endpoints()),
            Route("/openapi.json", api.openapi),
            Route("/docs", api.docs),
        ],
        middleware=[Middleware(Gate, api_keys)],
        exception_handlers={HTTPException: _routing_error},
    )
    # A redirect would be built from the `Host` header, and is wrong behind a proxy that ends TLS.
    app.router.redirect_slashes = False
    return app


class _Api:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = {model.config.name: model for model in models}

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/v1/chat/completions", self.chat, ChatCompletion, ChatRequest, ChatChunk),
            Endpoint("/v1/completions", self.complete, Completion, CompletionRequest, Completion),
            Endpoint("/v1/responses", self.responses, ResponsesResponse, ResponsesRequest, Event),
            Endpoint(MESSAGES_PATH, self.messages, MessagesResponse, MessagesRequest, Event),
            Endpoint(f"{MESSAGES_PATH}/count_tokens", self.count_tokens, InputTokens, MessagesRequest),
            Endpoint("/tokenize", self.tokenize, Tokenization, TokenizeRequest),
            Endpoint("/detokenize", self.detokenize, Detokenization, DetokenizeRequest),
            Endpoint("/tokenizer_info", self.tokenizer_info, TokenizerInfo),
            Endpoint("/v1/models", self.models, Listing[Model]),
            Endpoint("/v1/models/{name:path}", self.model, Model),
            Endpoint("/v1/logits_processors", self.logits_processors, Listing[ProcessorInfo]),
            Endpoint(OPEN_PATH, self.health, dict[str, str]),
            Endpoint("/cluster", self.cluster, ClusterStatus),
        ]

    async def chat(self, http: Request) -> Response:
        """Answer a conversation."""
        request = await read_request(http, partial(parse_request, type_=ChatRequest))
        return UntilDisconnect(partial(answer, self._find(request.model), request))

    async def complete(self, http: Request) -> Response:
        """Continue a prompt."""
        request = await read_request(http, partial(parse_request, type_=CompletionRequest))
        return UntilDisconnect(partial(answer, self._find(request.model), request))

    async def responses(self, http: Request) -> Response:
        """Answer a conversation, as OpenAI's Responses API does. Nothing is stored."""
        request = await read_request(http, parse_responses)
        model = self._find(request.model)
        writer = partial(ResponsesWriter, model.config.name, request)
        return UntilDisconnect(partial(answer_in_blocks, model, request, writer))

    async def messages(self, http: Request) -> Response:
        """Answer a conversation, as Anthropic's Messages API does."""
        request = await read_request(http, parse_messages)
        model = self._find(request.model)
        if not model_markers(model.tokenizer):  # Agents always send a budget, and a model that never thinks keeps it.
            request.thinking_token_budget = None
        return UntilDisconnect(partial(answer_in_blocks, model, request, partial(MessagesWriter, model.config.name)))

    async def count_tokens(self, http: Request) -> Response:
        """Count the prompt tokens of a Messages request."""
        request = await read_request(http, parse_messages)
        token_ids = await asyncio.to_thread(tokenize_chat, self._find(request.model), request)
        return json_response(InputTokens(len(token_ids)))

    async def tokenize(self, http: Request) -> Response:
        """Turn a prompt or a conversation into token ids."""
        request = await read_request(http, partial(parse_request, type_=TokenizeRequest))
        model = self._find(request.model)
        max_model_len = await _max_model_len(model)

        def respond() -> Response:
            token_ids = tokenize(model, request)
            labels = [model.tokenizer.token_label(id_) for id_ in token_ids] if request.return_token_strs else None
            return json_response(Tokenization(len(token_ids), max_model_len, token_ids, labels))

        return await asyncio.to_thread(respond)

    async def detokenize(self, http: Request) -> Response:
        """Turn token ids into text."""
        request = await read_request(http, partial(decode, type_=DetokenizeRequest))
        text = await asyncio.to_thread(detokenize, self._find(request.model), request.tokens)
        return json_response(Detokenization(text))

    async def tokenizer_info(self, http: Request) -> Response:
        """Give the special tokens and the chat template. Among several models, `?model=` chooses."""
        return json_response(self._find(http.query_params.get("model")).tokenizer_info)

    async def openapi(self, http: Request) -> Response:
        return json_response(self._document)

    async def docs(self, http: Request) -> Response:
        return HTMLResponse(await asyncio.to_thread(reference_page, self._document))

    @cached_property
    def _document(self) -> dict[str, Any]:
        return openapi_document(self.endpoints())

    async def models(self, http: Request) -> Response:
        """List the served models."""
        return json_response(Listing([await _describe(model) for model in self._models.values()]))

    async def model(self, http: Request) -> Response:
        """Describe one model."""
        if not (name := http.path_params["name"]):
            raise HTTPException(404)
        return json_response(await _describe(self._find(name)))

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

    def _find(self, name: str | None) -> ServedModel:
        if name in self._models:
            return self._models[name]
        if not name and len(self._models) == 1:
            return next(iter(self._models.values()))
        served = ", ".join(self._models)
        if not name:
            raise BadRequestError(f"`model` is missing. Served here: {served}.", "model")
        raise NotFoundError(
            f"The model {name!r} does not exist. Served here: {served}.", "model", code="model_not_found"
        )


async def _max_model_len(model: ServedModel) -> int | None:
    return (await model.engines.info()).max_model_len if model.engines.is_ready else None


async def _describe(model: ServedModel) -> Model:
    return Model(model.config.name, model.created, "cownose", model.config.model, await _max_model_len(model))


async def _routing_error(http: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        raise error
    kind = NotFoundError if error.status_code == 404 else APIError
    response = error_response(
        kind(f"{error.detail}: {http.method} {http.scope['path']}", status=error.status_code), http.scope
    )
    response.headers.update(error.headers or {})
    return response
