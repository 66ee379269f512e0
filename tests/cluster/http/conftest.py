import httpx
import pytest

from cluster.http.app import create_app
from tests.cluster.http.serving import serving
from tests.cluster.pipeline.scripted import fresh_model


@pytest.fixture(scope="package")
def accepted_keys():
    return set()


@pytest.fixture(scope="package")
def url(accepted_keys):
    with serving(create_app([fresh_model()], lambda: accepted_keys)) as url:
        yield url


@pytest.fixture
def keys(accepted_keys):
    yield accepted_keys
    accepted_keys.clear()


@pytest.fixture(autouse=True)
def engines():
    return fresh_model().engines


@pytest.fixture(scope="package")
def http(url):
    with httpx.Client(base_url=url, timeout=30) as client:
        yield client
