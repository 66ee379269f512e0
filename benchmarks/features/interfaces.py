"""The same work through each way in."""

import asyncio
import json
import subprocess
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.features.harness import Bench, fresh_salt, per_second, post, rate, serve
from cluster.offline import LLM
from cownose import AsyncClient
from tests.e2e.servers import BIN, KEY, MODEL, Server

_LENGTH = 64


def dialects_and_clients(bench: Bench) -> None:
    with serve("--no-speculation") as server, closing(LLM(MODEL, speculation=False)) as llm:
        for count in (1, 32):
            http = partial(_http, server, count)
            usage = {"stream": True, "stream_options": {"include_usage": True}}
            cases = {
                "chat, streamed": partial(http, "/v1/chat/completions", "messages", max_tokens=_LENGTH, **usage),
                "chat, whole": partial(http, "/v1/chat/completions", "messages", max_tokens=_LENGTH),
                "messages, streamed": partial(http, "/v1/messages", "messages", max_tokens=_LENGTH, stream=True),
                "responses, streamed": partial(http, "/v1/responses", "input", max_output_tokens=_LENGTH, stream=True),
                "SDK, streamed": partial(per_second, lambda count=count: asyncio.run(_sdk(server, count))),
                "offline": partial(per_second, partial(_offline, llm, count)),
                "cownose batch --url, with its start": partial(per_second, partial(_batch, server, count)),
            }
            bench.compare(f"Interfaces, {count} requests at once: output tokens/s", cases)


def _conversations(count: int) -> list[Any]:
    salt = fresh_salt()
    return [
        [{"role": "user", "content": f"Tell me a long story, number {salt}-{i}, about a ray."}] for i in range(count)
    ]


def _http(server: Server, count: int, path: str, field: str, **fields: Any) -> float:
    posts = [post(path, model=MODEL, temperature=0, **{field: each}, **fields) for each in _conversations(count)]
    return rate(server, posts, count)


async def _sdk(server: Server, count: int) -> int:
    async def stream(messages: Any) -> int:
        async with client.stream_chat(messages, max_tokens=_LENGTH, temperature=0) as events:
            return (await events.final()).usage.completion_tokens

    async with AsyncClient(server.url, api_key=KEY) as client:
        return sum(await asyncio.gather(*map(stream, _conversations(count))))


def _offline(llm: LLM, count: int) -> int:
    answers = llm.chat_many(_conversations(count), max_tokens=_LENGTH, temperature=0)
    return sum(answer.usage.completion_tokens for answer in answers)


def _batch(server: Server, count: int) -> int:
    bodies = [{"messages": each, "max_tokens": _LENGTH, "temperature": 0} for each in _conversations(count)]
    lines = [
        {"custom_id": str(i), "method": "POST", "url": "/v1/chat/completions", "body": b} for i, b in enumerate(bodies)
    ]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text("\n".join(map(json.dumps, lines)))
        command = [BIN / "cownose", "batch", source, "-o", target, "--url", server.url, "--api-key", KEY]
        subprocess.run(command, check=True, capture_output=True)
        records = map(json.loads, target.read_text().splitlines())
        return sum(record["response"]["body"]["usage"]["completion_tokens"] for record in records)
