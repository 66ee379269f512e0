"""The routes of the HTTP API."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cluster.http.body import read_body
from cluster.http.gate import Gate
from cluster.http.openai.answers import answer
from cluster.http.openai.parsing import parse_request
from cluster.http.replies import UntilDisconnect, error_response, json_response
from cluster.pipeline.model import ServedModel
from cownose.errors import APIError, BadRequestError, NotFoundError, UnavailableError
from cownose.requests import ChatRequest, CompletionRequest
from cownose.responses import Listing, Model, ProcessorInfo

_MAX_INLINE_BYTES = 2**16


def create_app(models: Sequence[ServedModel], api_keys: Callable[[], Collection[str]]) -> Starlette:
    """`api_keys` is called for each request, so that keys can change while serving. With none, the server is open."""
    api = _Api(models)
    app = Starlette(
        routes=[
            Route("/v1/chat/completions", partial(api.generate, ChatRequest), methods=["POST"]),
            Route("/v1/completions", partial(api.generate, CompletionRequest), methods=["POST"]),
            Route("/v1/models", api.models),
            Route("/v1/models/{name:path}", api.model),
            Route("/v1/logits_processors", api.logits_processors),
            Route("/health", api.health),
            Route("/cluster", api.cluster),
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

    async def generate(self, type_: type[ChatRequest | CompletionRequest], http: Request) -> Response:
        body = await read_body(http)
        parse = partial(parse_request, body, type_)
        request = parse() if len(body) <= _MAX_INLINE_BYTES else await asyncio.to_thread(parse)
        return UntilDisconnect(partial(answer, self._find(request.model or None), request))

    async def models(self, http: Request) -> Response:
        return json_response(Listing([await _describe(model) for model in self._models.values()]))

    async def model(self, http: Request) -> Response:
        return json_response(await _describe(self._find(http.path_params["name"])))

    async def logits_processors(self, http: Request) -> Response:
        entries = [(name, entry) for name, model in self._models.items() for entry in model.processors.describe()]
        return json_response(Listing([ProcessorInfo(model=name, **entry) for name, entry in entries]))

    async def health(self, http: Request) -> Response:
        if not all(model.engines.is_ready for model in self._models.values()):
            raise UnavailableError("No engine is ready.")
        return json_response({"status": "ok"})

    async def cluster(self, http: Request) -> Response:
        engines = [status for model in self._models.values() for status in model.engines.statuses()]
        return json_response({"engines": engines})

    def _find(self, name: str | None) -> ServedModel:
        if name in self._models:
            return self._models[name]
        if name is None and len(self._models) == 1:
            return next(iter(self._models.values()))
        served = ", ".join(self._models)
        if name is None:
            raise BadRequestError(f"`model` is missing. Served here: {served}.", "model")
        raise NotFoundError(
            f"The model {name!r} does not exist. Served here: {served}.", "model", code="model_not_found"
        )


async def _describe(model: ServedModel) -> Model:
    max_model_len = (await model.engines.info()).max_model_len if model.engines.is_ready else None
    return Model(model.config.name, model.created, "cownose", model.config.model, max_model_len)


async def _routing_error(http: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        raise error
    kind = NotFoundError if error.status_code == 404 else APIError
    response = error_response(kind(f"{error.detail}: {http.method} {http.scope['path']}", status=error.status_code))
    response.headers.update(error.headers or {})
    return response
