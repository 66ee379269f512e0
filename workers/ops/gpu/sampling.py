"""Launches the sampling kernels. Only `score` waits for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampling.kernels import Draw, Scores
from sampling.transfer import upload
from workers.ops.gpu import draws as kernels
from workers.ops.gpu.tiling import Tiling, padded
from workers.ops.noise import draw_key

_WARPS = 16


class TritonSampling:
    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        whole = np.array([(draw.row, *divmod(draw_key(draw), 2**32), draw.top_k) for draw in draws], np.uint32)
        real = np.array([(draw.temperature, draw.top_p, draw.min_p) for draw in draws], np.float32)
        settings = upload(np.hstack([whole.view(np.int32), real.view(np.int32)]), logits.device)
        token_ids = logits.new_empty(len(draws), dtype=torch.int32)
        kernels.draw[(len(draws),)](token_ids, *_layout(logits), settings, self._stride(logits), num_warps=_WARPS)
        return token_ids

    def score(self, logits: Tensor, rows: Sequence[int], count: int) -> Scores:
        count = min(count, logits.shape[1])
        shape = len(rows), max(count, 1)  # An empty tensor has no address.
        totals, best = logits.new_empty(len(rows)), logits.new_empty(shape)
        token_ids, chosen = logits.new_empty(shape, dtype=torch.int32), upload(np.array(rows, np.int32), logits.device)
        kernels.score[(len(rows),)](
            totals, token_ids, best, *_layout(logits), chosen, shape[1], self._stride(logits), num_warps=_WARPS
        )
        return Scores(totals.cpu().numpy(), token_ids.cpu().numpy()[:, :count], best.cpu().numpy()[:, :count])

    def mask(self, logits: Tensor, rows: Sequence[int], allowed: NDArray[np.int32]) -> None:
        stride, chosen = self._stride(logits), upload(np.array(rows, np.int32), logits.device)
        kernels.mask[len(rows), -(-logits.shape[1] // stride)](
            *_layout(logits), chosen, upload(allowed, logits.device), allowed.shape[1], stride, num_warps=_WARPS
        )

    def _stride(self, logits: Tensor) -> int:
        return min(self._tiling.logits, padded(logits.shape[1]))


def _layout(logits: Tensor) -> tuple[Tensor, int, int]:
    return logits, logits.stride(0), logits.shape[1]
