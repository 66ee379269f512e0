import pytest

from tests.e2e.servers import Server


@pytest.fixture(scope="package")
def server():
    """One server for all tests that do not stop it. It has two rows, so that they are easily all taken."""
    with Server("--max-num-seqs", 2, "--max-model-len", 2048) as server:
        yield server.ready()
