"""Sends one request over HTTP and times its answer, in OpenAI's or Anthropic's dialects, streamed or not."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import aiohttp
import msgspec
from msgspec import Struct

from cluster.bench.load import Outcome


class Post(NamedTuple):
    path: str
    body: bytes


class _Cached(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Cached | None = None
    cache_read_input_tokens: int | None = None


class _Delta(Struct):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Whole(Struct):
    usage: _Usage | None = None


class _Event(Struct):
    """The fields that matter here, of any dialect's event or whole answer."""

    type: str = ""
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    message: _Whole | str | None = None
    response: _Whole | None = None
    error: Any = None

    @property
    def has_output(self) -> bool:
        """An event that only names the role comes before any token is computed, and must not count as the first."""
        for choice in self.choices or ():
            delta = choice.delta
            if choice.text or (delta and (delta.content or delta.reasoning or delta.reasoning_content)):
                return True
            if delta and delta.tool_calls:
                return True
        return self.type == "content_block_delta" or self.type.endswith(".delta")

    @property
    def is_last(self) -> bool:
        is_end = self.type in ("message_stop", "response.completed", "response.incomplete")
        return is_end or any(choice.finish_reason for choice in self.choices or ())


_decode = msgspec.json.Decoder(_Event).decode


@asynccontextmanager
async def http_sender(
    url: str, api_key: str | None = None, timeout: float = 600
) -> AsyncIterator[Callable[[Post], Awaitable[Outcome]]]:
    """A `send` for `drive`. It uses aiohttp, which costs a fraction of what httpx does for each chunk."""
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {api_key}"} if api_key else {})
    # A connection is not reused: the server may close an idle one just as a request is sent on it.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    limit = aiohttp.ClientTimeout(total=timeout)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=limit) as session:
        yield partial(_send, session, url)


async def _send(session: aiohttp.ClientSession, url: str, post: Post) -> Outcome:
    try:
        async with session.post(url + post.path, data=post.body, allow_redirects=False) as response:
            if response.status != 200:
                return Outcome(error=f"HTTP {response.status}: {_error_text(await response.read())}")
            if response.content_type == "text/event-stream":
                # While tokens flow, the only work is to note when they came.
                return read_stream([(perf_counter(), data) async for data in response.content.iter_any()])
            outcome = Outcome()
            _count(outcome, _decode(await response.read()))
            return outcome
    except TimeoutError:
        return Outcome(error="The request timed out.")
    except aiohttp.ClientError as error:
        return Outcome(error=str(error) or type(error).__name__)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return Outcome(error=f"The answer makes no sense: {error}")


def read_stream(reads: list[tuple[float, bytes]]) -> Outcome:
    """From the bytes of an event stream, each piece with the time at which it came."""
    outcome, ended_at = Outcome(), None
    for time, frame in _frames(reads):
        event = _decode(frame)
        if event.error or event.type in ("error", "response.failed"):
            return Outcome(error=f"In the stream: {_error_text(frame)}")
        if event.has_output:
            outcome.token_times.append(time)
        if event.is_last:
            ended_at = time
        _count(outcome, event)
    if ended_at is None:
        return Outcome(error="The stream ended early.")
    outcome.output_tokens = outcome.output_tokens or len(outcome.token_times)
    outcome.token_times = outcome.token_times or [ended_at]  # Its tokens had no text.
    return outcome


def _frames(reads: list[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    unfinished = b""
    for time, data in reads:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (frame := line[5:].strip()) not in (b"", b"[DONE]"):
                yield time, frame


def _count(outcome: Outcome, event: _Event) -> None:
    whole = event.message if isinstance(event.message, _Whole) else event.response or event
    if usage := whole.usage:
        details = usage.prompt_tokens_details or usage.input_tokens_details or _Cached()
        # Anthropic's input tokens leave out the cached ones.
        prompt_tokens = usage.prompt_tokens or (usage.input_tokens or 0) + (usage.cache_read_input_tokens or 0)
        outcome.prompt_tokens = prompt_tokens or outcome.prompt_tokens
        outcome.cached_tokens = details.cached_tokens or usage.cache_read_input_tokens or outcome.cached_tokens
        outcome.output_tokens = usage.completion_tokens or usage.output_tokens or outcome.output_tokens


def _error_text(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:300]
    except (msgspec.DecodeError, UnicodeDecodeError, LookupError, TypeError):
        return body[:300].decode(errors="replace")
