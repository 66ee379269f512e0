"""Reads a file of requests in OpenAI's batch format, a line at a time."""

import codecs
import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import IO, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

ID_PREFIX = "batch_req_"
MAX_LINE_BYTES = 32 * 2**20

_PATH = re.compile(r"(?!/admin/)(/[A-Za-z0-9_-]+)+")
"""Nothing that could lead to another host, which would be sent the API key, or change the server."""


class BatchError(Exception):
    """The batch cannot start or go on. No line is to blame, so none gets a record."""


class Line(NamedTuple):
    number: int
    content: bytes

    @property
    def id(self) -> str:
        """The id of its record. It depends on the content, which is how an output is tied to its input."""
        return ID_PREFIX + blake2b(b"%d %b" % self, digest_size=12).hexdigest()


class Problem(Struct):
    code: str
    message: str


class Item(NamedTuple):
    """A request to send, unless there is a `problem`."""

    line: Line
    custom_id: str | None
    path: str = ""
    body: bytes = b""
    problem: Problem | None = None


class _Named(Struct):
    custom_id: str


class _Options(Struct):
    stream: bool | None = None


class _Checked(Struct):
    url: str
    body: _Options
    method: Literal["POST"] = "POST"


class _Body(Struct):
    body: Raw


class BatchInput:
    """Each pass starts from the first line."""

    def __init__(self, file: IO[bytes]) -> None:
        # Latin-1 maps bytes to characters one to one, so this only finds the line ends: LF, CRLF or CR.
        self._text = io.TextIOWrapper(file, "latin-1")

    def lines(self) -> Iterator[Line]:
        """Those that are not blank. One over the limit is cut short, at a length that is still over it."""
        self._text.seek(0)
        for number, text in enumerate(iter(lambda: self._text.readline(MAX_LINE_BYTES + 1), ""), 1):
            content = text.encode("latin-1")
            if len(content) > MAX_LINE_BYTES and not text.endswith("\n"):
                while text and not text.endswith("\n"):
                    text = self._text.readline(2**20)
                yield Line(number, content)
            elif content := content.removeprefix(codecs.BOM_UTF8).strip():  # Joined files have a BOM at each seam.
                yield Line(number, content)

    def items(self) -> Iterator[Item]:
        first_lines: dict[bytes, int] = {}
        for line in self.lines():
            item = _parse(line)
            if item.custom_id is not None:
                key = blake2b(item.custom_id.encode(), digest_size=12).digest()
                if (first := first_lines.setdefault(key, line.number)) != line.number:
                    item = _bad(line, item.custom_id, "duplicate_custom_id", f"Line {first} has the same `custom_id`.")
            yield item


@contextmanager
def open_input(path: Path) -> Iterator[BatchInput]:
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        if cause := _wrong_format(file.read(64)):
            raise BatchError(f"{path} is {cause}. A batch is UTF-8 text with one JSON object on each line.")
        yield BatchInput(file)


def _wrong_format(start: bytes) -> str | None:
    if start.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd")):
        return "compressed"
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "saved as UTF-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start[:2]:
        return "saved as UTF-16"
    if re.match(rb"\s*\[\s*\{", start.removeprefix(codecs.BOM_UTF8)):
        return "one JSON array"
    return None


def _parse(line: Line) -> Item:
    if len(line.content) > MAX_LINE_BYTES:
        return _bad(line, None, "request_too_large", f"It is over the limit of {MAX_LINE_BYTES // 2**20} MiB.")
    custom_id = None
    try:
        line.content.decode()  # msgspec does not check the strings that it skips.
        custom_id = msgspec.json.decode(line.content, type=_Named).custom_id
        request = msgspec.json.decode(line.content, type=_Checked)
    except UnicodeDecodeError as error:
        return _bad(line, None, "invalid_encoding", f"Byte {error.start + 1} is not valid UTF-8.")
    except msgspec.ValidationError as error:
        return _bad(line, custom_id, "invalid_request", f"{error}.")
    except (msgspec.DecodeError, RecursionError) as error:
        return _bad(line, None, "invalid_json", f"{error}.")
    if not _PATH.fullmatch(request.url):
        return _bad(line, custom_id, "invalid_url", "`url` must be a path of the API, such as /v1/chat/completions.")
    if request.body.stream:
        return _bad(line, custom_id, "invalid_request", "A request in a batch cannot have `stream` set.")
    return Item(line, custom_id, request.url, bytes(msgspec.json.decode(line.content, type=_Body).body))


def _bad(line: Line, custom_id: str | None, code: str, message: str) -> Item:
    return Item(line, custom_id, problem=Problem(code, message))
