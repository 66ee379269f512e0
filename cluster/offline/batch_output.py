"""A batch's output file. It is also the only record of progress: a line is done when its record is whole."""

import codecs
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Raw, Struct

from cluster.offline.batch_input import ID_PREFIX, BatchError, BatchInput, Item, Problem

_RECORD_START = b'{"id":"' + ID_PREFIX.encode()


class Response(Struct):
    status_code: int
    request_id: str
    body: Raw


class _Record(Struct):
    id: str
    custom_id: str | None
    line: int
    response: Response | None
    error: Problem | None


class _Answer(Struct):
    model: Any = None


class BatchOutput:
    """Construction only reads, so a file that is refused stays as it was."""

    def __init__(self, path: Path, file: IO[bytes], source: BatchInput, *, retry_failed: bool) -> None:
        self.num_lines = self.num_done = self.num_failed = 0
        self.models: set[str] = set()
        """Those that gave the answers which were there already."""
        self._path, self._file = path, file
        self._whole_bytes = 0
        self._kept: dict[int, str] = {}
        """The id of each earlier record, by its line."""
        for _, record in self._records():
            if not (record.error and retry_failed):
                self._keep(record)
        num_matched = 0
        for line in source.lines():
            self.num_lines += 1
            num_matched += line.number in self._kept and self._kept[line.number] == line.id
        if num_matched < self.num_done:
            raise BatchError(
                f"{path} is the output of another input, or of lines that have changed. "
                "Choose another output, or, if only failed lines have changed, add --retry-failed."
            )

    def has(self, item: Item) -> bool:
        return item.line.number in self._kept

    def write(self, item: Item, response: Response | None, problem: Problem | None) -> None:
        if problem:
            problem = Problem(problem.code, f"Line {item.line.number}: {problem.message}")
        record = _Record(item.line.id, item.custom_id, item.line.number, response, problem)
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()
        self.num_done += 1
        self.num_failed += problem is not None

    def drop_torn_record(self) -> None:
        self._file.truncate(self._whole_bytes)

    def drop_failed_records(self, stack: ExitStack) -> None:
        """By renaming a copy, so that an interruption leaves one whole file or the other."""
        target = self._path.resolve()
        descriptor, name = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
        stack.callback(Path(name).unlink, missing_ok=True)
        copy = stack.enter_context(open(descriptor, "a+b"))  # noqa: SIM115
        fcntl.flock(copy, fcntl.LOCK_EX)
        copy.writelines(text for text, record in self._records() if not record.error)
        copy.flush()
        os.fsync(copy)
        shutil.copymode(target, name)
        os.replace(name, target)
        self._file = copy

    def _keep(self, record: _Record) -> None:
        self._kept[record.line] = record.id
        self.num_done += 1
        self.num_failed += record.error is not None
        if record.response and not record.error and bytes(record.response.body).startswith(b"{"):
            model = msgspec.json.decode(record.response.body, type=_Answer).model
            self.models.update([model] if isinstance(model, str) else [])

    def _records(self) -> Iterator[tuple[bytes, _Record]]:
        self._file.seek(0)
        self._whole_bytes = 0
        for number, raw in enumerate(self._file, 1):
            text = raw.removeprefix(codecs.BOM_UTF8)
            if not text.endswith(b"\n") and _RECORD_START.startswith(text[: len(_RECORD_START)]):
                return  # A write was cut short.
            self._whole_bytes += len(raw)
            if text.isspace():
                continue
            try:
                record = msgspec.json.decode(text, type=_Record)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                record = None
            if record is None or not text.endswith(b"\n"):
                raise BatchError(f"{self._path} exists, and its line {number} is not a record of a batch.")
            yield text, record


@contextmanager
def open_output(path: Path, source: BatchInput, models: set[str], *, retry_failed: bool) -> Iterator[BatchOutput]:
    """Make the file, or resume it, if all its answers came from `models`."""
    if path.exists() and not path.is_file():
        raise BatchError(f"The output {path} must be a regular file.")
    with ExitStack() as stack:
        file = stack.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"Another batch is writing to {path}.") from None
        output = BatchOutput(path, file, source, retry_failed=retry_failed)
        if others := output.models - models:
            raise BatchError(f"{path} has answers from {min(others)}, which is not served now. Choose another output.")
        if retry_failed:
            output.drop_failed_records(stack)
        else:
            output.drop_torn_record()
        yield output
