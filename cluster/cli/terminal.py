"""Keeps text from models, servers and files from acting on the terminal, and ends a command with one line."""

import re
import sys
from typing import NoReturn

import typer

SOME_FAILED = 3
"""The exit status of a command that ran to its end, with requests that failed."""
INTERRUPTED = 130

# C0 but for tab and line feed; DEL and C1; the marks that reorder text; and surrogates, which cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With control characters spelled out. It works on each alone, so a stream may be cut anywhere."""
    return _UNSAFE.sub(lambda found: "" if found[0] == "\r" else ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def say(message: str) -> None:
    print(f"cownose: {one_line(message)}", file=sys.stderr)


def fail(message: str, status: int = 1) -> NoReturn:
    say(message)
    raise typer.Exit(status) from None
