"""The model's own log-probabilities, from logits that nothing has edited."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine_core.messages import TokenLogprobs
from sampling.kernels import LOWEST_LOGPROB, SamplingKernels


class RawScores:
    """Scores some rows of logits now, to give the logprobs of their tokens once those are known.

    `logits` must stay as it is until then.
    """

    def __init__(self, kernels: SamplingKernels, logits: Tensor, rows: Sequence[int], counts: Sequence[int]) -> None:
        self._logits = logits
        self._rows = list(rows)
        self._counts = counts
        self._scores = kernels.score(logits, rows, min(max(counts), logits.shape[1]))
        self.are_numbers: list[bool] = np.isfinite(self._scores.log_totals).tolist()

    def of(self, token_ids: Sequence[int]) -> list[TokenLogprobs]:
        """One token for each row."""
        chosen = self._logits[self._rows, list(token_ids)].cpu().numpy()
        logprobs = self._normalize(np.column_stack((chosen, self._scores.top_logits)))
        return [
            TokenLogprobs(row[0], top_token_ids[:count], row[1 : 1 + count])
            for row, top_token_ids, count in zip(
                logprobs, self._scores.top_token_ids.tolist(), self._counts, strict=True
            )
        ]

    def _normalize(self, logits: NDArray[np.float32]) -> list[list[float]]:
        with np.errstate(invalid="ignore", over="ignore"):
            logprobs = logits - self._scores.log_totals[:, None]
        # Unlike `maximum`, `fmax` also replaces NaN.
        finite: list[list[float]] = np.minimum(np.fmax(logprobs, LOWEST_LOGPROB), 0).tolist()
        return finite
