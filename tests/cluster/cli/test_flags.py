import signal
import socket
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.cli.reference import settings_page
from cluster.config import GenerationDefaults, ServerConfig


@pytest.fixture
def launches(monkeypatch):
    launches = []
    monkeypatch.delenv("COWNOSE_API_KEY", raising=False)
    monkeypatch.setattr(
        "cluster.cli.serve_command.launch",
        lambda config, router, **options: launches.append((config, options | {"api_keys": tuple(router.api_keys)})),
    )
    return launches


def run(*arguments, **options):
    return CliRunner().invoke(app, ["serve", "m", *arguments], **options)


def test_the_defaults_are_the_configs_and_stay_on_loopback(launches):
    assert run().exit_code == 0
    options = {"host": "127.0.0.1", "port": 8000, "replicas": 1, "device": "auto", "api_keys": ()}
    assert launches == [(ServerConfig(model="m"), options)]


def test_each_kind_of_flag_reaches_the_config(launches):
    run(
        *("--dtype", "float32", "--max-model-len", "64", "--no-speculation", "--served-model-name", "small"),
        *("--logits-processor", "a=mine:one", "--logits-processor", "b=mine:two"),
        *("--override-generation-config", '{"temperature": 0}', "--replicas", "2"),
        env={"COWNOSE_API_KEY": "secret"},
    )
    [(config, options)] = launches
    assert (options["replicas"], options["api_keys"]) == (2, ("secret",))
    assert config == ServerConfig(
        model="m",
        dtype="float32",
        max_model_len=64,
        speculation=False,
        served_model_name="small",
        logits_processors={"a": "mine:one", "b": "mine:two"},
        override_generation_config=GenerationDefaults(temperature=0.0),
    )


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--dtype", "int4", "bfloat16 or float32"),
        ("--max-num-seqs", "0", ">= 1"),
        ("--logits-processor", "mine:one", "NAME=VALUE"),
        ("--override-generation-config", "{", "truncated"),
        ("--override-generation-config", '{"temprature": 1}', "temprature"),
        ("--override-generation-config", '{"top_p": 2}', "top_p"),
        ("--api-key", "", "at least one"),
        ("--admin-key", "a b", "no space"),
    ],
)
def test_a_bad_value_is_one_line_that_names_the_flag(launches, flag, value, cause):
    result = run(flag, value)
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1 and flag in line and cause in line and not launches


def test_a_taken_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("--port", str(port))
    assert result.exit_code == 1
    assert result.stderr == f"cownose: Cannot listen on 127.0.0.1 port {port}: Address already in use.\n"


def test_listening_beyond_loopback_with_no_key_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    result = run("--host", "0.0.0.0", "--port", str(port), env={"COWNOSE_API_KEY": None})
    assert result.exit_code == 1 and "--api-key" in result.stderr and "--allow-no-api-key" in result.stderr
    assert signal.getsignal(signal.SIGTERM) != signal.SIG_IGN, "the launcher had already taken over this process"


def test_the_settings_page_is_current():
    page = Path(__file__).parents[3] / "docs" / "settings.md"
    assert page.read_text() == settings_page(), "run: python -m cluster.cli.reference > docs/settings.md"
