"""Reads what a model's config files say about generating."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from cluster.config import GenerationDefaults
from cownose.sampling import TokenId
from engine_core.errors import StartupError

T = TypeVar("T")


class _Config(msgspec.Struct):
    eos_token_id: TokenId | list[TokenId] | None = None


class _GenerationConfig(GenerationDefaults, frozen=True, forbid_unknown_fields=False):
    do_sample: bool | None = None


def read_eos_token_ids(folder: Path) -> set[int]:
    ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        given = _read(folder / name, _Config).eos_token_id
        ids.update([given] if isinstance(given, int) else given or [])
    return ids


def read_defaults(folder: Path, operator: GenerationDefaults) -> GenerationDefaults:
    """The operator's defaults, and the model's where the operator gave none."""
    config = _read(folder / "generation_config.json", _GenerationConfig)
    model = {name: getattr(config, name) for name in GenerationDefaults.__struct_fields__}
    if config.do_sample is False:
        model["temperature"] = 0.0
    return GenerationDefaults(**model | msgspec.to_builtins(operator))


def _read(path: Path, type_: type[T]) -> T:
    try:
        # Unlike msgspec, `json` takes a byte order mark, and the `Infinity` that some configs hold.
        return msgspec.convert(json.loads(path.read_bytes()) if path.exists() else {}, type_)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from None
