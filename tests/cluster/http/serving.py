"""The app on a real HTTP server, on loopback."""

import json
import socket
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn
from ray.serve._private.http_util import RequestIdMiddleware


@contextmanager
def serving(app):
    """Yield the URL. Ray Serve puts the same middleware in front of every app."""
    app = RequestIdMiddleware(app)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def client_of(app):
    with serving(app) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield client


def refusal(response, status=400):
    """The message of an error with this status."""
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def events(response):
    """The JSON events of a stream, which must end properly."""
    assert response.status_code == 200, response.text
    *frames, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(frame.removeprefix("data: ")) for frame in frames if not frame.startswith(":")]
