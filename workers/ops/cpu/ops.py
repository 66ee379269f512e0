"""The operations on the CPU. Each records a stage; a captured forward pass then runs them all in one compiled call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from engine_core.config import BLOCK_SIZE
from workers.batch import Batch, Tokens
from workers.host import default_kv_memory, usable_cores
from workers.ops.cpu import attention, matmul, rotary, rowwise
from workers.ops.cpu.compiler import HAS_BFLOAT16_DOT
from workers.ops.cpu.rowwise import TOKENS_PER_TASK
from workers.ops.cpu.sampling import CpuSampling
from workers.ops.cpu.storage import Arena, RowBuffers, Rows
from workers.ops.cpu.threads import Program, Stage, Team
from workers.ops.cpu.tile import TILE_COLUMNS, TILE_ROWS
from workers.ops.cpu.vectors import LANES, LOG2_E
from workers.ops.interface import Attention


@dataclass(frozen=True)
class Matrix:
    panels: matmul.Panels
    num_outputs: int
    num_inputs: int


class CpuOps:
    kv_layout = "cpu"

    def __init__(self, dtype: torch.dtype, num_threads: int, quantization: Literal["int8"] | None = None) -> None:
        self.dtype = dtype
        self._is_quantized = quantization == "int8"
        # What the tile multiplies weights by. Without the instruction for it, narrowing them would gain nothing.
        self._factor_dtype = dtype if HAS_BFLOAT16_DOT else torch.float32
        self.step_overhead = 16.0 if self._factor_dtype == torch.bfloat16 else 8.0
        self._team = Team(num_threads)
        self.sampling = CpuSampling(self._team)
        self._arena = Arena()
        self._zeros = torch.zeros(TILE_COLUMNS).expand(TILE_ROWS, -1)
        self._stages: list[Stage] = []
        self._exchanges: list[tuple[Program, NDArray[np.int32], Tensor, Callable[[Tensor], None]]] = []
        self._buffers = RowBuffers(0)
        self._bundles: dict[tuple[Tokens, int], attention.Bundles] = {}

    def kv_memory(self) -> int:
        return default_kv_memory(min(1.0, self._team.size / usable_cores()))

    def constant(self, values: Tensor) -> Tensor:
        padded = pad(values, (0, -values.shape[-1] % LANES))
        return self._arena.zeros(*padded.shape, dtype=torch.float32).copy_(padded)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        num_outputs, num_inputs = weight.shape
        scales, dtype = torch.ones(num_outputs), torch.int8 if self._is_quantized else self.dtype
        if self._is_quantized:
            scales = weight.abs().amax(dim=1).float().clamp(min=1e-30) / 127
            weight = (weight / scales.unsqueeze(1)).round_()
        per_word, word_type = {torch.int8: (2, torch.int16), torch.bfloat16: (2, torch.int32)}.get(
            dtype, (1, torch.int32)
        )
        padding = (0, -num_inputs % per_word, 0, -num_outputs % TILE_COLUMNS)
        padded = (pad(weight, padding) if any(padding) else weight).to(dtype).contiguous()
        words = padded.view(word_type).unflatten(0, (-1, TILE_COLUMNS)).mT
        weights = self._arena.zeros(*words.shape, per_word, dtype=dtype)
        weights.view(word_type).squeeze(3).copy_(words)
        bias = torch.zeros(num_outputs) if bias is None else bias.float()
        panels = matmul.Panels(weights, pad(scales, padding[2:]), pad(bias, padding[2:]), *words.shape[:2])
        return Matrix(panels, num_outputs, num_inputs)

    def pack_gated(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        def interleave(rows: Tensor) -> Tensor:
            halves = rows.view(2, len(weight) // 2, -1)
            halves = pad(halves, (0, 0, 0, -halves.shape[1] % matmul.GATED_COLUMNS))
            return halves.unflatten(1, (-1, matmul.GATED_COLUMNS)).transpose(0, 1).flatten(0, 2)

        packed = self.pack(interleave(weight), None if bias is None else interleave(bias).flatten())
        return Matrix(packed.panels, len(weight) // 2, packed.num_inputs)

    def kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> Tensor:
        return self._arena.zeros(num_blocks, num_kv_heads, 2, BLOCK_SIZE * head_dim, dtype=self.dtype)

    def embed(self, table: Matrix, batch: Batch) -> Rows:
        out = self._buffers.take(batch.inputs.count, table.num_inputs, torch.float32)
        job = rowwise.Gather(out.data, table.panels, batch.token_ids, out.count, out.width)
        self._stages.append(Stage(rowwise.embed, job, out.count, TOKENS_PER_TASK))
        return out

    def rms_norm(self, x: Rows, weight: Tensor, eps: float) -> Rows:
        out = self._buffers.take(x.count, x.width, self._factor_dtype)
        job = rowwise.Norm(out.data, x.data, weight, x.count, x.width, float(eps))
        self._stages.append(Stage(rowwise.rms_norm, job, x.count, TOKENS_PER_TASK))
        return out

    def linear(self, x: Rows, weight: Matrix, add_to: Rows | None = None) -> Rows:
        out = add_to or self._buffers.take(x.count, weight.num_outputs, torch.float32)
        return self._product(matmul.linear, out, x, weight, accumulates=add_to is not None)

    def gated_linear(self, x: Rows, weight: Matrix) -> Rows:
        out = self._buffers.take(x.count, weight.num_outputs, self._factor_dtype)
        return self._product(matmul.gated_linear, out, x, weight, accumulates=False)

    def rotate_and_store(self, qkv: Rows, layer: Attention, batch: Batch) -> Rows:
        queries = self._buffers.take(qkv.count, layer.num_heads * layer.head_dim, self._factor_dtype)
        has_norms = layer.query_norm is not None and layer.key_norm is not None
        job = rotary.Rotation(
            queries=queries.data,
            cache=layer.cache,
            qkv=qkv.data,
            count=qkv.count,
            rows=batch.inputs.rows,
            positions=batch.inputs.positions,
            block_tables=batch.block_tables,
            rotation=layer.rotation,
            norms=self.constant(
                torch.stack([layer.query_norm, layer.key_norm]) if has_norms else torch.ones(2, layer.head_dim)
            ),
            has_norms=has_norms,
            eps=float(layer.norm_eps),
            query_scale=layer.scale * LOG2_E,
            num_kv_heads=layer.num_kv_heads,
            group=layer.num_heads // layer.num_kv_heads,
            head_dim=layer.head_dim,
        )
        self._stages.append(Stage(rotary.rotate_and_store, job, qkv.count, TOKENS_PER_TASK, layer.num_kv_heads))
        return queries

    def attend(self, queries: Rows, layer: Attention, batch: Batch, tokens: Tokens) -> Rows:
        out = self._buffers.take(queries.count, queries.width, self._factor_dtype)
        group = layer.num_heads // layer.num_kv_heads
        bundles = self._find_bundles(batch, tokens, max(1, attention.BUNDLE_ROWS // group))
        shape = layer.num_kv_heads, group, layer.head_dim, layer.window or 2**30
        job = attention.Attend(out.data, queries.data, layer.cache, bundles, self._zeros, *shape)
        self._stages.append(Stage(attention.attend, job, bundles.count, parts=layer.num_kv_heads))
        return out

    def select_outputs(self, x: Rows, batch: Batch) -> Rows:
        out = self._buffers.take(batch.outputs.count, x.width, x.data.dtype)
        job = rowwise.Gather(out.data, x.data, batch.output_indexes, out.count, x.width)
        self._stages.append(Stage(rowwise.select, job, out.count, TOKENS_PER_TASK))
        return out

    def exchange(self, x: Rows, collective: Callable[[Tensor], None]) -> Rows:
        """It ends a compiled call, since the collective is Python's to make."""
        self._exchanges.append((Program(self._stages), x.count, x.data[:, : x.width], collective))
        self._stages = []
        return x

    def capture(self, forward: Callable[[Batch], Rows], batch: Batch) -> Callable[[], Tensor]:
        self._stages, self._buffers, self._bundles = [], RowBuffers(len(batch.token_ids)), {}
        exchanges = self._exchanges = []
        result = forward(batch)
        program, columns = Program(self._stages), result.data[:, : result.width]

        def run() -> Tensor:
            if batch.carried:
                batch.carried.write(torch.from_numpy(batch.token_ids))
            for before, count, values, collective in exchanges:
                self._team.run(before)
                if count[0]:
                    collective(exchanged := values[: count[0]].contiguous())
                    values[: count[0]] = exchanged
            self._team.run(program)
            return columns[: result.count.item()]

        return run

    def close(self) -> None:
        self._team.close()

    def _product(
        self, kernel: Callable[[matmul.Product, int], None], out: Rows, x: Rows, weight: Matrix, *, accumulates: bool
    ) -> Rows:
        job = matmul.Product(out.data, x.data, x.count, weight.panels, self._zeros, accumulates, self._team.size)
        self._stages.append(Stage(kernel, job, x.count, matmul.ROWS_PER_TASK, weight.panels.count))
        return out

    def _find_bundles(self, batch: Batch, tokens: Tokens, size: int) -> attention.Bundles:
        """Once in a step, for all the layers."""
        if (tokens, size) not in self._bundles:
            starts, count = np.zeros(len(tokens.rows) + 1, np.int32), np.zeros(1, np.int32)
            job = attention.Bundles(
                starts, count, size, tokens.count, tokens.rows, tokens.positions, batch.block_tables
            )
            self._stages.append(Stage(attention.find_bundles, job, np.ones(1, np.int32)))
            self._bundles[tokens, size] = job
        return self._bundles[tokens, size]
