"""Finds what a name stands for. An adapter comes from a model's `loras`, the router's settings, or the admin routes.

Of these, the later wins. A request takes its adapter's digest when it starts, so no change reaches a running one.
"""

import asyncio
import logging
import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cluster.adapters.settings import AdapterSetting
from cluster.adapters.store import Entry, Store
from cluster.pipeline.caller import LOCAL, Caller
from cluster.pipeline.model import ServedModel
from cluster.pipeline.pooling import try_adapter
from cownose.errors import APIError, BadRequestError, NotFoundError, UnavailableError
from engine_core.errors import StartupError
from engine_core.messages import Adapter
from workers.adapter_files import identify_adapter

logger = logging.getLogger(__name__)

_NAME = re.compile(r"(?=.{1,128}\Z)\w[\w.:@+-]*(/\w[\w.:@+-]*)*")
_MAX_NAMES_SHOWN = 20


class Target(NamedTuple):
    name: str
    model: ServedModel
    created: int
    adapter: Adapter | None = None


class Catalog:
    def __init__(self, models: Sequence[ServedModel], store: Store) -> None:
        """Reads the models' `loras`. Blocks, and may raise `StartupError`."""
        self._models = {model.config.name: Target(model.config.name, model, model.created) for model in models}
        self._store = store
        self._fixed: dict[str, Target] = {}
        self._settings: Mapping[str, AdapterSetting] = {}
        self._configured: dict[str, Target] = {}
        self._broken: dict[str, str] = {}
        """Why a name in the settings has no adapter."""
        self._loaded: dict[str, Target] = {}
        self._read_at = float("-inf")
        self._reading = asyncio.Lock()
        for model in models:
            for name, source in model.config.loras.items():
                if name in self._fixed:
                    raise StartupError(f"Two models have an adapter named {name!r}.")
                try:
                    self._fixed[name] = self._identify(name, AdapterSetting(source, model.config.name))
                except APIError as error:
                    raise _bad_lora(name, error) from None

    async def check_loras(self) -> None:
        """Try each of the models' `loras` on an engine. Raises `StartupError`, or `UnavailableError` if none is up."""
        for name, model, _, adapter in self._fixed.values():
            try:
                if adapter:
                    await try_adapter(model, adapter, LOCAL)
            except BadRequestError as error:
                raise _bad_lora(name, error) from None

    async def configure(self, settings: Mapping[str, AdapterSetting]) -> None:
        """Serve these in place of the earlier ones. One that is bad fails only the requests that name it."""
        configured, broken = {}, {}
        for name, setting in settings.items():
            known = self._configured.get(name) if setting == self._settings.get(name) else None
            try:
                configured[name] = known or await asyncio.to_thread(self._identify, name, setting)
            except APIError as error:
                logger.error("Cannot serve the adapter %r: %s", name, error.message)
                broken[name] = error.message
        self._settings, self._configured, self._broken = settings, configured, broken

    async def load(self, name: str, setting: AdapterSetting, caller: Caller) -> Target:
        """Return once every router serves it. If it is refused, the name keeps what it had."""
        target = await asyncio.to_thread(self._identify, name, setting)
        if target.adapter:
            await try_adapter(target.model, target.adapter, caller)
            await self._publish(name, Entry(target.model.config.name, target.adapter, target.created))
        return target

    async def unload(self, name: str) -> Target:
        target = await self.find(name)
        if name not in self._loaded:
            raise BadRequestError(f"{name!r} comes from the server's settings, and can be removed only there.", "name")
        await self._publish(name, None)
        return target

    async def find(self, name: str | None) -> Target:
        if not name or name in self._models:
            return self._base(name)
        await self._refresh()
        if name in self._broken and name not in self._loaded:
            raise BadRequestError(f"The adapter {name!r} cannot be served: {self._broken[name]}", "model")
        if target := self._loaded.get(name) or self._configured.get(name) or self._fixed.get(name):
            return target
        raise _not_found(name, [target.name for target in await self.targets()])

    async def targets(self) -> list[Target]:
        await self._refresh()
        return list((self._models | self._fixed | self._configured | self._loaded).values())

    def _base(self, name: str | None) -> Target:
        if name in self._models:
            return self._models[name]
        if name:
            raise _not_found(name, list(self._models))
        if len(self._models) > 1:
            raise BadRequestError(f"`model` is missing. Served here: {', '.join(self._models)}.", "model")
        return next(iter(self._models.values()))

    def _identify(self, name: str, setting: AdapterSetting) -> Target:
        if name in self._models:
            raise BadRequestError("An adapter cannot have a served model's name.", "name")
        if not _NAME.fullmatch(name):
            message = "An adapter's name has up to 128 letters, digits and `_.:@+-/`, and starts with no punctuation."
            raise BadRequestError(message, "name")
        model = self._base(setting.model).model
        try:
            return Target(name, model, int(time.time()), identify_adapter(setting.source))
        except (ValueError, OSError, RuntimeError) as error:  # The last two are from a path that no system has.
            raise BadRequestError(str(error), "source") from None

    async def _publish(self, name: str, entry: Entry | None) -> None:
        await self._store.write(name, entry)
        await asyncio.sleep(self._store.lease_seconds)

    async def _refresh(self) -> None:
        oldest = time.monotonic() - self._store.lease_seconds
        if self._read_at > oldest:
            return
        async with self._reading:
            if self._read_at > oldest:
                return
            started_at = time.monotonic()
            try:
                entries = await self._store.read()
            except UnavailableError as error:
                logger.warning("Going by the adapters as they were last read. %s", error.message)
                self._read_at = time.monotonic()
                return
            self._read_at = started_at
            self._loaded = {
                name: Target(name, self._models[entry.model].model, entry.created, entry.adapter)
                for name, entry in sorted(entries.items())
                if entry.model in self._models and name not in self._models
            }


def _not_found(name: str, names: list[str]) -> NotFoundError:
    served = ", ".join(names[:_MAX_NAMES_SHOWN]) + (" and more" if len(names) > _MAX_NAMES_SHOWN else "")
    return NotFoundError(f"The model {name!r} does not exist. Served here: {served}.", "model", code="model_not_found")


def _bad_lora(name: str, error: APIError) -> StartupError:
    return StartupError(f"Invalid --lora {name!r}: {' '.join(error.message.split())}")
