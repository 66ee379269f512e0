"""The whole server inside this process: the HTTP app and its pipeline on one thread, and an engine on another."""

import asyncio
import gc
import sys
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from cluster.config import ServerConfig
from cownose.errors import TransportError
from engine_core.engine import Engine
from engine_core.errors import StartupError

T = TypeVar("T")

URL = "http://in-process"
"""What clients of the transport give as their address. Nothing looks it up."""
_DEADLINES = "max_queue_seconds", "max_request_seconds"
_NEVER = 1e9


class LocalServer:
    def __init__(self, config: ServerConfig) -> None:
        """Load the model. Raises `StartupError`."""
        # Imported late, so that a batch for a cluster never loads the pipeline.
        from cluster.adapters.catalog import Catalog
        from cluster.adapters.store import LocalStore
        from cluster.http.app import create_app
        from cluster.offline.engines import LocalEngines
        from cluster.offline.transport import AppTransport
        from cluster.pipeline.model import ServedModel

        if config.tensor_parallel_size > 1:
            raise StartupError("Offline, a model runs on one device. For tensor parallelism, use `cownose serve`.")
        self.concurrency = min(2 * config.max_num_seqs, config.max_waiting_requests)
        """Requests in flight that keep the engine full, and fit in its queue."""
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = runner.get_loop()
        engines = LocalEngines(config.name, partial(_build_engine, _without_default_deadlines(config)), self._loop)
        with ExitStack() as stack:
            stack.callback(engines.close)
            stack.enter_context(_running_on_a_thread(runner))
            models = [ServedModel(config, engines)]
            catalog = Catalog(models, LocalStore())
            self.transport = AppTransport(create_app(models, tuple, catalog=catalog), self._loop)
            stack.callback(self.transport.disconnect)
            engines.start()
            self.run(catalog.check_loras())
            self._resources = stack.pop_all()

    def close(self) -> None:
        """End the open calls, and free the model."""
        # The garbage collector may call this on any thread, and a thread cannot wait for its own end.
        if threading.current_thread().name.startswith("cownose-"):
            return threading.Thread(target=self.close).start()
        self._resources.close()
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run it on the app's loop, and block until it is done. Ctrl-C cancels it."""
        if self._loop.is_closed():
            coroutine.close()
            raise TransportError("The model was closed.")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise TransportError("The model was closed.") from None
        finally:
            future.cancel()


def _without_default_deadlines(config: ServerConfig) -> ServerConfig:
    """They protect a shared server. Here a request waits only for its caller's own, for as long as those take."""
    defaults = ServerConfig(model=config.model)
    return replace(config, **{name: _NEVER for name in _DEADLINES if getattr(config, name) == getattr(defaults, name)})


def _build_engine(config: ServerConfig) -> Engine:
    from workers.build import build_engine

    return build_engine(config)


@contextmanager
def _running_on_a_thread(runner: asyncio.Runner) -> Iterator[None]:
    """The thread is a daemon, so that a program which never closes its model still exits."""
    loop, stop = runner.get_loop(), asyncio.Event()

    def run() -> None:
        with runner:  # Leaving it cancels the calls that are still open.
            runner.run(stop.wait())

    thread = threading.Thread(target=run, name="cownose-api", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
