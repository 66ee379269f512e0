"""The decoder's interchangeable parts: two ways to mix tokens, and the loading of their weights."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from engine_core.trailing import RecurrentState, Window
from workers.batch import Batch, Tokens
from workers.fp8 import Fp8
from workers.models.decoder_spec import AttentionSpec, DecoderSpec, ExpertsSpec, RecurrenceSpec, Rope
from workers.models.model import CacheKind, Site
from workers.models.weights import Weights
from workers.ops.interface import Activations, Attention, Ops, Packed, Recurrence, Weight

_LARGEST_FREED_WINDOW = 2048
"""A window's own pool keeps room for a whole window in every row. Past this size, sharing the main pool wastes less."""


class Loader:
    """Names are given without the prefix that the checkpoint puts before its text model."""

    def __init__(self, spec: DecoderSpec, weights: Weights, ops: Ops) -> None:
        self.spec, self.weights, self.ops = spec, weights, ops
        prefixes = ["model.", "", "model.text_model.", "model.language_model.", "language_model.model."]
        self.prefix = weights.find_prefix(prefixes, "embed_tokens.weight")
        self.sites: list[Site] = []

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.weights.tensor(self.prefix + name, *shape)

    def norm(self, name: str, size: int, order: Tensor | None = None) -> Tensor:
        weight = self.tensor(f"{name}.weight", size).float() + self.spec.family.norm_offset
        return self.ops.constant(weight if order is None else weight[order])

    def linear(
        self, outputs: Mapping[str, int], num_inputs: int, *, is_gated: bool = False, order: Tensor | None = None
    ) -> Packed:
        weight, bias = self._read(outputs, num_inputs)
        if order is not None:
            weight, bias = _widened(weight)[order], None if bias is None else bias[order]
        matrix = (self.ops.pack_gated if is_gated else self.ops.pack)(weight, bias)
        self.sites.append(Site(matrix, outputs, num_inputs, order))
        return matrix

    def experts(self, layer: str, experts: ExpertsSpec) -> Packed:
        assert self.spec.family.expert_names
        block, gate, up, down = self.spec.family.expert_names
        hidden, inner, count = self.spec.hidden_size, experts.intermediate_size, experts.count

        def stacked(outputs: Mapping[str, int], num_inputs: int) -> Tensor:
            each = [
                {f"{layer}.{block}.experts.{i}.{name}": size for name, size in outputs.items()} for i in range(count)
            ]
            return torch.stack([_widened(self._read(names, num_inputs)[0]) for names in each])

        router = self.tensor(f"{layer}.{block}.gate.weight", count, hidden)
        matrices = stacked({gate: inner, up: inner}, hidden), stacked({down: hidden}, inner)
        return self.ops.pack_experts(router, *matrices, experts.top_k, experts.renormalizes)

    def _read(self, outputs: Mapping[str, int], num_inputs: int) -> tuple[Weight, Tensor | None]:
        return self.weights.linear({self.prefix + name: size for name, size in outputs.items()}, num_inputs)


