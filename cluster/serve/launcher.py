"""The life of `cownose serve`: start an embedded cluster, wait for a signal, drain, and leave nothing behind."""

import json
import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from ipaddress import ip_address
from pathlib import Path

from cluster.config import ServerConfig
from cluster.serve.environment import DIE_WITH_PARENT, LOOPBACK, prepare_environment, reserve_port
from cluster.serve.imports import import_for_good
from cluster.serve.preflight import Preflight
from cluster.serve.processes import StopSignals, kill_descendants
from cluster.serve.settings import ApplicationArgs, DeviceChoice, RouterSettings
from engine_core.errors import StartupError


def launch(
    config: ServerConfig, router: RouterSettings, *, host: str, port: int, replicas: int, device: DeviceChoice
) -> None:
    """Serve until a signal comes. A second signal cuts the streams that are still open."""
    started_at = time.monotonic()
    if not shutil.which(DIE_WITH_PARENT.split()[0]):
        raise StartupError("The server needs the program setpriv. Install the package util-linux.")
    reservations = ExitStack()
    address = reservations.enter_context(_reserve(host, port)).getsockname()[0]
    if router.exposes(address):
        reservations.close()
        raise StartupError(
            f"Anyone who can reach {host} could use this server. Set --api-key, or pass --allow-no-api-key."
        )
    with reservations, _private_folder() as folder, _own_processes() as signals:
        prepare_environment(folder, address, port, reservations)
        preflight = Preflight(config)
        import_for_good("ray.serve")
        from cluster.serve.embedded import EmbeddedCluster

        preflight.is_done()  # Raises, if the model is known to be bad by now.
        cluster = EmbeddedCluster(folder, ApplicationArgs([config], device), replicas)
        signals.listen()  # Ray's core has just set a handler of its own.
        preflight.is_done()
        cluster.listen(address, port)
        signals.wait_until(preflight.is_done)
        cluster.deploy(ApplicationArgs([preflight.pinned_config()], device), router)
        signals.wait_until(cluster.is_running)
        signals.wait_until(lambda: _count_ready_engines(address, port, tuple(router.api_keys)) >= replicas)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        print(f"Serving {config.name} at {url} (ready in {time.monotonic() - started_at:.1f} s)", flush=True)

        with suppress(KeyboardInterrupt):
            signals.wait_until(cluster.watch, period=0.5)
        with suppress(OSError):  # After a SIGHUP there is no terminal.
            print("Stopping when the open streams have ended. Press Ctrl-C to cut them.", flush=True)
        cluster.drain()
        signals.wait_until(cluster.is_drained)


def _reserve(host: str, port: int) -> socket.socket:
    try:
        *_, address = socket.getaddrinfo(LOOPBACK if host == "localhost" else host, port)[0]
        return reserve_port(str(address[0]), port)
    except (socket.gaierror, UnicodeError):
        raise StartupError(f"Cannot listen on {host}: there is no such host.") from None
    except OSError as error:
        raise StartupError(f"Cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}.") from None


@contextmanager
def _private_folder() -> Iterator[Path]:
    """For Ray's sockets and logs. It is kept only after a failure that has no known cause."""
    folder = Path(tempfile.mkdtemp(prefix="cownose-", dir="/tmp"))  # Not in TMPDIR: a socket's path must be short.
    try:
        yield folder
    except StartupError:
        shutil.rmtree(folder)
        raise
    except Exception as error:
        error.add_note(f"Ray's logs are in {folder}/session_latest/logs")
        raise
    shutil.rmtree(folder)


@contextmanager
def _own_processes() -> Iterator[StopSignals]:
    """However the block ends, kill every process that this one has started. A stop signal ends it quietly."""
    signals = StopSignals()
    signals.listen()
    try:
        with suppress(KeyboardInterrupt):
            yield signals
    finally:
        signals.ignore()
        if ray := sys.modules.get("ray"):
            ray.shutdown()  # Else this process would end itself, on finding its cluster gone.
        kill_descendants()


def _count_ready_engines(address: str, port: int, api_keys: tuple[str, ...]) -> int:
    """Ask the way a client would: only then is all that lies between known to work."""
    if ip_address(address).is_unspecified:
        address = "::1" if ":" in address else LOOPBACK
    with closing(HTTPConnection(address, port, timeout=1)) as connection, suppress(OSError, HTTPException):
        connection.request("GET", "/cluster", headers={"authorization": f"Bearer {api_keys[0]}"} if api_keys else {})
        response = connection.getresponse()
        if response.status == 200:
            return sum(engine["state"] == "ready" for engine in json.load(response)["engines"])
    return 0
