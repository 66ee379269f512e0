"""The operations on a GPU. Each launches its kernels, and none waits for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_core.config import BLOCK_SIZE
from engine_core.trailing import RecurrentState, TrailingKind
from workers.batch import Batch, Tokens
from workers.fp8 import FP8, Fp8
from workers.host import default_kv_memory
from workers.ops.gpu import attention, recurrence, rotary, rowwise
from workers.ops.gpu import experts as expert_kernels
from workers.ops.gpu.adapters import Adapters, Spans
from workers.ops.gpu.graphs import Graphs
from workers.ops.gpu.matmul import fp8_product, product
from workers.ops.gpu.mirror import Mirror
from workers.ops.gpu.sampling import TritonSampling
from workers.ops.gpu.tiling import Tiling, padded
from workers.ops.interface import Attention, Nonlinearity, Recurrence

_MAX_SPLITS = 32
_NO_LIMIT = 2**30


@dataclass(frozen=True)
class Matrix:
    weight: Tensor | Fp8
    bias: Tensor | None
    adapters: Adapters
    is_gated: bool = False


@dataclass(frozen=True)
class Experts:
    router: Tensor
    gate_and_up: Tensor
    down: Tensor
    top_k: int
    renormalizes: bool


@dataclass
class Rows:
    """Activations: `data + addend`. The sum is put off, for the next norm to do as it reads them."""

    tokens: Tokens
    data: Tensor
    addend: Tensor | None = None

    def summed(self) -> Tensor:
        if self.addend is not None:
            self.data += self.addend
            self.addend = None
        return self.data


@dataclass
class _Pass:
    """One forward pass, while it is being launched."""

    mirror: Mirror
    sizes: dict[Tokens, int]
    """With padding."""
    spans: dict[Tokens, Spans]
    """Empty unless the step has adapters."""
    bundles: dict[tuple[Tokens, int], tuple[Tensor, Tensor]] = field(default_factory=dict)


class TritonOps:
    kv_layout = "triton"
    step_overhead = 128.0
    """An estimate, from a GPU's ratio of arithmetic to bandwidth."""

    _pass: _Pass

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        *,
        max_graph_tokens: int,
        memory_share: float = 1.0,
        tiling: Tiling = Tiling(),  # noqa: B008
    ) -> None:
        self.dtype = dtype
        self.sampling = TritonSampling(tiling)
        self._device = device
        self._max_graph_tokens = max_graph_tokens
        self._memory_share = memory_share
        self._tiling = tiling

    def kv_memory(self) -> int:
        if self._device.type == "cpu":
            return default_kv_memory(1.0)
        free, total = torch.cuda.mem_get_info(self._device)
        return max(0, free - int(total * (1 - self._memory_share)))

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self._device, torch.float32).contiguous()

    def pack(self, weight: Tensor | Fp8, bias: Tensor | None = None) -> Matrix:
        if isinstance(weight, Fp8):
            # The FP8 product takes only sides that are multiples of 16.
            is_usable = not any(side % 16 for side in weight.values.shape)
            weight = weight.to(self._device) if is_usable else weight.widen()
        if isinstance(weight, Tensor):
            weight = self._stored(weight)
        return Matrix(weight, None if bias is None else self.constant(bias), Adapters(self.dtype, self._device))

    def pack_gated(self, weight: Tensor | Fp8, bias: Tensor | None = None) -> Matrix:
        return replace(self.pack(weight, bias), is_gated=True)

    def pack_experts(
        self, router: Tensor, gate_and_up: Tensor, down: Tensor, top_k: int, renormalizes: bool
    ) -> Experts:
        return Experts(self._stored(router), self._stored(gate_and_up), self._stored(down), top_k, renormalizes)

    def set_adapter(self, weight: Matrix, slot: int, factors: tuple[Tensor, Tensor] | None) -> None:
        weight.adapters.set(slot, factors)

    def kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> Tensor:
        return torch.zeros(num_blocks, num_kv_heads, 2, BLOCK_SIZE, head_dim, dtype=self.dtype, device=self._device)

    def state_cache(self, num_blocks: int, *shape: int) -> Tensor:
        return torch.zeros(num_blocks, *shape, dtype=torch.float32, device=self._device)

    def embed(self, table: Matrix, batch: Batch, scale: float = 1.0) -> Rows:
        assert isinstance(table.weight, Tensor)
        return self._gather(table.weight, batch.token_ids, batch.inputs, torch.float32, scale)

    def look_up(self, table: Tensor, indexes: NDArray[np.int32], batch: Batch, add_to: Rows | None = None) -> Rows:
        found = self._gather(table, indexes, batch.inputs, torch.float32)
        # The float32 rows hold the sum, since `add_to` may be narrower.
        return found if add_to is None else Rows(batch.inputs, found.data, add_to.summed())

    def replace_rows(self, x: Rows, table: Tensor, indexes: NDArray[np.int32]) -> Rows:
        mirror = self._pass.mirror
        self._by_rows(rowwise.replace_rows, x.summed(), table, mirror[indexes], mirror[x.tokens.count])
        return x

    def rms_norm(self, x: Rows, weight: Tensor, eps: float, add_to: Rows | None = None) -> Rows:
        return _added(x.tokens, self._norm(x, weight, None, eps, torch.float32 if add_to else self.dtype), add_to)

    def layer_norm(self, x: Rows, weight: Tensor, bias: Tensor, eps: float) -> Rows:
        return Rows(x.tokens, self._norm(x, weight, bias, eps, torch.float32))

    def gate(self, x: Rows, gates: Rows) -> Rows:
        out = self._empty(*x.data.shape)
        self._by_rows(rowwise.gate, out, x.summed(), gates.summed())
        return Rows(x.tokens, out)

    def linear(self, x: Rows, weight: Matrix, add_to: Rows | None = None, tokens: Tokens | None = None) -> Rows:
        return _added(x.tokens, self._product(x, weight, torch.float32, tokens), add_to)

    def activated_linear(self, x: Rows, weight: Matrix, kind: Nonlinearity, tokens: Tokens | None = None) -> Rows:
        products = self._product(x, weight, self.dtype, tokens)
        out = self._empty(len(products), products.shape[1] // (1 + weight.is_gated))
        self._by_rows(rowwise.activate, out, products, kind, weight.is_gated)
        return Rows(x.tokens, out)

    def mix_experts(self, x: Rows, experts: Experts, kind: Nonlinearity, add_to: Rows) -> Rows:
        values, count, top_k = x.summed().to(self.dtype), self._pass.mirror[x.tokens.count], experts.top_k
        size, pairs, (num_experts, hidden, inner) = len(values), len(values) * top_k, experts.down.shape
        choices, shares = self._empty(pairs, dtype=torch.int32), self._empty(pairs, dtype=torch.float32)
        scores = product(values, experts.router, torch.float32)
        self._by_rows(expert_kernels.route, scores, choices, shares, top_k, experts.renormalizes, whole_rows=True)
        members, loads = self._empty(num_experts, size, dtype=torch.int32), self._empty(num_experts, dtype=torch.int32)
        expert_kernels.sort_pairs[(num_experts,)](members, loads, choices, count, size, top_k, 1024)

        rows, columns = min(64, max(16, padded(math.ceil(pairs / num_experts)))), 64
        tiles = min(pairs, pairs // rows + num_experts)  # Each expert can have one that is not full.

        def multiply(out: Tensor, x: Tensor, matrices: Tensor, kind: Nonlinearity | None) -> Tensor:
            expert_kernels.multiply_by_experts[tiles, math.ceil(out.shape[1] / columns)](
                *(out, x, matrices, members, loads, size, kind, pairs // len(x), num_experts, padded(num_experts)),
                *(x.shape[1], out.shape[1], rows, columns, 128 // self.dtype.itemsize),
            )
            return out

        activated = multiply(self._empty(pairs, inner), values, experts.gate_and_up, kind)
        parts = multiply(self._empty(pairs, hidden, dtype=torch.float32), activated, experts.down, None)
        out = self._empty(size, hidden, dtype=torch.float32)
        self._by_rows(expert_kernels.join_pairs, out, parts, shares, count, top_k)
        return _added(x.tokens, out, add_to)

    def recur(self, projected: Rows, layer: Recurrence, batch: Batch) -> Rows:
        mirror, tokens, x, heads = self._pass.mirror, batch.inputs, projected.summed(), layer.num_heads
        (size, width), (taps, channels), most_runs = x.shape, layer.taps.shape, min(len(x), len(batch.block_tables))
        places = self._places(batch, tokens, RecurrentState())
        runs = *self._bundles(tokens, _NO_LIMIT), mirror[batch.ends.positions], *places

        convolved = self._empty(size, channels, dtype=torch.float32)
        columns = min(padded(channels), self._tiling.rows(taps))
        recurrence.convolve[most_runs, math.ceil(channels / columns)](
            convolved, x, layer.history, layer.taps, *runs, width, channels, taps, padded(taps), columns
        )
        mixed = self._empty(size * heads, layer.value_dim, dtype=torch.float32)
        columns = min(padded(layer.value_dim), self._tiling.rows(layer.key_dim))
        recurrence.apply_delta_rule[most_runs, heads, math.ceil(layer.value_dim / columns)](
            *(mixed, convolved, x, layer.states, layer.decay_rates, layer.decay_biases, layer.key_dim**-0.5, *runs),
            *(heads, layer.num_key_heads, layer.key_dim, layer.value_dim, padded(layer.key_dim), columns),
        )
        out = self._empty(*mixed.shape)
        arguments = mixed, x[:, channels:], layer.norm, float(layer.norm_eps), mirror[tokens.count], width, heads
        self._by_rows(recurrence.norm_and_gate, out, *arguments, whole_rows=True)
        return Rows(tokens, out.view(size, -1))

    def rotate_and_store(self, qkv: Rows, layer: Attention, batch: Batch) -> Rows:
        mirror, tokens, rows = self._pass.mirror, batch.inputs, self._tiling.rows(2 * layer.head_dim)
        queries = self._empty(len(qkv.data), layer.num_heads * layer.head_dim)
        places = self._places(batch, tokens, layer.cache_kind)
        rotary.rotate_and_store[(math.ceil(len(queries) * (layer.num_heads + layer.num_kv_heads) / rows),)](
            *(queries, layer.cache, qkv.summed(), mirror[tokens.count], *places),
            *(layer.rotation, layer.query_norm, layer.key_norm, float(layer.norm_eps)),
            *(layer.num_heads, layer.num_kv_heads, layer.head_dim, rows, padded(layer.head_dim)),
        )
        return Rows(tokens, queries)

    def attend(self, queries: Rows, layer: Attention, batch: Batch, tokens: Tokens) -> Rows:
        tiling, size, group = self._tiling, len(queries.data), layer.num_heads // layer.num_kv_heads
        rows, columns = max(tiling.query_rows, padded(group)), max(16, padded(layer.head_dim))
        keys = max(16, tiling.key_bytes // (max(128, columns) * self.dtype.itemsize))
        splits = min(_MAX_SPLITS, padded(math.ceil(tiling.programs / (size * layer.num_kv_heads))))
        out = parts = torch.empty_like(queries.data)
        log_totals = None
        if splits > 1:
            parts = self._empty(size, layer.num_heads, splits, layer.head_dim, dtype=torch.float32)
            log_totals = self._empty(size, layer.num_heads, splits, dtype=torch.float32)
        num_bundles = min(size, size // (rows // group) + len(batch.block_tables))
        places = self._places(batch, tokens, layer.cache_kind)
        attention.attend[num_bundles * layer.num_kv_heads, splits](
            *(parts, log_totals, queries.data, layer.cache, *self._bundles(tokens, rows // group)),
            *(*places, layer.scale * math.log2(math.e), layer.window or _NO_LIMIT),
            *(layer.num_kv_heads, group, layer.head_dim, rows, keys, columns),
        )
        if splits > 1:
            rows, count = tiling.rows(splits * columns), self._pass.mirror[tokens.count]
            attention.join_splits[(math.ceil(size * layer.num_heads / rows),)](
                out, parts, log_totals, count, layer.num_heads, layer.head_dim, splits, rows, columns
            )
        return Rows(tokens, out)

    def select_outputs(self, x: Rows, batch: Batch) -> Rows:
        return self._gather(x.summed(), batch.output_indexes, batch.outputs, x.data.dtype)

    def exchange(self, x: Rows, collective: Callable[[Tensor], None]) -> Rows:
        values = x.summed().float()
        collective(values)
        return Rows(x.tokens, values)

    def capture(self, forward: Callable[[Batch], Rows], batch: Batch) -> Callable[[], Tensor]:
        mirror, result_tokens = Mirror(batch, self._device), batch.outputs

        def launch(num_inputs: int, num_outputs: int, *adapted: Tokens) -> Tensor:
            nonlocal result_tokens
            sizes = {batch.inputs: num_inputs, batch.ends: num_inputs, batch.outputs: num_outputs}
            self._pass = _Pass(mirror, sizes, {tokens: Spans(tokens, self._device) for tokens in adapted})
            result = forward(batch)
            del self._pass
            result_tokens = result.tokens
            return result.summed()

        graphs = Graphs(launch, min(self._max_graph_tokens, len(batch.token_ids)))

        def run() -> Tensor:
            mirror.refresh()
            num_inputs, num_outputs = batch.inputs.count.item(), batch.outputs.count.item()
            if np.count_nonzero(batch.inputs.adapters[:num_inputs]):
                padded_result = launch(num_inputs, max(num_outputs, 1), batch.inputs, batch.outputs)
            else:
                padded_result = graphs.run(num_inputs, num_outputs)
            return padded_result[: result_tokens.count.item()]

        return run

    def close(self) -> None:
        pass

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self._device)

    def _by_rows(self, kernel: Any, out: Tensor, *arguments: object, whole_rows: bool = False) -> None:
        size, width = out.shape
        columns = padded(width) if whole_rows else min(padded(width), self._tiling.values)
        rows, warps = self._tiling.rows(width), min(16, max(4, columns // 512))
        grid = math.ceil(size / rows), math.ceil(width / columns)
        kernel[grid](out, *arguments, size, width, rows, columns, num_warps=warps)

    def _stored(self, weight: Tensor) -> Tensor:
        return weight.to(self._device, self.dtype).contiguous()

    def _gather(
        self, source: Tensor, indexes: NDArray[np.int32], tokens: Tokens, dtype: torch.dtype, scale: float = 1.0
    ) -> Rows:
        mirror, out = self._pass.mirror, self._empty(self._pass.sizes[tokens], source.shape[1], dtype=dtype)
        self._by_rows(rowwise.gather, out, source, mirror[indexes], mirror[tokens.count], float(scale))
        return Rows(tokens, out)

    def _norm(self, x: Rows, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
        out = torch.empty_like(x.data, dtype=dtype)
        self._by_rows(rowwise.add_and_norm, out, x.data, x.addend, weight, bias, float(eps), whole_rows=True)
        x.addend = None
        return out

    def _product(self, rows: Rows, matrix: Matrix, dtype: torch.dtype, tokens: Tokens | None) -> Tensor:
        """An FP8 matrix gives bfloat16, whatever `dtype` is."""
        x = rows.summed().to(self.dtype)
        if isinstance(matrix.weight, Fp8):
            codes, scales = torch.empty_like(x, dtype=torch.uint8), self._empty(len(x), 1, dtype=torch.float32)
            self._by_rows(rowwise.quantize, codes, scales, x, whole_rows=True)
            out = fp8_product(Fp8(codes.view(FP8), scales), matrix.weight)
        else:
            out = product(x, matrix.weight, dtype)
        if tokens in self._pass.spans:
            matrix.adapters.add(out, x, self._pass.spans[tokens])
        return out if matrix.bias is None else out.add_(matrix.bias)

    def _places(self, batch: Batch, tokens: Tokens, kind: TrailingKind | None) -> tuple[Tensor, Tensor, Tensor, int]:
        mirror = self._pass.mirror
        return (
            mirror[tokens.rows],
            mirror[tokens.positions],
            mirror[batch.tables_of(kind)],
            batch.block_tables.shape[1],
        )

    def _bundles(self, tokens: Tokens, size: int) -> tuple[Tensor, Tensor]:
        """Once in a pass, for all the layers."""
        mirror, bundles = self._pass.mirror, self._pass.bundles
        if (tokens, size) not in bundles:
            found = self._empty(self._pass.sizes[tokens] + 1, dtype=torch.int32), self._empty(1, dtype=torch.int32)
            attention.find_bundles[(1,)](*found, mirror[tokens.count], mirror[tokens.rows], size, 256)
            bundles[tokens, size] = found
        return bundles[tokens, size]


def _added(tokens: Tokens, out: Tensor, add_to: Rows | None) -> Rows:
    return Rows(tokens, out) if add_to is None else Rows(tokens, add_to.summed(), out)
