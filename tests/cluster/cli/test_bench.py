import json
from itertools import count

import pytest
from starlette.responses import Response

from tests.cluster.pipeline.scripted import generating


def test_a_sweep_gives_a_table_json_and_a_plot(cownose, server, tmp_path):
    server.engines.script = generating([1000] * 50)
    flags = "--rate 200,400 --requests 6 --api completions --prompt-tokens 20 --output-tokens 5 --prefix-tokens 32"
    files = "--json", tmp_path / "a.json", "--plot", tmp_path / "a.svg"
    result = cownose("bench", "--url", f"{server.url}/v1/", *flags.split(), *files, "--extra-body", '{"priority": 2}')
    assert result.exit_code == 0 and "400/s" in result.stdout
    runs = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert [(run["load"], run["output_tokens"]) for run in runs] == [({"rate": 200}, 30), ({"rate": 400}, 30)]
    assert runs[0]["prompt_tokens"] == pytest.approx(6 * 52, abs=12)
    assert {request.priority for request in server.engines.requests} == {2}
    assert "Time to first token" in (tmp_path / "a.svg").read_text()


def test_failed_requests_are_counted_and_set_the_status(cownose, server):
    calls = count()
    server.fault = lambda path: "chat" in path and next(calls) % 2 and Response("Full\x1b[2J", 429)
    result = cownose("bench", "--url", server.url, "--requests", 4, "--json", "-")
    (run,) = json.loads(result.stdout)["runs"]
    assert (result.exit_code, run["succeeded"], run["errors"]) == (3, 2, {"HTTP 429: Full\x1b[2J": 2})
    assert "Full\\x1b[2J" in result.stderr


@pytest.mark.parametrize(
    "flags", ["--rate 0", "--rate nan", "--clients 1.5", "--prompt-tokens 9-3", "--extra-body [1]", "--plot a.txt"]
)
def test_a_bad_flag_is_named_before_any_request(cownose, server, flags):
    result = cownose("bench", "--url", server.url, *flags.split())
    assert result.exit_code == 1 and f"Invalid {flags.split()[0]}" in result.stderr
    assert not server.engines.requests
