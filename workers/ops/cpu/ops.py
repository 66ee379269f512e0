"""The operations on the CPU. Each records stages; a captured forward pass then runs them all in one compiled call."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_core.config import BLOCK_SIZE
from engine_core.trailing import RecurrentState
from workers.batch import Batch, Tokens
from workers.host import default_kv_memory, usable_cores
from workers.ops.cpu import adapters, attention, experts, matmul, packing, recurrence, rotary, rowwise
from workers.ops.cpu.compiler import HAS_BFLOAT16_DOT, HAS_INT16_DOT
from workers.ops.cpu.fixed_point import UNIT_SIZE
from workers.ops.cpu.nonlinear import polynomial
from workers.ops.cpu.packing import Matrix, pack_matrix
from workers.ops.cpu.sampling import CpuSampling
from workers.ops.cpu.storage import Arena, RowBuffers, Rows, round_up
from workers.ops.cpu.tape import Tape
from workers.ops.cpu.threads import Team
from workers.ops.cpu.tile import TILE_COLUMNS, TILE_ROWS
from workers.ops.cpu.vectors import LANES, LOG2_E
from workers.ops.interface import MAX_JOINT_RANK, Attention, Nonlinearity, Recurrence

_NO_WINDOW = 2**30
_NO_BANDS = np.zeros((1, 3), np.int32)


@dataclass(frozen=True)
class Experts:
    router: Matrix
    gate_and_up: Matrix
    down: Matrix
    top_k: int
    renormalizes: bool


class CpuOps:
    _tape: Tape

    def __init__(self, dtype: torch.dtype, num_threads: int, quantization: Literal["int8"] | None = None) -> None:
        self.dtype = dtype
        is_fixed_point = dtype == torch.bfloat16 and HAS_INT16_DOT and not HAS_BFLOAT16_DOT
        self._stored_dtype = torch.int16 if is_fixed_point else dtype
        self._weight_dtype = torch.int8 if quantization else self._stored_dtype
        # Kernels write rows for the tile as `_row_dtype`. Fixed point needs a whole row, so it takes one more stage.
        self._row_dtype = dtype if HAS_BFLOAT16_DOT else torch.float32
        self._factor_dtype = torch.int16 if is_fixed_point else self._row_dtype
        self.kv_layout = "cpu, fixed point" if is_fixed_point else "cpu"
        self.step_overhead = 16.0 if self._row_dtype == torch.bfloat16 else 8.0
        self._team = Team(num_threads)
        self.sampling = CpuSampling(self._team)
        self._arena = Arena()
        self._zeros = torch.zeros(TILE_COLUMNS).expand(TILE_ROWS, -1)
        self._buffers: dict[int, RowBuffers] = {}

    def kv_memory(self) -> int:
        return default_kv_memory(min(1.0, self._team.size / usable_cores()))

    def constant(self, values: Tensor) -> Tensor:
        *rows, width = values.shape
        return self._arena.zeros(*rows, round_up(width, LANES), dtype=torch.float32)[..., :width].copy_(values)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return pack_matrix(self._arena, self._weight_dtype, weight, bias, is_gated=False)

    def pack_gated(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return pack_matrix(self._arena, self._weight_dtype, weight, bias, is_gated=True)

    def pack_experts(
        self, router: Tensor, gate_and_up: Tensor, down: Tensor, top_k: int, renormalizes: bool
    ) -> Experts:
        scores = pack_matrix(self._arena, self._stored_dtype, router, None, is_gated=False)
        return Experts(scores, self.pack_gated(gate_and_up), self.pack(down), top_k, renormalizes)

    def set_adapter(self, weight: Matrix, slot: int, factors: tuple[Tensor, Tensor] | None) -> None:
        packing.set_adapter(weight, self.dtype, slot, factors)

    def kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> Tensor:
        size = head_dim + UNIT_SIZE * (self._stored_dtype == torch.int16)
        return self._arena.zeros(num_blocks, num_kv_heads, 2, BLOCK_SIZE * size, dtype=self._stored_dtype)

    def state_cache(self, num_blocks: int, *shape: int) -> Tensor:
        return self._arena.zeros(num_blocks, *shape, dtype=torch.float32)

    def embed(self, table: Matrix, batch: Batch, scale: float = 1.0) -> Rows:
        out = self._tape.buffers.take(batch.inputs.count, table.num_inputs, torch.float32)
        job = rowwise.Embedding(out.data, table.panels, batch.token_ids, out.count, out.width, float(scale))
        return self._tape.add_rowwise(rowwise.embed, job, out)

    def look_up(self, table: Tensor, indexes: NDArray[np.int32], batch: Batch, add_to: Rows | None = None) -> Rows:
        out = add_to or self._tape.buffers.take(batch.inputs.count, table.shape[1], torch.float32)
        return self._gather(out, table, indexes, accumulates=add_to is not None)

    def replace_rows(self, x: Rows, table: Tensor, indexes: NDArray[np.int32]) -> Rows:
        return self._gather(x, table, indexes)

    def select_outputs(self, x: Rows, batch: Batch) -> Rows:
        out = self._tape.buffers.take(batch.outputs.count, x.width, x.data.dtype)
        return self._gather(out, x.data, batch.output_indexes)

    def rms_norm(self, x: Rows, weight: Tensor, eps: float, add_to: Rows | None = None) -> Rows:
        out = add_to or self._tape.buffers.take(x.count, x.width, self._row_dtype)
        bias = self.constant(torch.zeros(x.width))
        job = rowwise.Norm(out.data, x.data, weight, bias, x.count, x.width, float(eps), False, add_to is not None)
        return self._tape.add_rowwise(rowwise.normalize, job, out)

    def layer_norm(self, x: Rows, weight: Tensor, bias: Tensor, eps: float) -> Rows:
        out = self._tape.buffers.take(x.count, x.width, torch.float32)
        job = rowwise.Norm(out.data, x.data, weight, bias, x.count, x.width, float(eps), True, False)
        return self._tape.add_rowwise(rowwise.normalize, job, out)

    def gate(self, x: Rows, gates: Rows) -> Rows:
        return self._tape.add_rowwise(rowwise.gate, rowwise.Gate(x.data, gates.data, x.count, x.width), x)

    def linear(self, x: Rows, weight: Matrix, add_to: Rows | None = None, tokens: Tokens | None = None) -> Rows:
        out = add_to or self._tape.buffers.take(x.count, weight.num_outputs, torch.float32)
        return self._multiply(out, x, weight, tokens=tokens, accumulates=add_to is not None)

    def activated_linear(self, x: Rows, weight: Matrix, kind: Nonlinearity, tokens: Tokens | None = None) -> Rows:
        out = self._tape.buffers.take(x.count, weight.num_outputs, self._row_dtype)
        return self._multiply(out, x, weight, kind, tokens)

    def mix_experts(self, x: Rows, weights: Experts, kind: Nonlinearity, add_to: Rows) -> Rows:
        tape, scores = self._tape, self.linear(x, weights.router)
        pairs = len(x.data), weights.top_k
        routing = experts.Routing(
            *(scores.data, x.count, scores.width, weights.top_k, weights.renormalizes),
            *(np.zeros(pairs, np.int32), np.zeros(pairs, np.float32), np.zeros(pairs, np.int32)),
            *(np.zeros(math.prod(pairs), np.int32), np.zeros(1, np.int32)),
            *(np.zeros((math.prod(pairs), 3), np.int32), np.zeros(1, np.int32)),
        )
        tape.add_rowwise(experts.choose, routing, scores)
        tape.add_single(experts.sort_by_expert, routing)

        def rows(width: int, dtype: torch.dtype) -> Rows:
            return self._row_buffers(math.prod(pairs)).take(routing.num_rows, width, dtype)

        inputs = self._gather(rows(x.width, self._row_dtype), x.data, routing.sources)
        inner = rows(weights.gate_and_up.num_outputs, self._row_dtype)
        self._multiply(inner, inputs, weights.gate_and_up, kind, routing=routing)
        results = self._multiply(rows(x.width, torch.float32), inner, weights.down, routing=routing)
        return tape.add_rowwise(
            experts.combine, experts.Combination(add_to.data, results.data, routing, x.width), add_to
        )

    def rotate_and_store(self, qkv: Rows, layer: Attention, batch: Batch) -> Rows:
        queries = self._tape.buffers.take(qkv.count, layer.num_heads * layer.head_dim, self._row_dtype)
        norms = [norm for norm in (layer.query_norm, layer.key_norm) if norm is not None]
        job = rotary.Rotation(
            queries=queries.data,
            cache=layer.cache,
            qkv=qkv.data,
            num_tokens=qkv.count,
            rows=batch.inputs.rows,
            positions=batch.inputs.positions,
            block_tables=batch.tables_of(layer.cache_kind),
            rotation=layer.rotation,
            norms=self.constant(torch.stack(norms) if norms else torch.ones(2, layer.head_dim)),
            has_norms=bool(norms),
            eps=float(layer.norm_eps),
            query_scale=layer.scale * LOG2_E,
            num_kv_heads=layer.num_kv_heads,
            group=layer.num_heads // layer.num_kv_heads,
            head_dim=layer.head_dim,
        )
        return self._tape.add_rowwise(rotary.rotate_and_store, job, queries, layer.num_kv_heads)

    def attend(self, queries: Rows, layer: Attention, batch: Batch, tokens: Tokens) -> Rows:
        out = self._tape.buffers.take(queries.count, queries.width, self._row_dtype)
        group = layer.num_heads // layer.num_kv_heads
        max_tokens, shape = max(1, attention.BUNDLE_ROWS // group), (group, layer.head_dim)
        bundles = self._tape.bundles(tokens, batch, layer.cache_kind, layer.window or _NO_WINDOW, max_tokens)
        like = torch.empty(1, dtype=self._factor_dtype)
        job = attention.Attend(out.data, queries.data, layer.cache, bundles, self._zeros, like, *shape)
        self._tape.add(attention.attend, job, bundles.num_bundles, parts=layer.num_kv_heads)
        return out

    def recur(self, projected: Rows, layer: Recurrence, batch: Batch) -> Rows:
        tape, tokens, (num_taps, channels) = self._tape, batch.inputs, layer.taps.shape
        runs = tape.runs(tokens, tokens.rows, len(tokens.rows))
        places = recurrence.Places(runs, tokens.positions, batch.ends.positions, batch.tables_of(RecurrentState()))
        mixed = tape.buffers.take(tokens.count, channels, torch.float32)
        job = recurrence.Convolution(mixed.data, projected.data, layer.taps, layer.history, places, num_taps, channels)
        tape.add(recurrence.convolve, job, runs.num_runs, parts=math.ceil(channels / recurrence.CHANNELS_PER_TASK))
        out = tape.buffers.take(tokens.count, layer.num_heads * layer.value_dim, self._row_dtype)
        rule = recurrence.DeltaRule(
            *(out.data, mixed.data, projected.data, layer.states, places),
            *(layer.decay_rates, layer.decay_biases, layer.norm, self._zeros, float(layer.norm_eps)),
            *(layer.num_key_heads, layer.num_heads, layer.key_dim, layer.value_dim),
        )
        tape.add(recurrence.apply_delta_rule, rule, runs.num_runs, parts=layer.num_heads)
        return out

    def exchange(self, x: Rows, collective: Callable[[Tensor], None]) -> Rows:
        self._tape.add_callback(x, collective)
        return x

    def capture(self, forward: Callable[[Batch], Rows], batch: Batch) -> Callable[[], Tensor]:
        self._tape = Tape(self._team, self._row_buffers(len(batch.token_ids)))
        result = forward(batch)
        parts, count, columns = self._tape.finish(), result.count, result.data[:, : result.width]

        def run() -> Tensor:
            if batch.carried:
                batch.carried.write(torch.from_numpy(batch.token_ids))
            for part in parts:
                part()
            return columns[: count.item()]

        return run

    def close(self) -> None:
        self._team.close()

    def _row_buffers(self, capacity: int) -> RowBuffers:
        return self._buffers.setdefault(capacity, RowBuffers(capacity))

    def _gather(self, out: Rows, source: Tensor, indexes: NDArray[np.int32], *, accumulates: bool = False) -> Rows:
        job = rowwise.Gather(out.data, source, indexes, out.count, out.width, accumulates)
        return self._tape.add_rowwise(rowwise.gather, job, out)

    def _converted(self, x: Rows, dtype: torch.dtype) -> Rows:
        if x.data.dtype == dtype:
            return x
        out = self._row_buffers(len(x.data)).take(x.count, x.width, dtype)
        return self._tape.add_rowwise(rowwise.convert, rowwise.Conversion(out.data, x.data, x.count, x.width), out)

    def _multiply(
        self,
        out: Rows,
        x: Rows,
        weight: Matrix,
        kind: Nonlinearity | None = None,
        tokens: Tokens | None = None,
        *,
        accumulates: bool = False,
        routing: experts.Routing | None = None,
    ) -> Rows:
        tape, every = self._tape, np.arange(len(x.data), dtype=np.int32)
        x = self._converted(x, self._row_dtype)
        factors = self._converted(x, self._factor_dtype)
        shrunk = tape.buffers.take(x.count, MAX_JOINT_RANK, self._row_dtype)
        like = torch.empty(1, dtype=self.dtype)
        adapted = adapters.Adapters(
            weight.adapters, weight.first_ranks, tokens.adapters if tokens else every, shrunk.data, like
        )
        if tokens:
            runs = tape.runs(tokens, tokens.adapters, 4 * TILE_ROWS, ignored_key=0)
            num_words = math.ceil(x.width * self.dtype.itemsize / 4)
            tape.add(adapters.shrink, adapters.Shrink(adapted, runs, x.data, num_words, self._zeros), runs.num_runs)
        job = matmul.Product(
            out=out.data,
            x=factors.data,
            num_rows=x.count,
            panels=weight.panels,
            bands=routing.bands if routing else _NO_BANDS,
            has_bands=routing is not None,
            adapters=adapted,
            has_adapters=tokens is not None,
            nonlinearity=polynomial(kind),
            is_gated=weight.is_gated,
            accumulates=accumulates,
            zeros=self._zeros,
            sequels=matmul.panels_in_order(weight.panels),
        )
        tape.add_product(job, *((routing.num_bands, 1) if routing else (x.count, matmul.ROWS_PER_TASK)))
        return out
