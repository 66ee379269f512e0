"""Lays matrices out as the tile reads them."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from workers.ops.cpu.matmul import GATED_COLUMNS, Panels
from workers.ops.cpu.storage import Arena
from workers.ops.cpu.tile import TILE_COLUMNS
from workers.ops.cpu.vectors import LANES
from workers.ops.interface import ADAPTER_SLOTS

_WORDS = {torch.int8: (2, torch.int16), torch.bfloat16: (2, torch.int32), torch.float32: (1, torch.int32)}
"""How many values a word holds, and an integer of its size."""


@dataclass(frozen=True)
class Matrix:
    panels: Panels
    num_outputs: int
    num_inputs: int
    is_gated: bool
    adapters: NDArray[np.int64] = field(default_factory=lambda: np.zeros((ADAPTER_SLOTS, 3), np.int64))
    """See `Adapters.table`."""
    adapter_memory: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


def pack_matrix(arena: Arena, dtype: torch.dtype, weight: Tensor, bias: Tensor | None, *, is_gated: bool) -> Matrix:
    """`weight` is [outputs, inputs], or [experts, outputs, inputs]. int8 has one scale for each output."""
    num_outputs, num_inputs = weight.shape[-2:]
    rows = _in_panel_order(weight, is_gated)
    per_matrix, rows = rows.shape[-2] // TILE_COLUMNS, rows.flatten(0, -2)
    scales = torch.ones(len(rows))
    if dtype == torch.int8:
        scales = rows.abs().amax(dim=1).float().clamp(min=1e-20) / 127
        rows = (rows / scales.unsqueeze(1)).round_()
    weights = _in_words(arena, rows.to(dtype), TILE_COLUMNS)
    bias = torch.zeros(len(rows)) if bias is None else _in_panel_order(bias.float().unsqueeze(1), is_gated).flatten()
    panels = Panels(weights, scales, bias, per_matrix, weights.shape[1])
    return Matrix(panels, num_outputs // (1 + is_gated), num_inputs, is_gated)


def set_adapter(matrix: Matrix, dtype: torch.dtype, slot: int, factors: tuple[Tensor, Tensor] | None) -> None:
    if factors is None:
        matrix.adapters[slot] = 0
        matrix.adapter_memory.pop(slot, None)
        return
    shrink, expand = factors
    # The expansion joins the sums before they are scaled.
    expand = _in_panel_order(expand, matrix.is_gated) / matrix.panels.scales.unsqueeze(1)
    arena = Arena(slab_bytes=0)
    shrink = _in_words(arena, pad(shrink, (0, 0, 0, -len(shrink) % LANES)).to(dtype), LANES)
    expand = _in_words(arena, expand.to(dtype), TILE_COLUMNS)
    matrix.adapter_memory[slot] = shrink, expand
    matrix.adapters[slot] = shrink.data_ptr(), expand.data_ptr(), expand.shape[1] * expand.shape[3]


def _in_panel_order(rows: Tensor, is_gated: bool) -> Tensor:
    """Pad the outputs to whole panels, with each gate beside its partner."""
    *experts, num_outputs, num_inputs = rows.shape
    if not is_gated:
        return pad(rows, (0, 0, 0, -num_outputs % TILE_COLUMNS)) if num_outputs % TILE_COLUMNS else rows
    halves = pad(rows.reshape(*experts, 2, -1, num_inputs), (0, 0, 0, -(num_outputs // 2) % GATED_COLUMNS))
    return halves.view(*experts, 2, -1, GATED_COLUMNS, num_inputs).transpose(-4, -3).flatten(-4, -2)


def _in_words(arena: Arena, rows: Tensor, width: int) -> Tensor:
    """[outputs, inputs] becomes [outputs / width, word, width, inputs in a word]."""
    per_word, word_type = _WORDS[rows.dtype]
    rows = (pad(rows, (0, 1)) if rows.shape[1] % per_word else rows).contiguous()
    words = rows.view(word_type).view(len(rows) // width, width, -1).mT
    packed = arena.zeros(*words.shape, per_word, dtype=rows.dtype)
    packed.view(word_type).squeeze(3).copy_(words)
    return packed
