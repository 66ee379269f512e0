import socket
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.http.app import create_app
from tests.cluster.http.serving import serving
from tests.cluster.pipeline.scripted import fresh_model


@pytest.fixture(scope="package")
def _served():
    state = SimpleNamespace(keys=set(), fault=None)
    api = create_app([fresh_model()], lambda: state.keys)

    async def faulty(scope, receive, send):
        await ((state.fault and state.fault(scope["path"])) or api)(scope, receive, send)

    with serving(faulty) as state.url:
        yield state


@pytest.fixture
def server(_served):
    """`fault` maps a path to a response that is sent in place of the API's, or to None."""
    _served.keys, _served.fault, _served.engines = set(), None, fresh_model().engines
    return _served


@pytest.fixture
def dead_url():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def cownose():
    def run(*arguments, input=None):
        return CliRunner().invoke(app, [str(each) for each in arguments], input=input, catch_exceptions=False)

    return run
