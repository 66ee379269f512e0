"""LoRA adapters. Each takes only the memory of its own rank, and the kernels find it by its address."""

import math
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from sampling.transfer import upload
from workers.batch import Tokens
from workers.ops.gpu import low_rank
from workers.ops.interface import ADAPTER_SLOTS

_ROWS, _RANKS, _COLUMNS = 32, 16, 128


class Spans:
    """The tokens of one step that have adapters. It is read from the host's arrays, so no graph may hold it."""

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        spans, stop = [], 0
        for slot, run in groupby(tokens.adapters[: tokens.count[0]].tolist()):
            start, stop = stop, stop + len(list(run))
            if slot:
                spans += [(first, min(first + _ROWS, stop), slot) for first in range(start, stop, _ROWS)]
        self.slots = {slot for _, _, slot in spans}
        self.table = upload(np.array(spans, np.int64), device) if spans else None


class Adapters:
    """Those of one matrix."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._directory = torch.zeros(ADAPTER_SLOTS, 2, dtype=torch.int64, device=device)
        self._factors: dict[int, Tensor] = {}

    def set(self, slot: int, factors: tuple[Tensor, Tensor] | None) -> None:
        """All threads queue on the default stream, so memory is reused only after the kernels that read it."""
        self._factors.pop(slot, None)
        entry = 0, 0
        if factors:
            joined = upload(torch.cat([factors[0], factors[1].T], dim=1).float().numpy(), self._device)
            joined = self._factors[slot] = joined.to(self._dtype, copy=True).contiguous()
            entry = joined.data_ptr(), len(joined)
        self._directory[slot].copy_(upload(np.array(entry, np.int64), self._device))

    def add(self, out: Tensor, x: Tensor, spans: Spans) -> None:
        ranks = [len(self._factors[slot]) for slot in spans.slots if slot in self._factors]
        if spans.table is None or not ranks:
            return
        tiles = math.ceil(max(ranks) / _RANKS)
        low = x.new_empty(len(x), tiles * _RANKS)
        rest = spans.table, self._directory, low.shape[1], x.shape[1], out.shape[1], _ROWS, _RANKS, _COLUMNS
        low_rank.shrink[len(spans.table), tiles](low, x, *rest)
        low_rank.expand[len(spans.table), math.ceil(out.shape[1] / _COLUMNS)](out, low, *rest)
