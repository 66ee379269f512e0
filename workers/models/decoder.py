"""The decoder that serves every family."""

from dataclasses import dataclass

from torch import Tensor

from workers.batch import Batch
from workers.models.spec import ModelSpec
from workers.models.weights import Weights
from workers.ops.interface import Activations, Attention, Ops, Packed


@dataclass(frozen=True, kw_only=True)
class _Layer:
    attention_norm: Packed
    qkv: Packed
    query_norm: Packed | None
    key_norm: Packed | None
    output: Packed
    mlp_norm: Packed
    gate_and_up: Packed
    down: Packed


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops) -> None:
        """Load the weights, in the order of their use."""
        self._spec, self._ops = spec, ops
        self._layers = [self._load_layer(weights, f"model.layers.{index}") for index in range(len(spec.windows))]
        self._norm = ops.constant(weights.tensor("model.norm.weight", spec.hidden_size))
        shape = spec.vocab_size, spec.hidden_size
        head = None if spec.ties_embeddings else ops.pack(weights.tensor("lm_head.weight", *shape))
        self._embedding = ops.pack(weights.tensor("model.embed_tokens.weight", *shape))
        self._head = self._embedding if head is None else head
        self._attention: list[Attention] = []

    @property
    def caches(self) -> list[Tensor]:
        return [attention.cache for attention in self._attention]

    def allocate_cache(self, num_blocks: int, max_model_len: int) -> None:
        spec, ops = self._spec, self._ops
        rotation = ops.constant(spec.rotation(max_model_len))
        self._attention = [
            Attention(
                num_heads=spec.num_heads,
                num_kv_heads=spec.num_kv_heads,
                head_dim=spec.head_dim,
                scale=spec.head_dim**-0.5,
                window=window,
                rotation=rotation,
                query_norm=layer.query_norm,
                key_norm=layer.key_norm,
                norm_eps=spec.norm_eps,
                cache=ops.kv_cache(num_blocks, spec.num_kv_heads, spec.head_dim),
            )
            for layer, window in zip(self._layers, spec.windows, strict=True)
        ]

    def forward(self, batch: Batch) -> Activations:
        """The logits of the batch's outputs."""
        ops, eps, tokens = self._ops, self._spec.norm_eps, batch.inputs
        x = ops.embed(self._embedding, batch)
        for layer, attention in zip(self._layers, self._attention, strict=True):
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm, eps), layer.qkv)
            queries = ops.rotate_and_store(qkv, attention, batch)
            if layer is self._layers[-1]:  # All that other tokens leave behind is in the cache by now.
                x, queries, tokens = ops.select_outputs(x, batch), ops.select_outputs(queries, batch), batch.outputs
            x = ops.linear(ops.attend(queries, attention, batch, tokens), layer.output, add_to=x)
            x = ops.linear(
                ops.gated_linear(ops.rms_norm(x, layer.mlp_norm, eps), layer.gate_and_up), layer.down, add_to=x
            )
        return ops.linear(ops.rms_norm(x, self._norm, eps), self._head)

    def _load_layer(self, weights: Weights, prefix: str) -> _Layer:
        spec, ops = self._spec, self._ops
        hidden, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}

        def norm(name: str, size: int) -> Packed:
            return ops.constant(weights.tensor(f"{name}.weight", size))

        has_norms = spec.family.norms_queries_and_keys
        return _Layer(
            attention_norm=norm(f"{prefix}.input_layernorm", hidden),
            qkv=ops.pack(*weights.linear(qkv, hidden)),
            query_norm=norm(f"{attention}.q_norm", spec.head_dim) if has_norms else None,
            key_norm=norm(f"{attention}.k_norm", spec.head_dim) if has_norms else None,
            output=ops.pack(*weights.linear({f"{attention}.o_proj": hidden}, queries)),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm", hidden),
            gate_and_up=ops.pack_gated(*weights.linear({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden)),
            down=ops.pack(*weights.linear({f"{mlp}.down_proj": hidden}, inner)),
        )
