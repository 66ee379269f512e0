import httpx
import pytest

from cluster.http.app import create_app
from tests.cluster.http.serving import serving
from tests.cluster.pipeline.scripted import MODEL, fresh_model, load_model


@pytest.mark.parametrize(
    "path", ["/v1/models", "/cluster", "/metrics", "/v1/logits_processors", "/v1/completions", "/new", "/health/"]
)
def test_a_key_guards_every_route_but_health(http, keys, path):
    keys.update(["first", "second"])
    for wrong in ([], [b"Bearer"], [b"Bearer firs"], [b"Basic first"], [b"Bearer \xff"]):
        response = http.get(path, headers=[(b"authorization", value) for value in wrong])
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert http.get(path, headers={"authorization": "bearer second"}).status_code != 401
    assert http.get("/health").status_code == 200


def test_a_clients_request_id_is_only_a_label(http, engines):
    responses = [http.post("/v1/completions", json={"prompt": "a"}, headers={"x-request-id": "mine"}) for _ in range(2)]
    assert [response.headers["x-request-id"] for response in responses] == ["mine", "mine"]
    assert responses[0].headers["x-engine-id"] == "engine-0"
    assert len({request.id for request in engines.requests}) == 2
    assert len(http.get("/health").headers.get_list("x-request-id")) == 1


def test_metrics_are_served_as_prometheus_text(http):
    response = http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert f'cownose_engines{{model="{MODEL}"}} 0' in response.text


def test_several_models_are_told_apart_by_name():
    first, second = fresh_model(), load_model(served_model_name="second")
    with serving(create_app([first, second], tuple)) as url, httpx.Client(base_url=url) as http:
        assert [model["id"] for model in http.get("/v1/models").json()["data"]] == [MODEL, "second"]
        assert http.post("/v1/completions", json={"prompt": "a"}).json()["error"]["param"] == "model"
        assert http.post("/v1/completions", json={"prompt": "a", "model": "second"}).json()["model"] == "second"
    assert (len(first.engines.requests), len(second.engines.requests)) == (0, 1)
