import asyncio
import copy
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from cluster.adapters.catalog import Catalog
from cluster.adapters.settings import AdapterSetting
from cluster.adapters.shared_store import SharedStore
from cluster.adapters.store import LocalStore
from cluster.http.app import create_app
from cluster.http.policy import Policy, Tenant
from cluster.pipeline.caller import LOCAL
from cownose import AuthenticationError, BadRequestError, Client, NotFoundError
from engine_core.errors import StartupError
from tests.cluster.http.serving import refusal, serving
from tests.cluster.pipeline.scripted import HELLO, MODEL, failed, fresh_model
from workers.adapter_files import identify_adapter

POLICY = Policy(admin_keys=frozenset(["admin"]), tenants={"acme": Tenant(frozenset(["acme"]))})


class Table:
    """The calls of Ray's `GcsClient` that the store makes."""

    def __init__(self):
        self.values, self.is_down = {}, False

    async def async_internal_kv_keys(self, prefix, namespace, timeout):
        if self.is_down:
            raise ConnectionError
        return list(self.values)

    async def async_internal_kv_multi_get(self, keys, namespace, timeout):
        return {key: self.values[key] for key in keys}

    async def async_internal_kv_put(self, key, value, overwrite, namespace, timeout):
        self.values[key] = value

    async def async_internal_kv_del(self, key, del_by_prefix, namespace, timeout):
        del self.values[key]


def shared_store(table, lease_seconds):
    store = SharedStore(table, ConnectionError, "application")
    store.lease_seconds = lease_seconds
    return store


def write_adapter(folder, content="weights"):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_text(content)
    return str(folder)


def model_with(engines, **config):
    model = copy.copy(fresh_model())
    model.config, model.engines = replace(model.config, **config), engines
    return model


@pytest.fixture
def start_router(engines, tmp_path):
    model, store = (
        model_with(engines, loras={"fixed": write_adapter(tmp_path / "fixed", "fixed")}),
        shared_store(Table(), 0.05),
    )
    with ExitStack() as stack:

        def start():
            url = stack.enter_context(
                serving(create_app([model], lambda: ["plain"], lambda: POLICY, Catalog([model], store)))
            )
            return lambda key="admin": stack.enter_context(Client(url, api_key=key, max_retries=0))

        yield start


def test_an_adapter_is_listed_and_named_as_the_model(start_router, engines, tmp_path):
    client = start_router()("plain")
    assert [(each.id, each.parent) for each in client.models()] == [(MODEL, None), ("fixed", MODEL)]
    assert [client.chat(HELLO, model=name).model for name in ("fixed", None)] == ["fixed", MODEL]
    assert [request.adapter for request in engines.requests] == [identify_adapter(str(tmp_path / "fixed")), None]


def test_every_router_sees_a_change_once_it_is_answered(start_router, engines, tmp_path):
    def version(client):
        client.complete("a", model="team/a")
        return engines.requests[-1].adapter.digest

    first, second, versions = start_router()(), start_router()(), []
    for content in ("old", "new"):
        second.models()
        assert first.load_adapter("team/a", write_adapter(tmp_path, content)).parent == MODEL
        versions.append(version(second))
    later = start_router()()
    assert versions[0] != versions[1] == version(later) == identify_adapter(str(tmp_path)).digest
    second.unload_adapter("team/a")
    with pytest.raises(NotFoundError):
        version(later)


def test_a_refused_adapter_changes_nothing(start_router, engines, tmp_path):
    client = start_router()()
    script, engines.script = engines.script, lambda request: [failed(request, "invalid")]
    with pytest.raises(BadRequestError, match="It was invalid"):
        client.load_adapter("fixed", write_adapter(tmp_path / "other"))
    engines.script = script
    for name, source, cause in [("a", "", "Cannot read"), (MODEL, "other", "model's name"), ("a\n", "other", "128")]:
        with pytest.raises(BadRequestError, match=cause):
            client.load_adapter(name, tmp_path / source)
    for source in ("~no-such-user/a", str(tmp_path / ("a" * 300))):
        with pytest.raises(BadRequestError):
            client.load_adapter("a", source)
    with pytest.raises(BadRequestError, match="settings"):
        client.unload_adapter("fixed")
    client.complete("a", model="fixed")
    assert engines.requests[-1].adapter == identify_adapter(str(tmp_path / "fixed"))


def test_only_an_admin_key_changes_adapters(start_router, http, tmp_path):
    connect = start_router()
    for client in map(connect, ("plain", "acme", None)):
        with pytest.raises(AuthenticationError):
            client.load_adapter("a", write_adapter(tmp_path))
        with pytest.raises(AuthenticationError):
            client.unload_adapter("fixed")
    assert "no --admin-key" in refusal(http.post("/admin/adapters", json={"name": "a", "source": str(tmp_path)}), 401)


def test_a_bad_lora_is_one_line_at_the_start(engines, tmp_path):
    with pytest.raises(StartupError, match=r"^Invalid --lora 'a': Cannot read .*adapter_config.json.*$"):
        Catalog([model_with(engines, loras={"a": str(tmp_path)})], LocalStore())
    catalog = Catalog([model_with(engines, loras={"a": write_adapter(tmp_path)})], LocalStore())
    engines.script = lambda request: [failed(request, "invalid")]
    with pytest.raises(StartupError, match=r"^Invalid --lora 'a': It was invalid.$"):
        asyncio.run(catalog.check_loras())


def test_a_bad_adapter_in_the_settings_fails_only_its_own_requests(engines, tmp_path):
    async def run():
        catalog = Catalog([model_with(engines), model_with(engines, served_model_name="second")], LocalStore())
        source = write_adapter(tmp_path)
        await catalog.configure({"good": AdapterSetting(source, "second"), "bad": AdapterSetting(source)})
        assert (await catalog.find("good")).model.config.name == "second"
        with pytest.raises(BadRequestError, match="`model` is missing"):
            await catalog.find("bad")
        await catalog.configure({})
        assert [target.name for target in await catalog.targets()] == [MODEL, "second"]

    asyncio.run(run())


def test_adapters_are_served_while_their_store_is_down(engines, tmp_path):
    async def run():
        table = Table()
        catalog = Catalog([model_with(engines)], shared_store(table, 0))
        loaded = await catalog.load("a", AdapterSetting(write_adapter(tmp_path)), LOCAL)
        assert await catalog.find("a") == loaded
        table.is_down = True
        assert await catalog.find("a") == loaded

    asyncio.run(run())
