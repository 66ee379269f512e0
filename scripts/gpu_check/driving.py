"""Runs requests through an engine, with no server."""

from uuid import uuid4

from cownose.sampling import SamplingParams
from engine_core.engine import Engine
from engine_core.messages import NewRequest


def new_request(prompt: list[int], max_tokens: int, **sampling) -> NewRequest:
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling)
    return NewRequest(id=uuid4().hex, prompt_token_ids=prompt, sampling=params)


def generate(engine: Engine, requests: list[NewRequest]) -> list[list[int]]:
    token_ids = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request, b"")
    while engine.has_work:
        for output in engine.step().get(b"", ()):
            token_ids[output.request_id] += output.token_ids
    if any(len(token_ids[request.id]) != request.sampling.max_tokens for request in requests):
        raise RuntimeError("A request ended early.")
    return list(token_ids.values())
