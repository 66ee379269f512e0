"""Gets a request's grammar and adapter ready before it runs, or refuses one that the model cannot take."""

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple

from engine_core.messages import NewRequest
from sampling.sampler import Sampler
from workers.adapters import LoadedAdapter
from workers.loading import LoadedModel


class Prepared(NamedTuple):
    grammar: Any = None
    adapter: LoadedAdapter | None = None


def prepare(request: NewRequest, model: LoadedModel, sampler: Sampler) -> Future[Prepared] | None:
    prepared = Future[Prepared]()
    try:
        _check(request, model)
    except ValueError as error:
        prepared.set_exception(error)
        return prepared
    grammar, adapter = sampler.prepare(request), model.adapters.load(request.adapter) if request.adapter else None
    parts: list[Future[Any] | None] = [grammar, adapter]
    if not (pending := [part for part in parts if part]):
        return None

    def settle(_: Future[Any]) -> None:
        if all(part.done() for part in pending):
            with suppress(InvalidStateError):  # Two threads can both find all done.
                try:
                    prepared.set_result(Prepared(grammar and grammar.result(), adapter.result() if adapter else None))
                except Exception as error:
                    prepared.set_exception(error)

    for part in pending:
        part.add_done_callback(settle)
    return prepared


def _check(request: NewRequest, model: LoadedModel) -> None:
    if (request.pooling is None) != (model.pooler is None):
        raise ValueError("This model generates no text." if model.pooler else "This model gives no embeddings.")
    for image in request.images:
        if model.images is None:
            raise ValueError("This model takes no images.")
        model.images.check(image)
