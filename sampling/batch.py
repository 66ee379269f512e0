"""Applies many rows' edits and penalties to a step's logits, in a few tensor operations."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampling.kernels import SamplingKernels
from sampling.penalties import Penalties
from sampling.processors.edits import Edits
from sampling.transfer import upload


class LogitsBatch:
    """Token ids must be inside the vocabulary: one beyond it would reach into another row."""

    def __init__(self, logits: Tensor, kernels: SamplingKernels) -> None:
        self._logits = logits
        self._kernels = kernels
        self._stride = logits.stride(0)
        # Indexing one dimension is several times faster than indexing two.
        self._flat = logits.as_strided(((logits.shape[0] - 1) * self._stride + logits.shape[1],), (1,))

    def edit(self, edits: Sequence[tuple[int, Edits]]) -> None:
        """Each pair is a row of the logits and what to do to it."""
        if forced := [row * self._stride + each.forced for row, each in edits if each.forced is not None]:
            places = self._tensor(np.array(forced))
            # Clamping makes a banned token's logit 0, but lets a NaN through to be reported.
            self._flat.index_copy_(0, places, self._flat.index_select(0, places).clamp_(0, 0))
        if masks := {row: each.mask for row, each in edits if each.mask is not None}:
            self._kernels.mask(self._logits, list(masks), np.concatenate(list(masks.values())).reshape(len(masks), -1))
        if biased := {row: each.biased for row, each in edits if each.biased}:
            self._flat.index_add_(0, self._places(biased), self._floats([each.biases for _, each in edits]))
        if banned := {row: each.banned for row, each in edits if each.banned}:
            self._flat.index_fill_(0, self._places(banned), -torch.inf)

    def penalize(self, penalties: Sequence[tuple[int, Penalties]]) -> None:
        seen = {row: each.token_ids for row, each in penalties if each.token_ids}
        if not seen:
            return
        places = self._places(seen)
        values = self._flat.index_select(0, places)
        if any(each.repetition != 1 for _, each in penalties):
            factors = np.array([each.repetition for _, each in penalties], np.float32)
            repetition = self._tensor(factors.repeat([len(each.token_ids) for _, each in penalties]))
            # One of the two terms is zero. This is several times faster than `where`, which branches on each sign.
            values = values.clamp(min=0).div_(repetition).add_(values.clamp_(max=0).mul_(repetition))
        self._flat.index_copy_(0, places, values.sub_(self._floats([each.deductions for _, each in penalties])))

    def _places(self, token_ids: "dict[int, array[int]]") -> Tensor:
        starts = np.array(list(token_ids)) * self._stride
        places = starts.repeat([len(each) for each in token_ids.values()])
        places += np.frombuffer(b"".join(token_ids.values()), np.int64)
        return self._tensor(places)

    def _floats(self, parts: "Sequence[array[float]]") -> Tensor:
        return self._tensor(np.frombuffer(bytearray().join(parts), np.float32))

    def _tensor(self, values: NDArray[np.int64] | NDArray[np.float32]) -> Tensor:
        return upload(values, self._logits.device)
