"""Runs a command on a pseudo-terminal of its own."""

import os
import pty
import select
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def terminal(*arguments):
    """Yield the process, and a function that types keys and then waits for text."""
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", sys.executable, "-c", "from cluster.cli import main; main()", *arguments]
    process = subprocess.Popen(
        command,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
    )
    os.close(theirs)

    def type_(keys, expected):
        os.write(ours, keys)
        seen = b""
        while expected not in seen:
            assert select.select([ours], [], [], 30)[0], seen
            seen += os.read(ours, 4096)

    try:
        yield process, type_
    finally:
        process.kill()
        process.wait()
        os.close(ours)
