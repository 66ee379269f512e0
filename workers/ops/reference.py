"""Each operation in plain torch: the definition that the kernels are tested against."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engine_core.config import BLOCK_SIZE
from engine_core.trailing import RecurrentState
from workers.batch import Batch, Tokens
from workers.host import default_kv_memory
from workers.ops.interface import Attention, Nonlinearity, Recurrence
from workers.ops.reference_sampling import ReferenceSampling

_NONLINEARITIES: dict[Nonlinearity, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    is_gated: bool
    adapters: dict[int, tuple[Tensor, Tensor] | None]


class Experts(NamedTuple):
    router: Linear
    layers: list[tuple[Linear, Linear]]
    top_k: int
    renormalizes: bool


class ReferenceOps:
    """It stores values in `dtype` and computes in float32."""

    kv_layout = "reference"
    step_overhead = 24.0

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.sampling = ReferenceSampling()

    def kv_memory(self) -> int:
        return default_kv_memory(1.0)

    def constant(self, values: Tensor) -> Tensor:
        return values.float()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear(weight.to(self.dtype).float(), None if bias is None else bias.float(), False, {})

    def pack_gated(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return self.pack(weight, bias)._replace(is_gated=True)

    def pack_experts(
        self, router: Tensor, gate_and_up: Tensor, down: Tensor, top_k: int, renormalizes: bool
    ) -> Experts:
        layers = list(zip(map(self.pack_gated, gate_and_up), map(self.pack, down), strict=True))
        return Experts(self.pack(router), layers, top_k, renormalizes)

    def set_adapter(self, weight: Linear, slot: int, factors: tuple[Tensor, Tensor] | None) -> None:
        weight.adapters[slot] = factors

    def kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> Tensor:
        return torch.zeros(num_blocks, BLOCK_SIZE, 2, num_kv_heads, head_dim, dtype=self.dtype)

    def state_cache(self, num_blocks: int, *shape: int) -> Tensor:
        return torch.zeros(num_blocks, *shape)

    def embed(self, table: Linear, batch: Batch, scale: float = 1.0) -> Tensor:
        return self.look_up(table.weight, batch.token_ids, batch) * scale

    def look_up(self, table: Tensor, indexes: NDArray[np.int32], batch: Batch, add_to: Tensor | None = None) -> Tensor:
        return _added(table[indexes[: batch.inputs.count[0]]], add_to)

    def replace_rows(self, x: Tensor, table: Tensor, indexes: NDArray[np.int32]) -> Tensor:
        chosen = torch.from_numpy(indexes[: len(x)])
        return torch.where(chosen.unsqueeze(1) >= 0, table[chosen], x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor | None = None) -> Tensor:
        return _added(functional.rms_norm(x, weight.shape, weight, eps), add_to)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def linear(self, x: Tensor, weight: Linear, add_to: Tensor | None = None, tokens: Tokens | None = None) -> Tensor:
        product = functional.linear(x, weight.weight, weight.bias)
        for slot, factors in weight.adapters.items():
            if tokens and factors:
                chosen = tokens.adapters[: len(x)] == slot
                product[chosen] += x[chosen] @ factors[0].T @ factors[1].T
        return _added(product, add_to)

    def activated_linear(self, x: Tensor, weight: Linear, kind: Nonlinearity, tokens: Tokens | None = None) -> Tensor:
        product = self.linear(x, weight, tokens=tokens)
        gate, up = product.chunk(2, dim=1) if weight.is_gated else (product, 1.0)
        return _NONLINEARITIES[kind](gate) * up

    def mix_experts(self, x: Tensor, experts: Experts, kind: Nonlinearity, add_to: Tensor) -> Tensor:
        shares, choices = self.linear(x, experts.router).softmax(dim=1).topk(experts.top_k, dim=1)
        if experts.renormalizes:
            shares /= shares.sum(dim=1, keepdim=True)
        for expert, (gate_and_up, down) in enumerate(experts.layers):
            share = (shares * (choices == expert)).sum(dim=1, keepdim=True)
            add_to = add_to + share * self.linear(self.activated_linear(x, gate_and_up, kind), down)
        return add_to

    def recur(self, projected: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        tokens, tables, outputs = batch.inputs, batch.tables_of(RecurrentState()), []
        for index, x in enumerate(projected):
            row, position, end = tokens.rows[index], tokens.positions[index], batch.ends.positions[index]
            if not position:
                history, state = torch.zeros_like(layer.history[0]), torch.zeros_like(layer.states[0])
            elif not index or tokens.rows[index - 1] != row:
                block = tables[row, (position - 1) // BLOCK_SIZE]
                history, state = layer.history[block], layer.states[block]
            output, history, state = _recur_once(x, layer, history, state)
            outputs.append(output)
            is_kept = position == end or (position < end and position % BLOCK_SIZE == BLOCK_SIZE - 1)
            if is_kept and (block := tables[row, position // BLOCK_SIZE]) >= 0:
                layer.history[block], layer.states[block] = history, state
        return torch.stack(outputs)

    def rotate_and_store(self, qkv: Tensor, layer: Attention, batch: Batch) -> Tensor:
        rows, positions = batch.inputs.rows[: len(qkv)], batch.inputs.positions[: len(qkv)]
        cos, sin = layer.rotation[positions].unsqueeze(1).chunk(2, dim=2)

        def rotate(heads: Tensor, norm: Tensor | None) -> Tensor:
            low, high = (heads if norm is None else self.rms_norm(heads, norm, layer.norm_eps)).chunk(2, dim=2)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)

        sizes = [layer.num_heads, layer.num_kv_heads, layer.num_kv_heads]
        queries, keys, values = torch.split(qkv.view(len(qkv), -1, layer.head_dim), sizes, dim=1)
        slots = batch.tables_of(layer.cache_kind)[rows, positions // BLOCK_SIZE], positions % BLOCK_SIZE
        layer.cache[slots] = torch.stack([rotate(keys, layer.key_norm), values], dim=1).to(self.dtype)
        return rotate(queries, layer.query_norm).flatten(1)

    def attend(self, queries: Tensor, layer: Attention, batch: Batch, tokens: Tokens) -> Tensor:
        attended = torch.empty_like(queries)
        for index, query in enumerate(queries):
            stop = int(tokens.positions[index]) + 1
            start = max(0, stop - (layer.window or stop))
            blocks = layer.cache[batch.tables_of(layer.cache_kind)[tokens.rows[index], : (stop - 1) // BLOCK_SIZE + 1]]
            keys, values = blocks.flatten(0, 1)[start:stop].float().permute(1, 2, 0, 3)  # [kv head, token, head_dim]
            scores = query.view(layer.num_kv_heads, -1, layer.head_dim) @ keys.mT * layer.scale
            attended[index] = (scores.softmax(dim=2) @ values).flatten()
        return attended

    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x[batch.output_indexes[: batch.outputs.count[0]]]

    def exchange(self, x: Tensor, collective: Callable[[Tensor], None]) -> Tensor:
        collective(x)
        return x

    def capture(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Callable[[], Tensor]:
        def run() -> Tensor:
            if batch.carried:
                batch.carried.write(torch.from_numpy(batch.token_ids))
            return forward(batch)

        return run

    def close(self) -> None:
        pass


def _added(x: Tensor, add_to: Tensor | None) -> Tensor:
    return x if add_to is None else add_to + x


def _recur_once(x: Tensor, layer: Recurrence, history: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    heads, keys, values = layer.num_heads, layer.num_key_heads * layer.key_dim, layer.num_heads * layer.value_dim
    channels, gate, strength, step = torch.split(x, [2 * keys + values, values, heads, heads])
    window = torch.cat([history, channels.unsqueeze(0)])
    query, key, value = torch.split(functional.silu((window * layer.taps).sum(dim=0)), [keys, keys, values])

    def unit(vectors: Tensor) -> Tensor:
        vectors = vectors.view(-1, 1, layer.key_dim).repeat_interleave(heads // layer.num_key_heads, dim=0)
        return vectors * (vectors.square().sum(dim=2, keepdim=True) + 1e-6).rsqrt()

    state = state * (-layer.decay_rates * functional.softplus(step + layer.decay_biases)).exp().view(heads, 1, 1)
    correction = strength.sigmoid().view(heads, 1, 1) * (value.view(heads, 1, -1) - unit(key) @ state)
    state = state + unit(key).mT @ correction
    output = functional.rms_norm(
        unit(query) @ state * layer.key_dim**-0.5, layer.norm.shape, layer.norm, layer.norm_eps
    )
    return output.flatten() * functional.silu(gate), window[1:], state
