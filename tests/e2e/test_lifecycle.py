"""Starting, failing to start, and stopping."""

import json
import shutil
from pathlib import Path

import pytest

from tests.e2e.servers import Server, Stream, complete, story, wait_until


def refusal(server):
    """The one line with which a server ends, having left nothing behind."""
    with server:
        assert server.process.wait(300) == 1
        assert not server.processes()
        [line] = server.output.splitlines()
        return line


@pytest.mark.parametrize("model", ["./no/such/folder", "nobody/no-such-model"])
def test_a_missing_model_is_one_line(model):
    assert model in refusal(Server(model=model, env={"HF_HUB_OFFLINE": "1"}))


def test_an_unsupported_model_is_one_line(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5", "architectures": ["T5Model"]}))
    assert "t5" in refusal(Server(model=tmp_path)).lower()


def test_a_setting_that_only_the_engine_can_refuse_is_one_line():
    assert "4096" in refusal(Server("--max-model-len", 8000))


def test_sigkill_leaves_nothing_and_a_restart_works_here_with_serves_default_proxy():
    with Server() as killed:
        expected = complete(killed.ready().http, story(10))
        arguments = [part for process in killed.processes() for part in process.cmdline()]
        folder = next(Path(part.partition("=")[2]) for part in arguments if part.startswith("--temp_dir="))
        killed.process.kill()
        default_proxy = {"RAY_SERVE_ENABLE_HA_PROXY": "0", "RAY_SERVE_THROUGHPUT_OPTIMIZED": "0"}
        killed.process.wait()
        with Server(port=killed.port, env=default_proxy) as server:
            server.ready()
            wait_until(lambda: not killed.processes(), 5)
            shutil.rmtree(folder)
            assert not any(process.name() == "haproxy" for process in server.processes())
            assert Stream(server.http, story(10)).finish() == expected

            endless, short = Stream(server.http, story(3500)), Stream(server.http, story(200))
            server.press_ctrl_c()
            server.wait_for("Stopping")
            short.finish()
            assert short.events[-1]["choices"][0]["finish_reason"] == "length"
            server.press_ctrl_c()
            assert server.process.wait(10) == 0
            assert not server.processes()
            assert len(server.output.splitlines()) == 2
            endless.response.close()


def test_ctrl_c_during_the_start_leaves_nothing():
    with Server() as server:
        wait_until(lambda: len(server.processes()) > 7)
        server.press_ctrl_c()
        assert server.process.wait(30) == 0
        assert not server.processes() and not server.output
