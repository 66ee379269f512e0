import copy
import logging
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from cluster.http.app import create_app
from cluster.http.policy import Policy, Tenant
from cluster.pipeline.caller import Caller
from cluster.serve.settings import read_router_settings
from engine_core.errors import StartupError
from tests.cluster.http.serving import client_of, refusal, wait_until
from tests.cluster.pipeline.scripted import HELLO, failed, fresh_model, stalling_after

TENANTS = {"acme": Tenant(frozenset(["acme-key"])), "ops": Tenant(frozenset(["ops-key", "ops-key-2"]), -5)}


class Router:
    api_keys = ()
    policy = Policy(tenants=TENANTS)

    def post(self, key, path="/v1/completions", **fields):
        headers = {"x-api-key": key, "x-request-id": "mine %s"}
        return self.http.post(path, json={"prompt": "a", "messages": HELLO, **fields}, headers=headers)

    def hold(self, stack, key, **fields):
        """Open a stream that stays open."""
        body = {"prompt": "a", "stream": True, **fields}
        return stack.enter_context(self.http.stream("POST", "/v1/completions", json=body, headers={"x-api-key": key}))


@pytest.fixture
def router(engines):
    router, model = Router(), fresh_model()
    model.engines = engines
    with client_of(create_app([model], lambda: router.api_keys, lambda: router.policy)) as router.http:
        yield router


def test_a_key_sets_the_tenant_and_its_best_priority(router, engines):
    assert "wrong" in refusal(router.post("plain"), 401)
    router.api_keys = ["plain"]
    for key in ("acme-key", "ops-key-2", "plain"):
        router.post(key, priority=-9, tenant="ops")
    router.post("acme-key", "/v1/messages", service_tier="priority")
    router.post("acme-key", "/v1/chat/completions", priority=2)
    expected = [("acme", 0), ("ops", -5), ("", -9), ("acme", 0), ("acme", 2)]
    assert [(request.tenant, request.priority) for request in engines.requests] == expected


def test_the_best_priority_follows_the_models_order():
    model = copy.copy(fresh_model())
    model.config = replace(model.config, priority_order="higher_first")
    assert [model.priority(given, None, Caller(best_priority=5)) for given in (9, 3, None)] == [-5, -3, 0]


@pytest.mark.parametrize(
    "others",
    [
        {"api_keys": ["secret"]},
        {"admin_keys": ["secret"]},
        {"tenants": {name: {"api_keys": ["secret"]} for name in "ab"}},
    ],
)
def test_a_tenants_key_is_no_one_elses(others):
    with pytest.raises(StartupError, match="A tenant's key is also") as caught:
        read_router_settings({"tenants": {"a": {"api_keys": ["secret"]}}} | others, "127.0.0.1")
    assert "secret" not in str(caught.value)


def test_tenants_guard_a_public_address_and_an_admin_key_does_not():
    assert read_router_settings({"tenants": {"a": {"api_keys": ["key"]}}}, "0.0.0.0").tenant_of(b"key") == "a"
    with pytest.raises(StartupError, match="Anyone who can reach"):
        read_router_settings({"admin_keys": ["key"]}, "0.0.0.0")


def test_an_admin_key_alone_leaves_the_api_open(router):
    router.policy = Policy(admin_keys=frozenset(["admin"]))
    assert router.post("").status_code == 200
    assert "needs an admin key" in refusal(router.post("", "/admin/adapters"), 401)


@pytest.mark.parametrize("limit", [{"max_held_requests": 4}, {"max_held_bytes": 4400}])
def test_a_full_router_says_to_retry_and_recovers(router, engines, limit):
    router.policy, script, padding = Policy(**limit), engines.script, "x" * 1000
    engines.script = stalling_after("Hi")
    with ExitStack() as stack:
        responses = [router.hold(stack, "", user=padding) for _ in range(5)]
        assert [response.status_code for response in responses] == [200] * 4 + [429]
        assert responses[-1].headers["retry-after"] == "1"
        assert router.http.get("/cluster").status_code == 200
    engines.script = script
    wait_until(lambda: router.post("", user=padding * 4).status_code == 200)


def test_a_flood_leaves_room_for_other_tenants(router, engines):
    router.policy, engines.script = Policy(tenants=TENANTS, max_held_requests=8), stalling_after("Hi")
    with ExitStack() as stack:
        assert [router.hold(stack, "acme-key").status_code for _ in range(6)] == [200] * 4 + [429] * 2
        assert router.hold(stack, "ops-key").status_code == 200


def test_failures_are_logged_by_request_id_without_prompts_or_keys(router, engines, caplog):
    secret = "a secret"
    caplog.set_level(logging.DEBUG, "cluster")
    router.post("wrong-key")
    router.post("acme-key", "/v1/chat/completions", messages=[{"role": secret}])
    engines.script = lambda request: int(secret)
    router.post("acme-key", prompt=secret)
    engines.script = lambda request: [*stalling_after("Hi")(request), failed(request, "internal")]
    router.post("acme-key", prompt=secret, stream=True)
    lines = [record.getMessage() for record in caplog.records if record.name.startswith("cluster")]
    for line, cause in zip(lines, ["401", "400", "ValueError", "500 internal"], strict=True):
        assert line.startswith("Request mine__s ") and cause in line
    assert "It was internal" not in caplog.text  # A processor's message can quote the request.
    assert secret not in caplog.text and "acme-key" not in caplog.text and "wrong-key" not in caplog.text


def test_an_engines_request_id_leads_to_the_clients(router, engines):
    response = router.http.post("/v1/completions", json={"prompt": "a"}, headers={"x-api-key": "ops-key"})
    assert engines.requests[0].id.startswith(response.headers["x-request-id"] + ":")
