"""Starts the least of Ray that Serve needs. It uses Ray's private `Node`, one reason why Ray's version is pinned."""

import logging
import os
import subprocess
import time
from contextlib import chdir
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import (
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    persist_port,
)

from cluster.serve.environment import DIE_WITH_PARENT, LOOPBACK, make_private_home

_OBJECT_STORE_BYTES = 80 * 2**20
"""Close to Ray's minimum. No tokens or tensors pass through it."""
_NUM_SERVE_ACTORS = 3
"""The controller, HAProxy's manager and the fallback proxy. A replica always gets a fresh worker."""


class _BareNode(Node):  # type: ignore[misc]
    def start_head_processes(self) -> None:
        # Only for the head: replicas need the user's real home, for the model cache.
        with patch.dict(os.environ, HOME=str(make_private_home(Path(self.get_temp_dir_path())))):
            super().start_head_processes()

    def start_api_server(self, **_: Any) -> None:
        """Start nothing. With the dashboard off, Ray would still run, and wait for, its usage reporter."""

    def start_raylet(self, *args: Any, **kwargs: Any) -> None:
        # The raylet waits for the dashboard agent to write these. -1 is how an agent says that it opened no port.
        for name in (DASHBOARD_AGENT_LISTEN_PORT_NAME, METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME):
            persist_port(self._session_dir, self._node_id, name, -1)
        super().start_raylet(*args, **kwargs)
        # Ray's own wait for the raylet asks only once a second.
        while not self.get_gcs_client().get_all_node_info() and not self.dead_processes():
            time.sleep(0.02)


def _start_process(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """In a process group of its own, so that a Ctrl-C reaches only the launcher, and streams can finish."""
    return subprocess.Popen([_edit_child_command(argument) for argument in command], process_group=0, **options)


def _edit_child_command(argument: str) -> str:
    """Change what the raylet starts. Left alone, its children outlive it: workers by seconds, agents by a minute."""
    flag, _, command = argument.partition("=")
    if flag == "--dashboard_agent_command":
        # The raylet insists on one, but with no dashboard it only logs errors. `cat` waits on the raylet's pipe.
        return f"{flag}=sh -c cat"  # The shell swallows the flags that the raylet adds.
    if flag in ("--runtime_env_agent_command", "--python_worker_command"):
        return f"{flag}={DIE_WITH_PARENT} {command}"
    return argument


def start_ray(folder: Path) -> Node:
    """Start a one-node cluster that dies with this process, and connect to it."""
    params = RayParams(
        node_ip_address=LOOPBACK,
        temp_dir=str(folder),
        num_cpus=_NUM_SERVE_ACTORS,  # No actor reserves a core. This is how many workers Ray starts ahead of need.
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
    )
    with patch.object(services, "ConsolePopen", _start_process):
        node = _BareNode(params, head=True, shutdown_at_exit=False, ray_init_cluster=True)
    # Ray puts the driver's directory first on its workers' import path, where a user's cluster.py would replace ours.
    empty = folder / "empty"
    empty.mkdir()
    with chdir(empty), patch("ray._private.utils.set_sigterm_handler"):  # Signals are the launcher's.
        ray.init(node.gcs_address, log_to_driver=False, logging_level=logging.ERROR, _temp_dir=str(folder))
    return node
