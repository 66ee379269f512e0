"""The shipped Serve config, under Ray's own `serve run` and `serve deploy`."""

import re
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import yaml
from huggingface_hub.constants import HF_HOME

from cluster.serve.environment import PRIVATE, make_private_home
from tests.e2e.servers import (
    BIN,
    KEY,
    ROOT,
    START_SECONDS,
    Program,
    Stream,
    blocks_held_after_leaving,
    client,
    free_port,
    story,
    wait_until,
)


def engine_pids(http):
    with suppress(httpx.TransportError):
        if (response := http.get("/cluster", timeout=2)).status_code == 200:
            return [engine["pid"] for engine in response.json()["engines"] if engine["state"] == "ready"]
    return []


def test_serve_run_serves_and_serve_deploy_adds_an_engine_and_a_key(tmp_path):
    config, path, port = yaml.safe_load((ROOT / "configs/cpu.yaml").read_text()), tmp_path / "cpu.yaml", free_port()
    config["http_options"]["port"] = port
    [application] = config["applications"]
    application["args"]["models"][0]["kv_cache_tokens"] = 1024
    path.write_text(yaml.safe_dump(config))
    http, stranger = client(f"http://127.0.0.1:{port}"), client(f"http://127.0.0.1:{port}", key="wrong")

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env = {
            **PRIVATE,
            "HOME": str(make_private_home(Path(folder))),
            "HF_HOME": HF_HOME,
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": folder,
            "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(free_port()),
            "RAY_SERVE_HAPROXY_METRICS_PORT": str(free_port()),
        }
        with Program([BIN / "serve", "run", path], cwd=tmp_path, env=env) as cluster:
            wait_until(lambda: engine_pids(stranger) or cluster.process.poll() is not None, START_SECONDS)
            [first_engine] = engine_pids(stranger)
            assert Stream(stranger, story(5)).finish()
            assert any(process.name() == "haproxy" for process in cluster.processes())
            assert blocks_held_after_leaving(stranger, story(1000)) < 50

            router, engine = application["deployments"]
            router["user_config"]["api_keys"], engine["num_replicas"] = [KEY], 2
            path.write_text(yaml.safe_dump(config))
            dashboard = re.search(r"dashboard at \S*?(http://127\.0\.0\.1:\d+)", cluster.output)[1]
            with Program([BIN / "serve", "deploy", "--address", dashboard, path], env=env) as deploy:
                assert deploy.process.wait(60) == 0
            wait_until(lambda: len(engine_pids(http)) == 2 and not engine_pids(stranger), 120)
            assert stranger.get("/cluster").status_code == 401
            assert first_engine in engine_pids(http), "it was not restarted"
            assert Stream(http, story(5)).finish()
