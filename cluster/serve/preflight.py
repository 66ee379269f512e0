"""Checks and downloads the model while Ray starts, in a process of its own, whose imports leave with it."""

import multiprocessing
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from cluster.config import ServerConfig
from engine_core.errors import StartupError


class Preflight:
    """It forks, so create it before any thread. The child keeps the launcher's signal handlers, and is killed by it."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._folder: Path | None = None
        context = multiprocessing.get_context("fork")
        self._answer, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_check, args=(config, sender), daemon=True)
        self._process.start()
        sender.close()

    def is_done(self) -> bool:
        """Whether the model is on disk. Raises `StartupError` if it is missing or seen to be unsupported."""
        if self._folder is None and self._answer.poll():
            try:
                answer = self._answer.recv()
            except EOFError:
                raise StartupError(f"The check of {self._config.model} ended without a result.") from None
            if isinstance(answer, StartupError):
                raise answer
            self._folder = answer
            self._process.join()
        return self._folder is not None

    def pinned_config(self) -> ServerConfig:
        """The settings with the commit that was fetched, so that all replicas load it, and none asks the Hub again."""
        if self._folder is None or Path(self._config.model).expanduser().is_dir():
            return self._config
        return msgspec.structs.replace(self._config, revision=self._folder.name)


def _check(config: ServerConfig, answer: Connection) -> None:
    from workers.download import has_cached_weights, model_folder

    try:
        folder = model_folder(config.model, config.revision, weights=False)
        if has_cached_weights(config.model, folder):
            answer.send(folder)  # There is no download to spare, and the engine makes the same check.
            return
        from workers.models.spec import read_spec  # It takes seconds.

        read_spec(folder)
        answer.send(model_folder(config.model, folder.name, weights=config.load_format != "random"))
    except StartupError as error:
        answer.send(error)
