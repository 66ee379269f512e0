"""Memory for the CPU kernels: aligned, on huge pages, with weights laid out in the order of their use."""

import math
import weakref
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.ops.cpu.tile import TILE_COLUMNS

_PAGE_BYTES = 4096
_OVERREAD_BYTES = 1024
"""Kernels read whole vectors and tiles, even where a row ends sooner."""


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Arena:
    """Hands out zeroed tensors, one after another. NumPy asks for huge pages, and memory is taken only when touched."""

    def __init__(self, slab_bytes: int = 2**28) -> None:
        self._slab_bytes = slab_bytes
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size + _OVERREAD_BYTES > len(self._rest):
            slab = np.zeros(max(size, self._slab_bytes) + 2 * _PAGE_BYTES, np.uint8)
            self._rest = torch.from_numpy(slab[-slab.ctypes.data % _PAGE_BYTES :])
        taken, self._rest = self._rest[:size], self._rest[round_up(size, 64) :]
        return taken.view(dtype).view(shape)


@dataclass(frozen=True)
class Rows:
    """Activations: the first `count[0]` rows and `width` columns of `data`."""

    data: Tensor
    count: NDArray[np.int32]
    width: int


class RowBuffers:
    """Buffers for activations. One is handed out again once the model has let go of it, so few are in the cache."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._arena = Arena()
        self._free: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def take(self, count: NDArray[np.int32], width: int, dtype: torch.dtype) -> Rows:
        free = self._free[width, dtype]
        # The extra columns keep a tile's rows from falling into one set of the cache.
        stride = round_up(width, TILE_COLUMNS) + TILE_COLUMNS // 2
        rows = Rows(free.pop() if free else self._arena.zeros(self._capacity, stride, dtype=dtype), count, width)
        weakref.finalize(rows, free.append, rows.data)
        return rows
