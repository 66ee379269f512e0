"""Each operation in plain torch: the definition that the kernels are tested against."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine_core.config import BLOCK_SIZE
from workers.batch import Batch, Tokens
from workers.host import default_kv_memory
from workers.ops.interface import Attention
from workers.ops.reference_sampling import ReferenceSampling


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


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
        return Linear(weight.to(self.dtype).float(), None if bias is None else bias.float())

    pack_gated = pack

    def kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> Tensor:
        return torch.zeros(num_blocks, BLOCK_SIZE, 2, num_kv_heads, head_dim, dtype=self.dtype)

    def embed(self, table: Linear, batch: Batch) -> Tensor:
        return table.weight[batch.token_ids[: batch.inputs.count[0]]]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def linear(self, x: Tensor, weight: Linear, add_to: Tensor | None = None) -> Tensor:
        product = functional.linear(x, *weight)
        return product if add_to is None else add_to + product

    def gated_linear(self, x: Tensor, weight: Linear) -> Tensor:
        gate, up = self.linear(x, weight).chunk(2, dim=1)
        return functional.silu(gate) * up

    def rotate_and_store(self, qkv: Tensor, layer: Attention, batch: Batch) -> Tensor:
        rows, positions = batch.inputs.rows[: len(qkv)], batch.inputs.positions[: len(qkv)]
        cos, sin = layer.rotation[positions].unsqueeze(1).chunk(2, dim=2)

        def rotate(heads: Tensor, norm: Tensor | None) -> Tensor:
            low, high = (heads if norm is None else self.rms_norm(heads, norm, layer.norm_eps)).chunk(2, dim=2)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)

        sizes = [layer.num_heads, layer.num_kv_heads, layer.num_kv_heads]
        queries, keys, values = qkv.view(len(qkv), -1, layer.head_dim).split(sizes, dim=1)
        slots = batch.block_tables[rows, positions // BLOCK_SIZE], positions % BLOCK_SIZE
        layer.cache[slots] = torch.stack([rotate(keys, layer.key_norm), values], dim=1).to(self.dtype)
        return rotate(queries, layer.query_norm).flatten(1)

    def attend(self, queries: Tensor, layer: Attention, batch: Batch, tokens: Tokens) -> Tensor:
        attended = torch.empty_like(queries)
        for index, query in enumerate(queries):
            stop = int(tokens.positions[index]) + 1
            start = max(0, stop - (layer.window or stop))
            blocks = layer.cache[batch.block_tables[tokens.rows[index], : (stop - 1) // BLOCK_SIZE + 1]]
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
