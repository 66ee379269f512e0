"""Reads what a model's config files say about generating."""

from pathlib import Path

import msgspec

from cluster.config import GenerationDefaults
from cluster.model_files import read_json
from cownose.sampling import TokenId


class _Config(msgspec.Struct):
    eos_token_id: TokenId | list[TokenId] | None = None
    text_config: "_Config | None" = None
    """Where a model that has more than a decoder describes that."""


class _GenerationConfig(GenerationDefaults, frozen=True, forbid_unknown_fields=False):
    do_sample: bool | None = None


def read_eos_token_ids(folder: Path) -> set[int]:
    ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        config = read_json(folder / name, _Config)
        for given in (config.eos_token_id, config.text_config.eos_token_id if config.text_config else None):
            ids.update([given] if isinstance(given, int) else given or [])
    return ids


def read_defaults(folder: Path, operator: GenerationDefaults) -> GenerationDefaults:
    """The operator's defaults, and the model's where the operator gave none."""
    config = read_json(folder / "generation_config.json", _GenerationConfig)
    model = {name: getattr(config, name) for name in GenerationDefaults.__struct_fields__}
    if config.do_sample is False:
        model["temperature"] = 0.0
    return GenerationDefaults(**model | msgspec.to_builtins(operator))
