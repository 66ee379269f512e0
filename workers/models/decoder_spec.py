"""Describes each family as a configuration of the one decoder."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine_core.errors import StartupError
from workers.models.model import nonlinearity
from workers.ops.interface import Nonlinearity


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a family departs from Llama, where its config and the names of its weights do not say."""

    has_sliding_window: bool = False
    norms_queries_and_keys: bool = False
    norm_offset: float = 0.0
    """Added to each norm's stored weight."""
    norms_branches: bool = False
    """Attention and the MLP are each followed by a norm too."""
    scales_embeddings: bool = False
    gates_attention: bool = False
    expert_names: tuple[str, str, str, str] | None = None
    """The block's, and then each expert's gate, up and down."""


FAMILIES = {
    "llama": Family(),
    "mistral": Family(has_sliding_window=True),
    "mixtral": Family(has_sliding_window=True, expert_names=("block_sparse_moe", "w1", "w3", "w2")),
    "qwen2": Family(has_sliding_window=True),
    "qwen3": Family(has_sliding_window=True, norms_queries_and_keys=True),
    "qwen3_moe": Family(
        has_sliding_window=True, norms_queries_and_keys=True, expert_names=("mlp", "gate_proj", "up_proj", "down_proj")
    ),
    "qwen3_5_text": Family(norms_queries_and_keys=True, norm_offset=1.0, gates_attention=True),
    "gemma3_text": Family(
        has_sliding_window=True,
        norms_queries_and_keys=True,
        norm_offset=1.0,
        norms_branches=True,
        scales_embeddings=True,
    ),
}

# Others change their angles as a sequence grows, which would void its cached keys. Up to the trained length, which is
# as far as we go, "dynamic" does not.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")
_UNSUPPORTED_FIELDS = ("final_logit_softcapping", "use_bidirectional_attention")


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    """There may be fewer than half a head's worth."""
    gain: float = 1.0

    def table(self, num_positions: int, head_dim: int) -> Tensor:
        """See `Attention.rotation`. Dims that have no frequency stay as they are."""
        angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), self.frequencies)
        still = torch.zeros(num_positions, head_dim // 2 - len(self.frequencies))
        return torch.cat([angles.cos() * self.gain, still + 1, angles.sin() * self.gain, still], dim=1)


NO_ROPE = Rope(torch.empty(0))


@dataclass(frozen=True)
class AttentionSpec:
    rope: Rope
    window: int | None


@dataclass(frozen=True)
class RecurrenceSpec:
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    num_taps: int


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int
    intermediate_size: int
    renormalizes: bool


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    family: Family
    vocab_size: int
    max_positions: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    attention_scale: float
    nonlinearity: Nonlinearity
    norm_eps: float
    ties_embeddings: bool
    mixers: tuple[AttentionSpec | RecurrenceSpec, ...]
    experts: tuple[ExpertsSpec | None, ...]
    """Both have an entry for each layer."""

    def num_values(self) -> int:
        """In its matrices, taking each mixer as attention."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        inner = (each.count * each.intermediate_size if each else self.intermediate_size for each in self.experts)
        widths = len(self.mixers) * attention + 3 * sum(inner) + (1 if self.ties_embeddings else 2) * self.vocab_size
        return widths * self.hidden_size

    def doubling_context(self) -> float:
        """The context at which attention takes as many products as the matrices."""
        num_layers = sum(isinstance(mixer, AttentionSpec) and not mixer.window for mixer in self.mixers)
        return self.num_values() / (2 * self.num_heads * self.head_dim * num_layers) if num_layers else math.inf


def describe_decoder(config: Any, *, ties_embeddings: bool) -> DecoderSpec:
    family, layers = FAMILIES[config.model_type], range(config.num_hidden_layers)
    for field in _UNSUPPORTED_FIELDS:
        if getattr(config, field, None):
            raise StartupError(f"A {config.model_type} model with {field} is not supported.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" for _ in layers]
    mixers = {kind: _describe_mixer(config, family, kind, head_dim) for kind in set(kinds)}
    rope = config.rope_parameters
    is_stretched = rope.get("rope_type") == "yarn"
    stretched = rope["original_max_position_embeddings"] * (rope["factor"] or 1) if is_stretched else 0
    return DecoderSpec(
        family=family,
        vocab_size=config.vocab_size,
        max_positions=max(config.max_position_embeddings, int(stretched)),
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        attention_scale=getattr(config, "query_pre_attn_scalar", head_dim) ** -0.5,
        nonlinearity=nonlinearity(getattr(config, "hidden_activation", None) or config.hidden_act),
        norm_eps=config.rms_norm_eps,
        ties_embeddings=ties_embeddings,
        mixers=tuple(mixers[kinds[layer]] for layer in layers),
        experts=tuple(_describe_experts(config, layer) if family.expert_names else None for layer in layers),
    )


def _describe_mixer(config: Any, family: Family, kind: str, head_dim: int) -> AttentionSpec | RecurrenceSpec:
    if kind == "linear_attention":
        heads = config.linear_num_value_heads, config.linear_num_key_heads
        dims = config.linear_key_head_dim, config.linear_value_head_dim
        return RecurrenceSpec(*heads, *dims, config.linear_conv_kernel_dim)
    is_by_kind = kind in config.rope_parameters
    parameters = config.rope_parameters[kind] if is_by_kind else config.rope_parameters
    if (rope_type := parameters["rope_type"]) not in _ROPE_TYPES:
        raise StartupError(f"The RoPE scaling {rope_type} is not supported; these are: {', '.join(_ROPE_TYPES)}.")
    if rope_type == "default":
        size = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
        rope = Rope(1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size))
    else:
        rope = Rope(*ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=kind if is_by_kind else None))
    slides = family.has_sliding_window and kind == "sliding_attention"
    return AttentionSpec(rope, config.sliding_window if slides else None)


def _describe_experts(config: Any, layer: int) -> ExpertsSpec | None:
    if layer in getattr(config, "mlp_only_layers", ()) or (layer + 1) % getattr(config, "decoder_sparse_step", 1):
        return None
    if not 0 < config.num_experts_per_tok <= config.num_experts:
        raise StartupError(f"num_experts_per_tok is {config.num_experts_per_tok}, of {config.num_experts} experts.")
    size = getattr(config, "moe_intermediate_size", config.intermediate_size)
    return ExpertsSpec(config.num_experts, config.num_experts_per_tok, size, getattr(config, "norm_topk_prob", True))
