"""Runs the application on an embedded Ray. Import this only after `prepare_environment`."""

import logging
import re
from pathlib import Path

import ray
from ray import serve
from ray.serve._private.api import _create_controller_and_proxy_refs
from ray.serve.config import ControllerOptions
from ray.serve.schema import ApplicationStatus

from cluster.serve.application import bind
from cluster.serve.environment import LOOPBACK, uses_haproxy
from cluster.serve.gpus import check_enough_gpus, count_gpus, uses_gpus
from cluster.serve.log_relay import LogRelay
from cluster.serve.node import start_ray
from cluster.serve.settings import ApplicationArgs, RouterSettings
from engine_core.errors import StartupError

_APPLICATION = "cownose"


class EmbeddedCluster:
    def __init__(self, folder: Path, args: ApplicationArgs, replicas: int) -> None:
        self._replicas = replicas
        self._node = start_ray(folder)
        self._logs = LogRelay(Path(self._node.get_logs_dir_path()))
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        self._on_gpus = uses_gpus(args, num_gpus := count_gpus())
        if self._on_gpus:
            needed = replicas * sum(config.tensor_parallel_size for config in args.models)
            check_enough_gpus(needed, num_gpus, "Lower --replicas or --tensor-parallel-size, or pass --device cpu.")

    def listen(self, host: str, port: int) -> None:
        """Do what `serve.start` does, but for its wait for the proxies, which the replicas' start can overlap."""
        _, self._proxies_ready = _create_controller_and_proxy_refs(
            http_options={"host": LOOPBACK if uses_haproxy() else host, "port": port},
            grpc_options=None,
            global_logging_config=None,
            global_tracing_config=None,
            controller_options=ControllerOptions(),
        )

    def deploy(self, args: ApplicationArgs, router: RouterSettings) -> None:
        """Start the replicas, without waiting for them. What stops one from starting would stop it again."""
        application = bind(
            args,
            router,
            on_gpus=self._on_gpus,
            replicas=self._replicas,
            max_constructor_retry_count=1,
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
        serve.run_many(
            [serve.RunTarget(application, name=_APPLICATION)],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )
        ray.get(self._proxies_ready)

    def is_running(self) -> bool:
        """Whether every replica has started. Raises `StartupError` if one cannot."""
        application = serve.status().applications[_APPLICATION]
        if application.status == ApplicationStatus.DEPLOY_FAILED:
            message = "\n".join(deployment.message for deployment in application.deployments.values())
            if causes := re.findall(r"\bStartupError: (.+)", message):
                raise StartupError(causes[-1])
            raise RuntimeError(message)
        return application.status == ApplicationStatus.RUNNING

    def watch(self) -> None:
        """Show the replicas' new warnings. Raise if one of Ray's own processes has died; Serve replaces any other."""
        self._logs.relay()
        for name, process in self._node.dead_processes():
            raise RuntimeError(f"Ray's {name} has died, with status {process.returncode}.")

    def drain(self) -> None:
        """Take no more requests, and have each replica stop when its streams have ended."""
        serve.delete(_APPLICATION, _blocking=False)

    def is_drained(self) -> bool:
        return _APPLICATION not in serve.status().applications
