"""Decides whether a decoder that we have no description of can run as `transformers` wrote it, on our attention."""

from dataclasses import dataclass
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from engine_core.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class ForeignSpec:
    architecture: str
    vocab_size: int
    max_positions: int


def describe_foreign(config: Any, architecture: str) -> ForeignSpec:
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_class is None or config.is_encoder_decoder or not model_class.is_backend_compatible():
        raise StartupError(
            f"The architecture {architecture} is not supported: it does not use transformers' attention interface."
        )
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise StartupError(
            f"The architecture {architecture} is not supported: it has {', '.join(sorted(others))} layers."
        )
    rope = getattr(text, "rope_parameters", None) or {}
    # Past its first length, "longrope" turns every key anew, and so would depend on the rest of the batch.
    is_switched = rope.get("rope_type") == "longrope"
    max_positions = rope["original_max_position_embeddings"] if is_switched else text.max_position_embeddings
    return ForeignSpec(architecture=architecture, vocab_size=text.vocab_size, max_positions=max_positions)
