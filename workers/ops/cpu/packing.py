"""Lays matrices out as the tile reads them."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from workers.ops.cpu.adapters import HALF_PANEL
from workers.ops.cpu.fixed_point import weight_units
from workers.ops.cpu.matmul import GATED_COLUMNS, Panels
from workers.ops.cpu.storage import Arena, round_up
from workers.ops.cpu.tile import STRIP_COLUMNS, TILE_COLUMNS
from workers.ops.cpu.vectors import LANES
from workers.ops.interface import ADAPTER_SLOTS

_WORDS = {1: (2, torch.int16), 2: (2, torch.int32), 4: (1, torch.int32)}
"""By the size of a value: how many a word holds, and an integer of the word's size."""
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Matrix:
    panels: Panels
    num_outputs: int
    num_inputs: int
    is_gated: bool
    adapters: NDArray[np.int64]
    first_ranks: NDArray[np.int16]
    """See `Adapters` for both."""
    adapter_memory: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


def pack_matrix(arena: Arena, dtype: torch.dtype, weight: Tensor, bias: Tensor | None, *, is_gated: bool) -> Matrix:
    """`weight` is [outputs, inputs], or [experts, outputs, inputs]. Integers have one scale for each output."""
    num_outputs, num_inputs = weight.shape[-2:]
    rows = _in_panel_order(weight, is_gated)
    per_matrix, rows = rows.shape[-2] // TILE_COLUMNS, rows.flatten(0, -2)
    rows, scales = (rows.to(dtype), torch.ones(len(rows))) if dtype.is_floating_point else _rounded(rows, dtype)
    weights = _in_words(arena, rows, STRIP_COLUMNS)
    bias = torch.zeros(len(rows)) if bias is None else _in_panel_order(bias.float().unsqueeze(1), is_gated).flatten()
    panels = Panels(
        weights.view(len(rows) // TILE_COLUMNS, -1, *weights.shape[1:]), scales, bias, per_matrix, weights.shape[1]
    )
    adapters = np.zeros((ADAPTER_SLOTS, 4), np.int64), np.zeros((ADAPTER_SLOTS, 2 * per_matrix), np.int16)
    return Matrix(panels, num_outputs // (1 + is_gated), num_inputs, is_gated, *adapters)


def set_adapter(matrix: Matrix, dtype: torch.dtype, slot: int, factors: tuple[Tensor, Tensor] | None) -> None:
    if factors is None:
        matrix.adapters[slot] = 0
        matrix.adapter_memory.pop(slot, None)
        return
    shrink, expand = factors
    # The expansion joins the sums before they are scaled.
    expand = _in_panel_order(expand, matrix.is_gated) / matrix.panels.scales.unsqueeze(1)
    halves = expand.view(-1, HALF_PANEL, len(shrink))
    ranks, is_used = torch.arange(len(shrink)), (halves != 0).any(dim=1)
    firsts = ranks.where(is_used, len(shrink)).amin(dim=1)
    width = max(1, int((ranks.where(is_used, 0).amax(dim=1) + 1 - firsts).max()))
    firsts = firsts.clamp(max=len(shrink) - width)
    kept = halves.gather(2, (firsts.view(-1, 1, 1) + ranks[:width]).expand(-1, HALF_PANEL, -1))

    arena = Arena(slab_bytes=0)
    # An odd width makes the last word read one rank more, times zero. One more row keeps that from being stale.
    shrink = _in_words(
        arena, pad(shrink, (0, 0, 0, round_up(len(shrink) + width % 2, LANES) - len(shrink))).to(dtype), LANES
    )
    expand = _in_words(arena, kept.flatten(0, 1).to(dtype), HALF_PANEL)
    matrix.adapter_memory[slot], matrix.first_ranks[slot] = (shrink, expand), firsts.numpy()
    matrix.adapters[slot] = shrink.data_ptr(), len(shrink), expand.data_ptr(), expand.shape[1]


def _rounded(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Whole numbers and their scales. A few rows at a time stay in the cache, and take little memory."""
    numbers, scales = torch.empty(rows.shape, dtype=dtype), torch.empty(len(rows))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        floats = rows[some].to(torch.float32, copy=True)
        scales[some] = weight_units(floats) if dtype == torch.int16 else floats.abs().amax(dim=1).clamp(min=1e-20) / 127
        numbers[some] = floats.div_(scales[some, None]).round_()
    return numbers, scales


def _in_panel_order(rows: Tensor, is_gated: bool) -> Tensor:
    """Pad the outputs to whole panels, with each gate beside its partner."""
    *experts, num_outputs, num_inputs = rows.shape
    if not is_gated:
        return pad(rows, (0, 0, 0, -num_outputs % TILE_COLUMNS)) if num_outputs % TILE_COLUMNS else rows
    halves = pad(rows.reshape(*experts, 2, -1, num_inputs), (0, 0, 0, -(num_outputs // 2) % GATED_COLUMNS))
    return halves.view(*experts, 2, -1, GATED_COLUMNS, num_inputs).transpose(-4, -3).flatten(-4, -2)


def _in_words(arena: Arena, rows: Tensor, width: int) -> Tensor:
    """[outputs, inputs] becomes [outputs / width, word, width, inputs in a word]."""
    per_word, word_type = _WORDS[rows.itemsize]
    rows = (pad(rows, (0, 1)) if rows.shape[1] % per_word else rows).contiguous()
    words = rows.view(word_type).view(len(rows) // width, width, -1).mT
    packed = arena.zeros(*words.shape, per_word, dtype=rows.dtype)
    packed.view(word_type).squeeze(3).copy_(words)
    return packed