class SelfAttention:
    _attention: Attention

    def __init__(self, loader: Loader, layer: str, mixer: AttentionSpec) -> None:
        spec, name, self._ops, self._rope = loader.spec, f"{layer}.self_attn", loader.ops, mixer.rope
        size, heads, kv_heads, is_gated = spec.head_dim, spec.num_heads, spec.num_kv_heads, spec.family.gates_attention
        outputs = {f"{name}.q_proj": (1 + is_gated) * heads * size}
        outputs |= {f"{name}.k_proj": kv_heads * size, f"{name}.v_proj": kv_heads * size}

        # Kernels turn each dim with the one half a head on. Where only some turn, dims are reordered to suit.
        turning, every = len(mixer.rope.frequencies), torch.arange(size)
        dims = torch.cat([every[:turning], every[size // 2 + turning :], every[turning : size // 2 + turning]])
        dims = dims if 2 * turning < size else every
        rows = torch.arange(sum(outputs.values())).view(-1, size)
        queries, keys, values = torch.split(rows, [(1 + is_gated) * heads, kv_heads, kv_heads])
        order = torch.cat([queries[:: 1 + is_gated, dims], keys[:, dims], values]).flatten()
        self._qkv = loader.linear(outputs, spec.hidden_size, order=None if order.equal(rows.flatten()) else order)
        self._gates = loader.linear(outputs, spec.hidden_size, order=queries[1::2].flatten()) if is_gated else None
        self.output = loader.linear({f"{name}.o_proj": spec.hidden_size}, heads * size)

        is_freed = mixer.window and mixer.window <= _LARGEST_FREED_WINDOW
        self.cache_kind = Window(mixer.window) if mixer.window and is_freed else None
        has_norms = spec.family.norms_queries_and_keys
        self._new_cache = partial(self._ops.kv_cache, num_kv_heads=kv_heads, head_dim=size)
        self.block_bytes = self._new_cache(1).nbytes
        self._describe = partial(
            Attention,
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=size,
            scale=spec.attention_scale,
            window=mixer.window,
            query_norm=loader.norm(f"{name}.q_norm", size, dims) if has_norms else None,
            key_norm=loader.norm(f"{name}.k_norm", size, dims) if has_norms else None,
            norm_eps=spec.norm_eps,
            cache_kind=self.cache_kind,
        )

    def allocate_cache(self, num_blocks: int, rotation: Callable[[Rope], Tensor]) -> Tensor:
        self._attention = self._describe(rotation=rotation(self._rope), cache=self._new_cache(num_blocks))
        return self._attention.cache

    def mix(self, x: Activations, batch: Batch, tokens: Tokens) -> Activations:
        """`x` is for the inputs, and the result for `tokens`."""
        ops = self._ops
        queries = ops.rotate_and_store(ops.linear(x, self._qkv, tokens=batch.inputs), self._attention, batch)
        mixed = ops.attend(only(ops, queries, batch, tokens), self._attention, batch, tokens)
        if self._gates is None:
            return mixed
        return ops.gate(mixed, ops.linear(only(ops, x, batch, tokens), self._gates, tokens=tokens))


class LinearAttention:
    cache_kind: CacheKind = RecurrentState()

    _recurrence: Recurrence

    def __init__(self, loader: Loader, layer: str, mixer: RecurrenceSpec) -> None:
        hidden, name, ops = loader.spec.hidden_size, f"{layer}.linear_attn", loader.ops
        heads, values = mixer.num_heads, mixer.num_heads * mixer.value_dim
        channels = 2 * mixer.num_key_heads * mixer.key_dim + values
        outputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
        self._ops = ops
        self._inputs = loader.linear({f"{name}.in_proj_{part}": size for part, size in outputs.items()}, hidden)
        self.output = loader.linear({f"{name}.out_proj": hidden}, values)
        self._shapes = (mixer.num_taps - 1, channels), (heads, mixer.key_dim, mixer.value_dim)
        self.block_bytes = sum(map(math.prod, self._shapes)) * torch.float32.itemsize
        self._describe = partial(
            Recurrence,
            num_heads=heads,
            num_key_heads=mixer.num_key_heads,
            key_dim=mixer.key_dim,
            value_dim=mixer.value_dim,
            taps=ops.constant(loader.tensor(f"{name}.conv1d.weight", channels, 1, mixer.num_taps).squeeze(1).T),
            decay_rates=ops.constant(loader.tensor(f"{name}.A_log", heads).float().exp()),
            decay_biases=ops.constant(loader.tensor(f"{name}.dt_bias", heads)),
            norm=ops.constant(loader.tensor(f"{name}.norm.weight", mixer.value_dim)),
            norm_eps=loader.spec.norm_eps,
        )

    def allocate_cache(self, num_blocks: int, _rotation: Callable[[Rope], Tensor]) -> Tensor:
        history, states = (self._ops.state_cache(num_blocks, *shape) for shape in self._shapes)
        self._recurrence = self._describe(history=history, states=states)
        return states

    def mix(self, x: Activations, batch: Batch, tokens: Tokens) -> Activations:
        ops = self._ops
        return only(
            ops, ops.recur(ops.linear(x, self._inputs, tokens=batch.inputs), self._recurrence, batch), batch, tokens
        )


def only(ops: Ops, x: Activations, batch: Batch, tokens: Tokens) -> Activations:
    """The part of `x`, which is for the inputs, that is for `tokens`."""
    return x if tokens is batch.inputs else ops.select_outputs(x, batch)


def _widened(weight: Tensor | Fp8) -> Tensor:
    return weight.widen() if isinstance(weight, Fp8) else weight
