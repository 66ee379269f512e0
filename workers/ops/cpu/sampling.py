"""The sampling kernels, with no sort: a few passes over each row, one row to a task."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampling.kernels import GREEDY_BELOW, NO_TOKEN_LEFT, NOT_A_NUMBER, Draw, Scores
from workers.ops import noise
from workers.ops.cpu.compiler import native
from workers.ops.cpu.threads import Program, Stage, Team
from workers.ops.cpu.vectors import (
    LANES,
    LOG2_E,
    Vector,
    any_lane,
    exp2,
    fma,
    lane,
    lane_numbers,
    load,
    max_lane,
    maximum,
    reinterpret,
    splat,
    store,
    sum_lanes,
    to_floats,
    where,
)
from workers.ops.cpu.views import View, local

_token_bits: Callable[[Vector, int, int], Vector] = native(noise.token_bits)
_ROWS_PER_THREAD = 4
"""Waking a thread for fewer takes longer than it saves."""
_BITS_OF_ONE = 0x3F800000


class CpuSampling:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._programs: dict[Callable[[Any, int], None], Program] = {}
        # Compile now, so that no request waits for it.
        nothing = torch.empty(0, 1)
        self.draw(nothing, [])
        self.score(nothing, [], 0)
        self.mask(nothing, [], np.empty((0, 1), np.int32))

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        # Every entry is a whole number below 2**32 or a float, so float64 holds them all.
        settings = [(draw.row, *divmod(noise.draw_key(draw), 2**32), *draw[4:]) for draw in draws]
        token_ids = np.empty(len(draws), np.int32)
        job = _Draws(token_ids, logits, logits.shape[1], np.array(settings, np.float64).reshape(-1, 7))
        self._run(_draw, job, len(draws))
        return torch.from_numpy(token_ids)

    def score(self, logits: Tensor, rows: Sequence[int], count: int) -> Scores:
        shape = (len(rows), min(count, logits.shape[1]))
        scores = Scores(np.empty(len(rows), np.float32), np.empty(shape, np.int32), np.empty(shape, np.float32))
        self._run(_score, _Scoring(scores, logits, logits.shape[1], np.array(rows, np.int32), shape[1]), len(rows))
        return scores

    def mask(self, logits: Tensor, rows: Sequence[int], allowed: NDArray[np.int32]) -> None:
        self._run(_mask, _Masks(logits, logits.shape[1], np.array(rows, np.int32), allowed), len(rows))

    def _run(self, kernel: Callable[[Any, int], None], job: Any, num_rows: int) -> None:
        if (program := self._programs.get(kernel)) is None:
            program = self._programs[kernel] = Program([Stage(kernel, job, np.zeros(1, np.int32))])
        (stage,) = program.stages
        stage.call.replace_job(job)
        stage.count[0] = num_rows
        self._team.run(program, 1 + num_rows // _ROWS_PER_THREAD)


class _Draws(NamedTuple):
    token_ids: View
    logits: View
    size: int
    settings: View


class _Scoring(NamedTuple):
    scores: Scores
    logits: View
    size: int
    rows: View
    num_best: int


class _Masks(NamedTuple):
    logits: View
    size: int
    rows: View
    allowed: View


@native
def _draw(job: _Draws, task: int) -> None:
    settings, size = job.settings[task], job.size
    row = local(np.float32, 1, size + LANES)[0]
    best = _copy_and_find_best(row, job.logits[int(settings[0])], size)
    if best == -np.inf or np.isnan(best):
        job.token_ids[task] = NOT_A_NUMBER if np.isnan(best) else NO_TOKEN_LEFT
        return
    temperature, top_k, top_p, min_p = settings[3], settings[4], settings[5], settings[6]
    if temperature < GREEDY_BELOW:
        job.token_ids[task] = _first_equal(row, best)
        return
    total = _to_weights(row, size, best, temperature, min_p)
    floor = 0.0
    if top_k:
        floor = _just_below_kth(row, size, top_k)
        total = _mass_above(row, size, floor)
    # The first token to arrive among those in the nucleus is the first of all, unless that one is outside it. Then so
    # is every token no likelier, and the race is run again without them.
    while True:
        token_id = _race(row, size, floor, int(settings[2]), int(settings[1]))
        floor = row[token_id]
        if top_p >= 1 or floor == 1 or _mass_above(row, size, floor) < top_p * total:
            job.token_ids[task] = token_id
            return


@native
def _copy_and_find_best(row: View, logits: View, size: int) -> float:
    """Pad the copy to whole vectors. The result is NaN if any logit is NaN or plus infinity."""
    whole = size // LANES * LANES
    store(row, whole, splat(-np.inf))
    for token_id in range(whole, size):
        row[token_id] = logits[token_id]
    best, spoiled = splat(-np.inf), splat(0.0)
    for start in range(0, size, LANES):
        values = load(logits if start < whole else row, start)
        store(row, start, values)
        best, spoiled = maximum(values, best), where(values < np.inf, spoiled, np.nan)
    return max_lane(best) + sum_lanes(spoiled)  # type: ignore[no-any-return]


@native
def _first_equal(row: View, value: float) -> int:
    token_id = 0
    while not any_lane(load(row, token_id) == value):
        token_id += LANES
    while row[token_id] != value:
        token_id += 1
    return token_id


@native
def _to_weights(row: View, size: int, best: float, temperature: float, min_p: float) -> float:
    """In place, so that the best token weighs exactly 1. Returns the sum."""
    total = splat(0.0)
    for start in range(0, size, LANES):
        weights = exp2((load(row, start) - best) * (LOG2_E / temperature))
        weights = where(weights < min_p, 0.0, weights)
        store(row, start, weights)
        total += weights
    return float(sum_lanes(total))


@native
def _mass_above(row: View, size: int, floor: float) -> float:
    total = splat(0.0)
    for start in range(0, size, LANES):
        total += where(load(row, start) > floor, load(row, start), 0.0)
    return float(sum_lanes(total))


@native
def _with_bits(bits: int) -> Vector:
    return reinterpret(lane_numbers() * 0 + bits)


@native
def _just_below_kth(row: View, size: int, k: float) -> Any:
    """A floor that the k heaviest are above, and any that tie with the last. Positive floats order like their bits."""
    low, high = 0, _BITS_OF_ONE
    while high - low > 1:
        middle, counts = (low + high) // 2, splat(0.0)
        for start in range(0, size, LANES):
            counts += where(load(row, start) > _with_bits(middle), 1.0, 0.0)
        if sum_lanes(counts) < k:
            high = middle
            continue
        low = middle
        if sum_lanes(counts) == k:
            break
    return lane(_with_bits(low), 0)


@native
def _race(row: View, size: int, floor: float, key_low: int, key_high: int) -> int:
    """The first token to arrive, among those that weigh more than `floor`."""
    winner, speed = 0, 0.0
    for start in range(0, size, LANES):
        weights = load(row, start)
        bits = _token_bits(lane_numbers() + start, key_low, key_high)
        # A waiting time is at least its uniform number, which rules out nearly every token without a logarithm.
        needed = maximum(fma(to_floats(bits >> 8), speed * 0.999 / 2**24, 0.0), splat(floor))
        if any_lane(weights > needed):
            for index in range(LANES):
                if lane(weights, index) > lane(needed, index):
                    own_speed = lane(weights, index) / -np.log1p((lane(bits, index) + 0.5) / -(2**32))
                    if own_speed > speed:
                        winner, speed = start + index, own_speed
    return winner


@native
def _score(job: _Scoring, task: int) -> None:
    size, count = job.size, job.num_best
    row = local(np.float32, 1, size + LANES)[0]
    best = _copy_and_find_best(row, job.logits[job.rows[task]], size)
    token_ids, logits = job.scores.top_token_ids[task], job.scores.top_logits[task]
    for start in range(0, size if count else 0, LANES):
        if start >= count and not any_lane(load(row, start) > logits[count - 1]):
            continue
        for token_id in range(start, min(start + LANES, size)):
            place = min(token_id, count)
            while place and row[token_id] > logits[place - 1]:
                if place < count:
                    token_ids[place], logits[place] = token_ids[place - 1], logits[place - 1]
                place -= 1
            if place < count:
                token_ids[place], logits[place] = token_id, row[token_id]
    job.scores.log_totals[task] = best + np.log(_to_weights(row, size, best, 1.0, 0.0))


@native
def _mask(job: _Masks, task: int) -> None:
    logits, allowed = job.logits[job.rows[task]], job.allowed[task]
    for start in range(0, job.size - LANES + 1, LANES):
        is_banned = (allowed[start // 32] >> start % 32 >> lane_numbers()) & 1 == 0
        store(logits, start, where(is_banned, -np.inf, load(logits, start)))
    for token_id in range(job.size // LANES * LANES, job.size):
        if not allowed[token_id // 32] >> token_id % 32 & 1:
            logits[token_id] = -np.inf
