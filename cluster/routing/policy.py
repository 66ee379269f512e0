"""Chooses the engine for a call. A pure function of what the router knows, so it can be tested and simulated."""

from collections.abc import Sequence
from typing import NamedTuple

from engine_core.messages import EngineInfo, EngineLoad


class Candidate(NamedTuple):
    info: EngineInfo
    load: EngineLoad
    """As last reported, plus what this router has sent since."""


def least_loaded(candidates: Sequence[Candidate]) -> int:
    """Return the index of the engine with the smallest share of its rows spoken for, then the least left to compute."""

    def burden(index: int) -> tuple[float, int]:
        info, load = candidates[index]
        return (load.running + load.waiting) / info.max_num_seqs, load.pending_tokens

    return min(range(len(candidates)), key=burden)
