"""Reads the JSON files in a model's folder."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from engine_core.errors import StartupError

T = TypeVar("T")


def read_json(path: Path, type_: type[T]) -> T:
    """A file that is missing gives the type's defaults."""
    try:
        # Unlike msgspec, `json` takes a byte order mark, and the `Infinity` that some configs hold.
        return msgspec.convert(json.loads(path.read_bytes()), type_) if path.exists() else type_()
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from None
