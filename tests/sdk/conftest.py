import pytest

from cluster.http.app import create_app
from tests.cluster.http.serving import serving
from tests.cluster.pipeline.scripted import fresh_model


@pytest.fixture(scope="package")
def url():
    with serving(create_app([fresh_model()], lambda: ["secret"])) as url:
        yield url


@pytest.fixture
def engines():
    return fresh_model().engines
