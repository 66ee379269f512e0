"""Reads what the files of sentence-transformers say about the text before the model and the vector after it."""

import math
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct, field

from cluster.model_files import read_json
from engine_core.errors import StartupError

_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": float,
    "Sigmoid": lambda logit: math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit))),
    "Tanh": math.tanh,
}


class _Module(Struct):
    type: str


class _Transformer(Struct):
    do_lower_case: bool = False


class _Options(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _ModelConfig(Struct):
    sentence_transformers: _Options = field(default_factory=_Options)
    sbert_ce_default_activation_function: str | None = None


class PoolingFiles(Struct, frozen=True):
    lowercases: bool
    prefix: str
    """Goes before each text."""
    normalizes: bool
    activation: Callable[[float], float]
    """From a cross-encoder's logit to its score."""


def read_pooling_files(folder: Path) -> PoolingFiles:
    options = read_json(folder / "config_sentence_transformers.json", _Options)
    config = read_json(folder / "config.json", _ModelConfig)
    paths = (
        options.activation_fn,
        config.sentence_transformers.activation_fn,
        config.sbert_ce_default_activation_function,
    )
    path = next(filter(None, paths), "Sigmoid")
    if not (activation := _ACTIVATIONS.get(path.rpartition(".")[2])):
        raise StartupError(f"The score's activation {path} is not supported, only {', '.join(_ACTIVATIONS)}.")
    return PoolingFiles(
        lowercases=read_json(folder / "sentence_bert_config.json", _Transformer).do_lower_case,
        prefix=(options.prompts or {}).get(options.default_prompt_name or "") or "",
        normalizes=any(each.type.endswith("Normalize") for each in read_json(folder / "modules.json", list[_Module])),
        activation=activation,
    )
