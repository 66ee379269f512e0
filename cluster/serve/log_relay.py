"""Copies replicas' warnings and errors to the console, in place of Ray's log monitor, which is a busy process."""

import re
import sys
from pathlib import Path

_REPLICA_HEADER = re.compile(rb"^:actor_name:ServeReplica:.*\n", re.MULTILINE)
_HEADER_BYTES = 4096
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class LogRelay:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}

    def relay(self) -> None:
        """Print the whole lines that replicas have written to their standard error since the last call."""
        for path in self._folder.glob("worker-*.err"):
            with path.open("rb") as file:
                if path not in self._offsets:
                    if not (header := _REPLICA_HEADER.search(file.read(_HEADER_BYTES))):
                        continue
                    self._offsets[path] = header.end()
                file.seek(self._offsets[path])
                text, newline, _ = file.read().rpartition(b"\n")
            if newline:
                self._offsets[path] += len(text) + 1
                print(_CONTROL_CHARACTERS.sub("?", text.decode(errors="replace")), file=sys.stderr)
