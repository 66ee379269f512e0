"""`LLM`: the SDK's client, on a model that it loads into this process."""

import asyncio
import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from cluster.config import ServerConfig
from cluster.offline.server import URL, LocalServer
from cownose import APIError, AsyncClient, ChatCompletion, Client, Completion, CownoseError, Message, OutputError
from engine_core.errors import StartupError

Input = TypeVar("Input")
T = TypeVar("T")


class SomeFailedError(CownoseError):
    """Some of many inputs failed, and the rest were done. `results` has each one's answer or error, in order."""

    def __init__(self, results: list[Any]) -> None:
        failed = [index for index, result in enumerate(results) if isinstance(result, CownoseError)]
        first = f"The first, at index {failed[0]}: {results[failed[0]]}"
        super().__init__(f"{len(failed)} of {len(results)} inputs failed; `results` has the rest. {first}")
        self.results = results


class LLM(Client):
    """Loads `model`, with the settings of `cownose serve` as keywords. Raises `StartupError`.

    Calls from any threads are batched together. `close`, or leaving a `with` block, frees the model.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        try:
            config = msgspec.convert({"model": os.fspath(model), **settings}, ServerConfig)
        except msgspec.ValidationError as error:
            raise StartupError(f"Invalid setting: {error}") from None
        self._server = LocalServer(config)
        self._free = weakref.finalize(self, self._server.close)
        options: dict[str, Any] = {"transport": self._server.transport, "trust_env": False, "max_retries": 0}
        super().__init__(URL, **options)
        self.aio = AsyncClient(URL, **options)
        """The same model for asyncio, on any loop."""

    def close(self) -> None:
        self._free()

    def chat_many(self, conversations: Iterable[str | Sequence[Message]], **fields: Any) -> list[ChatCompletion]:
        """`chat` for each conversation, batched by the engine. A string stands for one message from the user."""

        def chat(conversation: str | Sequence[Message]) -> Awaitable[ChatCompletion]:
            if isinstance(conversation, str):
                return self.aio.chat([{"role": "user", "content": conversation}], **fields)
            return self.aio.chat(conversation, **fields)

        return self.map(chat, conversations)

    def complete_many(self, prompts: Iterable[str | Sequence[int]], **fields: Any) -> list[Completion]:
        """`complete` for each prompt, batched by the engine."""
        return self.map(lambda prompt: self.aio.complete(prompt, **fields), prompts)

    def map(self, call: Callable[[Input], Awaitable[T]], inputs: Iterable[Input]) -> list[T]:
        """Await `call`, which uses `aio`, for each input, enough at once to fill the engine. Results keep their order.

        Raises `SomeFailedError`, once every input is done.
        """
        if isinstance(inputs, str | dict):
            raise TypeError(f"Expected a list of inputs, not one {type(inputs).__name__}.")
        # Listed here, since the caller's iterator may block, or be tied to the caller's thread.
        results = self._server.run(_map(call, list(inputs), self._server.concurrency))
        if any(isinstance(result, CownoseError) for result in results):
            raise SomeFailedError(results)
        return results


async def _map(call: Callable[[Input], Awaitable[Any]], inputs: list[Input], concurrency: int) -> list[Any]:
    results: list[Any] = [None] * len(inputs)
    pending = enumerate(inputs)

    async def work() -> None:
        for index, item in pending:
            try:
                results[index] = await call(item)
            except (APIError, OutputError) as error:
                results[index] = error.with_traceback(None)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, len(inputs))):
                workers.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return results
