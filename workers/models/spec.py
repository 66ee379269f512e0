"""What is known of a model before its weights are read. Whatever cannot be served is refused here, by name."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from engine_core.errors import StartupError
from workers.models.decoder_spec import FAMILIES, DecoderSpec, describe_decoder
from workers.models.encoder import ENCODER_FAMILIES, EncoderSpec, describe_encoder
from workers.models.foreign_spec import ForeignSpec, describe_foreign
from workers.models.pooling import PoolingSpec, read_pooling

_COMPRESSED_FP8 = ("compressed-tensors", "float-quantized")
_WITH_TEXT_MODEL = ("gemma3", "idefics3", "qwen3_5")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    config: Any
    """`transformers`' own, for the whole model."""
    body: DecoderSpec | EncoderSpec | ForeignSpec
    pooling: PoolingSpec | None
    is_fp8: bool
    """Whether the checkpoint's matrices are."""

    @property
    def max_positions(self) -> int:
        return min(self.body.max_positions, (self.pooling and self.pooling.max_length) or self.body.max_positions)

    @property
    def takes_images(self) -> bool:
        return bool(self.config.model_type == "idefics3")


def read_spec(folder: Path) -> ModelSpec:
    try:
        return _describe(folder, dict(json.loads((folder / "config.json").read_bytes())))
    except StartupError:
        raise
    except Exception as error:  # transformers raises many kinds for a bad field.
        raise StartupError(f"Cannot read the config in {folder}: {' '.join(str(error).split())}") from error


def _describe(folder: Path, fields: dict[str, Any]) -> ModelSpec:
    model_type = fields.pop("model_type", None)
    architecture = (fields.get("architectures") or [f"{model_type}ForCausalLM"])[0]
    if model_type not in CONFIG_MAPPING:
        raise StartupError(f"The architecture {architecture} is not supported: transformers does not know it.")
    if (quantization := fields.get("quantization_config")) and not _is_fp8(quantization):
        method = quantization.get("quant_method")
        raise StartupError(f"This kind of {method} checkpoint is not supported; use an FP8 or unquantized one.")

    config = AutoConfig.for_model(model_type, **fields)
    text = config.text_config if model_type in _WITH_TEXT_MODEL else config
    is_encoder = model_type in ENCODER_FAMILIES
    pooling = read_pooling(folder, architecture, is_encoder=is_encoder)
    body: DecoderSpec | EncoderSpec | ForeignSpec
    if is_encoder:
        body = describe_encoder(config)
    elif text.model_type in FAMILIES:
        body = describe_decoder(text, ties_embeddings=config.tie_word_embeddings)
    elif pooling or quantization:
        kind = "an embedder" if pooling else "an FP8 checkpoint"
        raise StartupError(f"The architecture {architecture} is not supported as {kind}.")
    else:
        body = describe_foreign(config, architecture)
    return ModelSpec(config=config, body=body, pooling=pooling, is_fp8=bool(quantization))


def _is_fp8(quantization: dict[str, Any]) -> bool:
    method = quantization.get("quant_method")
    return method in ("fp8", "fbgemm_fp8") or (method, quantization.get("format")) == _COMPRESSED_FP8
