"""The operations over whole rows of logits that a device gives the sampler."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

GREEDY_BELOW = 1e-5
"""Temperatures under this take the likeliest token; on a tie, the lowest id."""

NO_TOKEN_LEFT = -1
"""Drawn from a row whose logits are all minus infinity."""

NOT_A_NUMBER = -2
"""Drawn from a row that holds a NaN or plus infinity."""

LOWEST_LOGPROB = -9999.0


class Draw(NamedTuple):
    """How to draw from one row of logits. A token's noise is a hash of (seed, choice, position, token id)."""

    row: int
    seed: int
    choice: int
    position: int
    temperature: float
    top_k: int
    """0 is off; otherwise less than the vocabulary."""
    top_p: float
    min_p: float


class Scores(NamedTuple):
    """For each of `n` rows of logits. A token's logprob is `logit - log_total`, in float32."""

    log_totals: NDArray[np.float32]
    """[n]. Not finite if the row holds a NaN."""
    top_token_ids: NDArray[np.int32]
    """[n, count], best first; on a tie, the lowest id."""
    top_logits: NDArray[np.float32]
    """[n, count]"""


class SamplingKernels(Protocol):
    """`logits` is float32 [rows, vocabulary], with any row stride. No row's result depends on another row."""

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """Apply temperature, min-p, top-k and top-p, and draw a token for each. `logits` is left as it is.

        The result is a new int32 tensor on the logits' device, and this does not wait for it.
        """

    def score(self, logits: Tensor, rows: Sequence[int], count: int) -> Scores:
        """Find the log of the softmax's denominator, and the `count` best tokens (at most the vocabulary)."""

    def mask(self, logits: Tensor, rows: Sequence[int], allowed: NDArray[np.int32]) -> None:
        """In place, set to minus infinity each logit of `rows[i]` whose bit in `allowed[i]` is 0.

        `allowed` is [len(rows), ceil(vocabulary / 32)], and token t is bit `t % 32` of word `t // 32`.
        """
