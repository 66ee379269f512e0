"""Reads a model's config into a description of the one decoder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine_core.errors import StartupError


@dataclass(frozen=True)
class Family:
    """How a family departs from Llama, where its config and the names of its weights do not say."""

    norms_queries_and_keys: bool = False
    has_sliding_window: bool = False


FAMILIES = {
    "llama": Family(),
    "mistral": Family(has_sliding_window=True),
    "qwen2": Family(has_sliding_window=True),
    "qwen3": Family(norms_queries_and_keys=True, has_sliding_window=True),
}

# Others change their angles as a sequence grows, which would void its cached keys. Up to the trained length, which is
# as far as we go, "dynamic" does not.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")
_COMPRESSED_FP8 = ("compressed-tensors", "float-quantized")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: Family
    vocab_size: int
    max_positions: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    """For each layer."""
    norm_eps: float
    ties_embeddings: bool
    rope_frequencies: Tensor
    rope_gain: float
    is_fp8: bool
    """Whether the checkpoint's matrices are."""

    def num_values(self) -> int:
        """In its matrices."""
        widths = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim + 3 * self.intermediate_size
        return (len(self.windows) * widths + (1 if self.ties_embeddings else 2) * self.vocab_size) * self.hidden_size

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return 2 * len(self.windows) * self.num_kv_heads * self.head_dim * dtype.itemsize

    def rotation(self, num_positions: int) -> Tensor:
        """See `Attention.rotation`."""
        angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), self.rope_frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_gain


def read_spec(folder: Path) -> ModelSpec:
    config = _read_config(folder)
    family, rope = FAMILIES[config.model_type], config.rope_parameters
    if config.hidden_act != "silu":
        raise StartupError(f"The activation {config.hidden_act} is not supported; silu is.")
    if rope["rope_type"] not in _ROPE_TYPES:
        raise StartupError(
            f"The RoPE scaling {rope['rope_type']} is not supported; these are: {', '.join(_ROPE_TYPES)}."
        )

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rope["rope_type"] == "default":
        frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    stretched = rope["original_max_position_embeddings"] * (rope["factor"] or 1) if rope["rope_type"] == "yarn" else 0
    window = config.sliding_window if family.has_sliding_window else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return ModelSpec(
        family=family,
        vocab_size=config.vocab_size,
        max_positions=max(config.max_position_embeddings, int(stretched)),
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        norm_eps=config.rms_norm_eps,
        ties_embeddings=config.tie_word_embeddings,
        rope_frequencies=frequencies,
        rope_gain=gain,
        is_fp8=bool(getattr(config, "quantization_config", None)),
    )


def _is_fp8(quantization: dict[str, Any]) -> bool:
    method = quantization.get("quant_method")
    return method in ("fp8", "fbgemm_fp8") or (method, quantization.get("format")) == _COMPRESSED_FP8


def _read_config(folder: Path) -> Any:
    path = folder / "config.json"
    try:
        fields = dict(json.loads(path.read_bytes()))
        model_type, architectures = fields.pop("model_type", None), fields.get("architectures") or []
        if model_type not in FAMILIES or not all(name.endswith("ForCausalLM") for name in architectures):
            name = ", ".join(architectures) or model_type
            raise StartupError(f"The architecture {name} is not supported; these families are: {', '.join(FAMILIES)}.")
        if (quantization := fields.get("quantization_config")) and not _is_fp8(quantization):
            method = quantization.get("quant_method")
            raise StartupError(f"This kind of {method} checkpoint is not supported; use an FP8 or unquantized one.")
        return AutoConfig.for_model(model_type, **fields)
    except StartupError:
        raise
    except Exception as error:  # transformers raises many kinds for a bad field.
        raise StartupError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
