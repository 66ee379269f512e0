"""Requests drawn from the OpenAPI document, some of them damaged. `FUZZ_REQUESTS` sets how many go to each route."""

import json
import os
import random

import jsonschema
import pytest

from tests.cluster.pipeline.scripted import saying
from tests.cluster.text.test_replies import TWO_CALLS

WORDS = ["text", "f", "function", "message", "function_call", "function_call_output", "reasoning", "tool_use", "type"]
WORDS += ["tool_result", "thinking", "properties", "object", "$ref", "", "{}", "é\x00\n", "<|im_end|>", "7", "required"]
OTHER_TASKS = ("/v1/embeddings", "/v1/rerank", "/admin/adapters")


def anything(rng, depth=2):
    kind = rng.randrange(4 if depth else 2)
    if kind < 2:
        return rng.choice(WORDS if kind else [None, True, 0, -1, 1.5, 2**63, 1e308])
    values = [anything(rng, depth - 1) for _ in range(rng.randrange(3))]
    return values if kind == 2 else {rng.choice(WORDS): value for value in values}


def draw(rng, schema, components):
    if rng.random() < 0.01:
        return anything(rng)
    if "$ref" in schema:
        return draw(rng, components[schema["$ref"].rpartition("/")[2]], components)
    if "anyOf" in schema:
        return draw(rng, rng.choice([each for each in schema["anyOf"] if each != {"type": "null"}]), components)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if properties := schema.get("properties"):
        share = min(0.7, 4 / len(properties))
        names = [name for name in properties if name in schema["required"] or rng.random() < share]
        return {name: draw(rng, properties[name], components) for name in names if name != "model"}
    match schema.get("type"):
        case "array":
            return [draw(rng, schema.get("items", {}), components) for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]
        case "integer" | "number":
            return rng.choice([schema.get("minimum", 0), min(schema.get("maximum", 9), 2**63 - 1), 1, 1])
        case "string":
            return rng.choice(WORDS)
        case "boolean":
            return rng.random() < 0.5
        case "object":
            return {rng.choice(WORDS): anything(rng) for _ in range(rng.randrange(3))}
    return anything(rng)


@pytest.mark.parametrize("route", range(7))
def test_no_request_is_a_500_and_every_answer_fits_its_schema(http, engines, route):
    document, rng = http.get("/openapi.json").json(), random.Random(route)
    posts = [(path, methods["post"]) for path, methods in document["paths"].items() if "post" in methods]
    posts = [post for post in posts if post[0] not in OTHER_TASKS]
    assert len(posts) == 7
    (path, operation), components = posts[route], document["components"]
    engines.steps_per_receive, statuses = 50, set()
    for _ in range(int(os.environ.get("FUZZ_REQUESTS", 60))):
        body = draw(rng, operation["requestBody"]["content"]["application/json"]["schema"], components["schemas"])
        engines.script = saying(rng.choice(TWO_CALLS)[1][: rng.randrange(100)])
        response = http.post(path, content=json.dumps(body))
        assert response.status_code in (200, 400) and not engines.running, body
        assert "The server failed" not in response.text, body
        statuses.add(response.status_code)
        if response.headers["content-type"] == "application/json" and len(response.content) < 5000:
            answer = operation["responses"]["200" if response.is_success else "default"]
            schema = answer["content"]["application/json"]["schema"] | {"components": components}
            jsonschema.Draft202012Validator(schema).validate(response.json())
    assert statuses == {200, 400}
