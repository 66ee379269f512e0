"""The sampling kernels in plain torch: the definition that the fast ones are tested against."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampling.kernels import GREEDY_BELOW, NO_TOKEN_LEFT, NOT_A_NUMBER, Draw, Scores
from workers.ops.noise import draw_key, token_bits


class ReferenceSampling:
    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        token_ids = [_draw_one(logits[draw.row].cpu(), draw) for draw in draws]
        return torch.tensor(token_ids, dtype=torch.int32, device=logits.device)

    def score(self, logits: Tensor, rows: Sequence[int], count: int) -> Scores:
        chosen = logits[list(rows)].cpu()
        totals = np.array([row.double().logsumexp(0).item() for row in chosen], np.float32)
        ranked, token_ids = chosen.sort(dim=1, descending=True, stable=True)
        return Scores(totals, token_ids[:, :count].int().numpy(), ranked[:, :count].numpy())

    def mask(self, logits: Tensor, rows: Sequence[int], allowed: NDArray[np.int32]) -> None:
        bits = np.unpackbits(np.ascontiguousarray(allowed).view(np.uint8), axis=1, bitorder="little")
        banned = torch.from_numpy(bits[:, : logits.shape[1]] == 0).to(logits.device)
        logits[list(rows)] = logits[list(rows)].masked_fill(banned, -torch.inf)


def truncated_weights(logits: Tensor, draw: Draw) -> Tensor:
    """Each token's chance, up to a factor. Tokens that tie with the last one kept are kept too."""
    weights = ((logits.double() - logits.max()) / draw.temperature).exp()
    weights[weights < draw.min_p] = 0
    if draw.top_k:
        weights[weights < weights.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[(mass < draw.top_p * mass[-1]).sum()]] = 0
    return weights


def _draw_one(logits: Tensor, draw: Draw) -> int:
    best = logits.max().item()
    if not best < torch.inf:
        return NOT_A_NUMBER
    if best == -torch.inf:
        return NO_TOKEN_LEFT
    if draw.temperature < GREEDY_BELOW:
        return int(logits.argmax())
    key_high, key_low = divmod(draw_key(draw), 2**32)
    bits = token_bits(np.arange(len(logits), dtype=np.uint32), key_low, key_high)  # type: ignore[no-untyped-call]
    uniform = (bits + 0.5) / 2**32
    return int(np.argmax(truncated_weights(logits, draw).numpy() / -np.log1p(-uniform)))
