"""Runs real servers for the tests, each in a session of its own, so that all it starts can be found."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import httpx
import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
KEY = "test-key"
START_SECONDS = 300
"""A first start downloads the model and compiles the kernels."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return result


class Program:
    def __init__(self, command, *, cwd=None, env=None):
        self._output = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(part) for part in command],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        print(self.output)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._output.close()

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def processes(self):
        """The live processes that this program started, even those that have lost their parent."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, START_SECONDS)
        assert text in self.output

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)


class Server(Program):
    """`cownose serve`, with an API key and a small KV pool."""

    def __init__(self, *flags, model=MODEL, host="127.0.0.1", port=None, bin_folder=BIN, **options):
        self.port = port or free_port()
        self.url = f"http://{host}:{self.port}"
        self.http = client(self.url)
        common = ["--host", host, "--port", self.port, "--api-key", KEY, "--kv-cache-tokens", 4096]
        super().__init__([bin_folder / "cownose", "serve", model, *common, *flags], **options)

    def ready(self):
        self.wait_for(f"at {self.url}")
        return self

    def engines(self):
        return self.http.get("/cluster").json()["engines"]

    def wait_until_idle(self):
        wait_until(lambda: not any(e["running"] or e["waiting"] or e["kv_blocks_used"] for e in self.engines()))


def client(url, key=KEY, timeout=60):
    return httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=timeout, trust_env=False)


def story(max_tokens, **fields):
    """A completion request that takes exactly `max_tokens` tokens, and gives the same ones each time."""
    return {"prompt": "Once upon a time", "max_tokens": max_tokens, "ignore_eos": True, "seed": 7, **fields}


def complete(http, request):
    response = http.post("/v1/completions", json=request)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def blocks_held_after_leaving(http, request):
    """Send a request, leave once it runs, and return the most KV blocks in use from then until they are freed."""

    def used():
        return sum(engine["kv_blocks_used"] for engine in http.get("/cluster").json()["engines"])

    body, counts = json.dumps(request).encode(), []
    with closing(HTTPConnection(http.base_url.host, http.base_url.port)) as connection:
        headers = {"authorization": http.headers["authorization"], "content-length": len(body)}
        connection.request("POST", "/v1/completions", headers=headers)
        time.sleep(0.05)  # A body that comes after its headers is the one that HAProxy would splice.
        connection.send(body)
        wait_until(used)
    wait_until(lambda: counts.append(used()) or not counts[-1])
    return max(counts)


class Stream:
    """A streamed completion, read as far as its first text."""

    def __init__(self, http, request):
        self.response = http.send(
            http.build_request("POST", "/v1/completions", json={**request, "stream": True}), stream=True
        )
        assert self.response.status_code == 200, self.response.read()
        self._data = (line[6:] for line in self.response.iter_lines() if line.startswith("data: "))
        self.events, self.times, self.ended = [json.loads(next(self._data))], [time.monotonic()], False

    def finish(self):
        """Read to the end, and return all the text."""
        for data in self._data:
            if data != "[DONE]":
                self.events.append(json.loads(data))
                self.times.append(time.monotonic())
        self.ended = True
        return "".join(choice["text"] for event in self.events for choice in event.get("choices", ()))
