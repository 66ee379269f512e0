import pytest


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    """Several of Ray's calls start a cluster unasked, and that one would contact cloud metadata services."""
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
