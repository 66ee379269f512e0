"""The operations on a GPU. Each launches its kernels, and none waits for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine_core.config import BLOCK_SIZE
from workers.batch import Batch, Tokens
from workers.fp8 import FP8, Fp8
from workers.host import default_kv_memory
from workers.ops.gpu import attention, rotary, rowwise
from workers.ops.gpu.graphs import Graphs
from workers.ops.gpu.matmul import fp8_product, product
from workers.ops.gpu.mirror import Mirror
from workers.ops.gpu.sampling import TritonSampling
from workers.ops.gpu.tiling import Tiling, padded
from workers.ops.interface import Attention

_MAX_SPLITS = 32
_NO_WINDOW = 2**30


@dataclass(frozen=True)
class Matrix:
    weight: Tensor | Fp8
    bias: Tensor | None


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
            weight = weight.to(self._device, self.dtype).contiguous()
        return Matrix(weight, None if bias is None else self.constant(bias))

    pack_gated = pack

    def kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> Tensor:
        return torch.zeros(num_blocks, num_kv_heads, 2, BLOCK_SIZE, head_dim, dtype=self.dtype, device=self._device)

    def embed(self, table: Matrix, batch: Batch, scale: float = 1.0) -> Rows:
        assert isinstance(table.weight, Tensor)
        return self._gather(table.weight, self._pass.mirror[batch.token_ids], batch.inputs, torch.float32)

    def rms_norm(self, x: Rows, weight: Tensor, eps: float) -> Rows:
        out = torch.empty_like(x.data, dtype=self.dtype)
        self._by_rows(rowwise.add_and_norm, out, x.data, x.addend, weight, float(eps), whole_rows=True)
        x.addend = None
        return Rows(x.tokens, out)

    def linear(self, x: Rows, weight: Matrix, add_to: Rows | None = None, tokens: Tokens | None = None) -> Rows:
        out = self._product(x.data, weight, torch.float32)
        return Rows(x.tokens, out) if add_to is None else Rows(x.tokens, add_to.summed(), out)

    def activated_linear(self, x: Rows, weight: Matrix, kind: str, tokens: Tokens | None = None) -> Rows:
        gate_and_up = self._product(x.data, weight, self.dtype)
        out = self._empty(len(gate_and_up), gate_and_up.shape[1] // 2)
        self._by_rows(rowwise.silu_and_multiply, out, gate_and_up)
        return Rows(x.tokens, out)

    def rotate_and_store(self, qkv: Rows, layer: Attention, batch: Batch) -> Rows:
        mirror, tokens, rows = self._pass.mirror, batch.inputs, self._tiling.rows(2 * layer.head_dim)
        queries = self._empty(len(qkv.data), layer.num_heads * layer.head_dim)
        rotary.rotate_and_store[(math.ceil(len(queries) * (layer.num_heads + layer.num_kv_heads) / rows),)](
            *(queries, layer.cache, qkv.data, mirror[tokens.count], *self._places(batch, tokens, layer)),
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
        attention.attend[num_bundles * layer.num_kv_heads, splits](
            *(parts, log_totals, queries.data, layer.cache, *self._bundles(tokens, rows // group)),
            *(*self._places(batch, tokens, layer), layer.scale * math.log2(math.e), layer.window or _NO_WINDOW),
            *(layer.num_kv_heads, group, layer.head_dim, rows, keys, columns),
        )
        if splits > 1:
            rows, count = tiling.rows(splits * columns), self._pass.mirror[tokens.count]
            attention.join_splits[(math.ceil(size * layer.num_heads / rows),)](
                out, parts, log_totals, count, layer.num_heads, layer.head_dim, splits, rows, columns
            )
        return Rows(tokens, out)

    def select_outputs(self, x: Rows, batch: Batch) -> Rows:
        return self._gather(x.summed(), self._pass.mirror[batch.output_indexes], batch.outputs, x.data.dtype)

    def exchange(self, x: Rows, collective: Callable[[Tensor], None]) -> Rows:
        values = x.summed().float()
        collective(values)
        return Rows(x.tokens, values)

    def capture(self, forward: Callable[[Batch], Rows], batch: Batch) -> Callable[[], Tensor]:
        mirror, result_tokens = Mirror(batch, self._device), batch.outputs

        def launch(num_inputs: int, num_outputs: int) -> Tensor:
            nonlocal result_tokens
            self._pass = _Pass(mirror, {batch.inputs: num_inputs, batch.outputs: num_outputs})
            result = forward(batch)
            del self._pass
            result_tokens = result.tokens
            return result.summed()

        graphs = Graphs(launch, min(self._max_graph_tokens, len(batch.token_ids)))

        def run() -> Tensor:
            mirror.refresh()
            padded_result = graphs.run(batch.inputs.count.item(), batch.outputs.count.item())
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

    def _gather(self, source: Tensor, indexes: Tensor, tokens: Tokens, dtype: torch.dtype) -> Rows:
        out = self._empty(self._pass.sizes[tokens], source.shape[1], dtype=dtype)
        self._by_rows(rowwise.gather, out, source, indexes, self._pass.mirror[tokens.count])
        return Rows(tokens, out)

    def _product(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        """An FP8 matrix gives bfloat16, whatever `dtype` is."""
        if isinstance(matrix.weight, Fp8):
            codes, scales = torch.empty_like(x, dtype=torch.uint8), self._empty(len(x), 1, dtype=torch.float32)
            self._by_rows(rowwise.quantize, codes, scales, x, whole_rows=True)
            out = fp8_product(Fp8(codes.view(FP8), scales), matrix.weight)
        else:
            out = product(x, matrix.weight, dtype)
        return out if matrix.bias is None else out.add_(matrix.bias)

    def _places(self, batch: Batch, tokens: Tokens, layer: Attention) -> tuple[Tensor, Tensor, Tensor, int]:
        mirror = self._pass.mirror
        return (
            mirror[tokens.rows],
            mirror[tokens.positions],
            mirror[batch.tables_of(layer.cache_kind)],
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
