"""Turns a prompt's vectors into one, as the model's sentence-transformers files or its classifier say."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine_core.errors import StartupError
from engine_core.messages import Task
from workers.models.checkpoint import Checkpoint
from workers.models.weights import Weights

_MODES = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "lasttoken"}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"Tanh": torch.tanh, "Identity": torch.clone}


@dataclass(frozen=True)
class PoolingSpec:
    task: Task
    mode: str
    max_length: int | None = None
    modules: tuple[tuple[str, Path], ...] = ()
    """The kind and the folder of each step after pooling."""


def read_pooling(folder: Path, architecture: str, *, is_encoder: bool) -> PoolingSpec | None:
    """None for a model that generates."""
    if is_encoder and architecture.endswith("ForSequenceClassification"):
        return PoolingSpec("score", "cls")
    modules = [
        (each["type"].rpartition(".")[2], folder / each["path"]) for each in _read(folder / "modules.json") or []
    ]
    if len(modules) > 1:
        if (kinds := [kind for kind, _ in modules])[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {
            "Dense",
            "Normalize",
        }:
            raise StartupError(f"A sentence-transformers model made of {', '.join(kinds)} is not supported.")
        max_length = _read(folder / "sentence_bert_config.json").get("max_seq_length")
        max_length = max_length or _read(folder / "tokenizer_config.json").get("model_max_length")
        return PoolingSpec("embed", _mode(_read(modules[1][1] / "config.json")), max_length, tuple(modules[2:]))
    if is_encoder and architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining")):
        return PoolingSpec("embed", "mean")
    if not is_encoder and architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        return None
    if architecture.endswith("Model"):
        return PoolingSpec("embed", "lasttoken")
    raise StartupError(f"The architecture {architecture} is not supported.")


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _mode(fields: dict[str, Any]) -> str:
    flags = [name.removeprefix("pooling_mode_") for name, value in fields.items() if "pooling_mode_" in name and value]
    mode = str(fields.get("pooling_mode") or "+".join(_MODES.get(flag, flag) for flag in flags))
    if mode not in _MODES.values():
        raise StartupError(f"The pooling mode {mode} is not supported; these are: {', '.join(_MODES.values())}.")
    return mode


class Pooler:
    def __init__(self, spec: PoolingSpec, weights: Weights, config: Any) -> None:
        self._mode = spec.mode
        self._steps: list[Callable[[Tensor], Tensor]] = []
        if spec.task == "score":
            hidden, is_bert = config.hidden_size, config.model_type == "bert"
            dense, classifier = (
                ("bert.pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
            )
            self._steps = [
                _dense(weights, dense, hidden, hidden),
                torch.tanh,
                _dense(weights, classifier, config.num_labels, hidden),
            ]
        for kind, folder in spec.modules:
            if kind == "Normalize":
                self._steps.append(partial(functional.normalize, dim=0))
                continue
            fields = _read(folder / "config.json")
            if (activation := fields["activation_function"].rpartition(".")[2]) not in _ACTIVATIONS:
                raise StartupError(f"The activation {activation} in {folder.name} is not supported.")
            dense_step = _dense(Checkpoint(folder), "linear", fields["out_features"], fields["in_features"])
            self._steps += [dense_step, _ACTIVATIONS[activation]]

    def positions(self, start: int, stop: int, length: int) -> range:
        """Those from `start` to `stop` whose vectors count, in a prompt of this length."""
        first, last = {"cls": (0, 0), "mean": (0, length - 1), "lasttoken": (length - 1, length - 1)}[self._mode]
        return range(max(first, start), min(last + 1, stop))

    def finish(self, total: Tensor, length: int) -> bytes:
        """`total` is the sum of the vectors that count."""
        vector = total.cpu() / len(self.positions(0, length, length))
        for step in self._steps:
            vector = step(vector)
        return vector.numpy().astype("<f4").tobytes()


def _dense(weights: Weights, name: str, num_outputs: int, num_inputs: int) -> Callable[[Tensor], Tensor]:
    weight = weights.tensor(f"{name}.weight", num_outputs, num_inputs).float().cpu()
    bias = weights.bias(name, num_outputs).float().cpu() if f"{name}.bias" in weights else None
    return partial(functional.linear, weight=weight, bias=bias)
