import subprocess
import sys

import pytest


@pytest.fixture(params=["chat", "bench", "batch", "top"])
def command(request, tmp_path):
    (tmp_path / "in").write_text('{"custom_id": "a", "url": "/tokenize", "body": {"prompt": "a"}}')
    arguments = {
        "chat": ["Hi"],
        "bench": ["--requests", 1],
        "top": ["--interval", 0.1],
        "batch": [tmp_path / "in", "-o", tmp_path / "out"],
    }
    return [request.param, *arguments[request.param]]


def assert_fails_in_one_line(result, words):
    assert result.exit_code == 1
    (line,) = result.output.splitlines()
    assert line.startswith("cownose: ") and words in line


def test_a_server_that_is_down_is_named(cownose, command, dead_url):
    assert_fails_in_one_line(cownose(*command, "--url", dead_url), dead_url)


def test_only_the_right_key_is_let_in(cownose, command, server):
    server.keys = {"right"}
    assert_fails_in_one_line(cownose(*command, "--url", server.url, "--api-key", "wrong"), "API key")
    assert_fails_in_one_line(cownose(*command, "--url", server.url, "--api-key", "é"), "--api-key")
    assert cownose(*command, "--url", server.url.removeprefix("http://"), "--api-key", "right").exit_code == 0


def test_a_bad_address_is_refused(cownose, command):
    assert_fails_in_one_line(cownose(*command, "--url", "http://127.0.0.1:port"), "--url")


def test_starting_loads_nothing_heavy():
    code = "import sys, cluster.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"aiohttp", "matplotlib", "numba", "prompt_toolkit", "ray", "torch", "transformers"} & set(loaded)
