"""Encoders, in which each token sees its whole sequence: BERT for text, and the stack that a vision tower shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from engine_core.errors import StartupError
from workers.batch import Batch
from workers.models.decoder_spec import NO_ROPE
from workers.models.model import CacheKind, nonlinearity
from workers.models.weights import Weights
from workers.ops.interface import Activations, Attention, Ops, Packed

ENCODER_FAMILIES = ("bert", "roberta", "xlm-roberta")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The names of a layer's parts, and where its norms go."""

    qkv: tuple[str, str, str]
    output: str
    up: str
    down: str
    norms: tuple[str, str]
    norms_first: bool


_BERT = Layout(
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    output="attention.output.dense",
    up="intermediate.dense",
    down="output.dense",
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
    norms_first=False,
)


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    config: Any
    vocab_size: int
    first_position: int
    """The row of the position table at which a sequence starts."""
    max_positions: int


def describe_encoder(config: Any) -> EncoderSpec:
    kind = getattr(config, "position_embedding_type", "absolute")
    if kind != "absolute" or config.is_decoder:
        raise StartupError(
            f"A {config.model_type} {'decoder' if config.is_decoder else f'with {kind}'} is not supported."
        )
    nonlinearity(config.hidden_act)
    first = 0 if config.model_type == "bert" else config.pad_token_id + 1
    return EncoderSpec(
        config=config,
        vocab_size=config.vocab_size,
        first_position=first,
        max_positions=config.max_position_embeddings - first,
    )


class EncoderStack:
    """Nothing outlasts a step, so all its layers write over one cache."""

    _attention: Attention

    def __init__(self, config: Any, weights: Weights, ops: Ops, prefix: str, layout: Layout) -> None:
        self._config, self._weights, self._ops, self._layout = config, weights, ops, layout
        self._kind = nonlinearity(config.hidden_act)
        self._layers = [self._load_layer(f"{prefix}.{index}.") for index in range(config.num_hidden_layers)]
        self._heads, self._head_dim = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        self.block_bytes = ops.kv_cache(1, self._heads, self._head_dim).nbytes

    def load_norm(self, name: str) -> Callable[[Activations], Activations]:
        ops, config = self._ops, self._config
        weight, bias = (
            ops.constant(self._weights.tensor(f"{name}.{part}", config.hidden_size)) for part in ("weight", "bias")
        )
        return lambda x: ops.layer_norm(x, weight, bias, config.layer_norm_eps)

    def allocate_cache(self, num_blocks: int, max_length: int) -> Tensor:
        heads, size = self._heads, self._head_dim
        self._attention = plain_attention(self._ops, (heads, heads, size), size**-0.5, None, num_blocks, max_length)
        return self._attention.cache

    def forward(self, x: Activations, batch: Batch) -> Activations:
        ops, attention, norms_first = self._ops, self._attention, self._layout.norms_first
        for (qkv, output, up, down), (first_norm, second_norm) in self._layers:
            queries = ops.rotate_and_store(ops.linear(first_norm(x) if norms_first else x, qkv), attention, batch)
            x = ops.linear(ops.attend(queries, attention, batch, batch.ends), output, add_to=x)
            x = x if norms_first else first_norm(x)
            x = ops.linear(ops.activated_linear(second_norm(x) if norms_first else x, up, self._kind), down, add_to=x)
            x = x if norms_first else second_norm(x)
        return x

    def _load_layer(self, prefix: str) -> tuple[list[Packed], list[Callable[[Activations], Activations]]]:
        layout, hidden, inner = self._layout, self._config.hidden_size, self._config.intermediate_size
        shapes = [(layout.qkv, hidden, hidden), ([layout.output], hidden, hidden)]
        shapes += [([layout.up], inner, hidden), ([layout.down], hidden, inner)]
        matrices = [
            self._ops.pack(*self._weights.linear({prefix + name: num_outputs for name in names}, num_inputs))
            for names, num_outputs, num_inputs in shapes
        ]
        return matrices, [self.load_norm(prefix + name) for name in layout.norms]


def plain_attention(
    ops: Ops, shape: tuple[int, int, int], scale: float, window: int | None, num_blocks: int, max_length: int
) -> Attention:
    """With no rotation and no norms. `shape` is the heads, the KV heads and their size."""
    num_heads, num_kv_heads, head_dim = shape
    return Attention(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        scale=scale,
        window=window,
        rotation=ops.constant(NO_ROPE.table(max_length, head_dim)),
        query_norm=None,
        key_norm=None,
        norm_eps=0.0,
        cache=ops.kv_cache(num_blocks, num_kv_heads, head_dim),
    )


class TextEncoder:
    sites = ()

    def __init__(self, spec: EncoderSpec, weights: Weights, ops: Ops) -> None:
        config, self._ops = spec.config, ops
        prefix = weights.find_prefix(["", "bert.", "roberta."], "embeddings.word_embeddings.weight")

        def table(name: str, size: int) -> Tensor:
            return weights.tensor(f"{prefix}embeddings.{name}_embeddings.weight", size, config.hidden_size)

        self._words = ops.pack(table("word", spec.vocab_size))
        self._positions = ops.constant(table("position", config.max_position_embeddings)[spec.first_position :])
        self._segments = ops.constant(
            table("token_type", config.type_vocab_size)[[0, min(1, config.type_vocab_size - 1)]]
        )
        self._stack = EncoderStack(config, weights, ops, f"{prefix}encoder.layer", _BERT)
        self._norm = self._stack.load_norm(f"{prefix}embeddings.LayerNorm")
        self.block_bytes: Mapping[CacheKind, int] = {None: self._stack.block_bytes}

    def allocate_cache(self, num_blocks: Mapping[CacheKind, int], max_model_len: int) -> list[Tensor]:
        return [self._stack.allocate_cache(num_blocks[None], max_model_len)]

    def capture(self, batch: Batch) -> Callable[[], Tensor]:
        return self._ops.capture(self._forward, batch)

    def _forward(self, batch: Batch) -> Activations:
        ops = self._ops
        x = ops.look_up(self._positions, batch.inputs.positions, batch, add_to=ops.embed(self._words, batch))
        x = self._norm(ops.look_up(self._segments, batch.segments, batch, add_to=x))
        return ops.select_outputs(self._stack.forward(x, batch), batch)
