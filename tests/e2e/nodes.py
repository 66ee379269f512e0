"""A real Ray cluster of two nodes, each in a network namespace of its own, with no route to anywhere else."""

import ctypes
import json
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from cluster.serve.environment import DIE_WITH_PARENT, PRIVATE, make_private_home
from tests.e2e.servers import BIN, KEY, START_SECONDS, Program, client, wait_until

HEAD, WORKER = "10.77.0.1", "10.77.0.2"
URL, DASHBOARD = f"http://{HEAD}:8000", "http://127.0.0.1:8265"
GPUS = {HEAD: ["100", "101", "102", "103"], WORKER: ["200", "201", "202", "203"]}
"""Made up, under numbers that no real one has, so that every engine computes on the CPU."""


def run(*command):
    subprocess.run([str(part) for part in command], check=True)


def skip_without_namespaces():
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {', '.join(missing)}, from iproute2 and util-linux")
    probe = subprocess.run(["unshare", "--net", "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"network namespaces are not permitted: {probe.stderr.strip()}")


@contextmanager
def namespace():
    """Yield the id of a process that holds a new namespace. It has no name, so nothing of it can be left behind."""
    with Program([*DIE_WITH_PARENT.split(), "unshare", "--net", "sleep", "infinity"]) as holder:
        pid = holder.process.pid
        wait_until(lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/thread-self/ns/net"))
        yield pid


@contextmanager
def inside(pid):
    """Move this thread, and so the sockets, threads and processes that it makes, into a process's namespace."""
    setns = ctypes.CDLL(None).setns
    with open("/proc/thread-self/ns/net") as home, open(f"/proc/{pid}/ns/net") as away:
        assert setns(away.fileno(), 0) == 0
        try:
            yield
        finally:
            assert setns(home.fileno(), 0) == 0


@contextmanager
def two_nodes():
    """The caller is on the head meanwhile."""
    skip_without_namespaces()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        spaces = {address: stack.enter_context(namespace()) for address in (HEAD, WORKER)}
        stack.enter_context(inside(spaces[HEAD]))
        run("ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", spaces[WORKER])
        for address, pid in spaces.items():
            with inside(pid):
                run("ip", "address", "add", f"{address}/24", "dev", "wire")
                run("ip", "link", "set", "wire", "up")
                run("ip", "link", "set", "lo", "up")
        yield Cluster(folder, spaces, stack)


class Cluster:
    def __init__(self, folder, spaces, stack):
        self.folder, self._spaces, token = folder, spaces, secrets.token_hex(32)
        self._env = PRIVATE | {
            "HOME": str(make_private_home(folder)),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),  # Compiled kernels.
            "HF_HUB_OFFLINE": "1",
            "RAY_AUTH_TOKEN": token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",
            "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
        }
        self.http, self._dashboard = client(URL, timeout=START_SECONDS), client(DASHBOARD, token, START_SECONDS)
        self.head = stack.enter_context(self._node(HEAD, "--head", "--num-cpus", 3))
        self.head.wait_for("Ray runtime started")
        flags = ["--address", f"{HEAD}:6379", "--num-cpus", 1, "--labels", "cownose-role=engine"]
        self.worker = stack.enter_context(self._node(WORKER, *flags))
        self.worker.wait_for("Ray runtime started")
        stack.callback(self._kill, self.head, self.worker)  # Ray's own way of stopping takes many seconds.

    def _node(self, address, *flags):
        common = ["--node-ip-address", address, "--num-gpus", len(GPUS[address]), "--object-store-memory", 80 * 2**20]
        env = {"RAY_TMPDIR": str(self.folder / address[-1]), "CUDA_VISIBLE_DEVICES": ",".join(GPUS[address])}
        with inside(self._spaces[address]):
            command = [*DIE_WITH_PARENT.split(), BIN / "ray", "start", "--block", *common, *flags]
            return Program(command, cwd=self.folder, env=self._env | env)

    def serve(self, config, *command):
        """Run one of Serve's commands on the config, and return its exit status."""
        path = self.folder / "serve.yaml"
        path.write_text(yaml.safe_dump(config))
        env = self._env | {"RAY_TMPDIR": str(self.folder / HEAD[-1])}
        with Program([BIN / "serve", *command, path], cwd=self.folder, env=env) as program:
            return program.process.wait(START_SECONDS)

    def deploy(self, config):
        assert self.serve(config, "deploy", "--address", DASHBOARD) == 0

    def put(self, config):
        """What `serve deploy` sends, without the seconds that it takes to start."""
        self._dashboard.put("/api/serve/applications/", json=config).raise_for_status()

    def application(self):
        return self._dashboard.get("/api/serve/applications/").json()["applications"]["cownose"]

    def deployment(self, name):
        return self.application()["deployments"][name]

    def replicas(self, name):
        return self.deployment(name)["replicas"]

    def engines(self, model, key=KEY):
        """Those that are ready."""
        with suppress(httpx.TransportError, json.JSONDecodeError):
            engines = self.http.get("/cluster", headers={"authorization": f"Bearer {key}"}).json().get("engines", [])
            return [engine for engine in engines if engine["model"] == model and engine["state"] == "ready"]
        return []

    def wait_for_engines(self, model, count, *, other_than=()):
        def found():
            engines = self.engines(model)
            return len(engines) == count and not any(engine["id"] in other_than for engine in engines) and engines

        try:
            return wait_until(found, START_SECONDS)
        except AssertionError as error:
            error.add_note(json.dumps(self.application(), indent=1))
            raise

    def lose_worker(self):
        """As a power cut does: the link goes first, so that no peer is told of a closed socket."""
        with inside(self._spaces[WORKER]):
            run("ip", "link", "set", "wire", "down")
        self._kill(self.worker)

    @staticmethod
    def _kill(*nodes):
        for process in [process for node in nodes for process in node.processes()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
