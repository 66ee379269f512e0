# mypy: ignore-errors
"""The sampling kernels, with no sort: a program makes a few passes over one row of logits, STRIDE at a time."""

from types import FunctionType

import triton
import triton.language as tl

from sampling.kernels import GREEDY_BELOW, NO_TOKEN_LEFT, NOT_A_NUMBER
from workers.ops import noise

_GREEDY_BELOW = tl.constexpr(GREEDY_BELOW)
_NO_TOKEN_LEFT = tl.constexpr(NO_TOKEN_LEFT)
_NOT_A_NUMBER = tl.constexpr(NOT_A_NUMBER)
_LOG2_E = tl.constexpr(1.4426950408889634)
_BITS_OF_ONE = tl.constexpr(0x3F800000)

# The interpreter looks for Triton's language among a function's globals.
_token_bits = triton.jit(FunctionType(noise.token_bits.__code__, globals()))


@triton.jit
def draw(token_ids, logits, row_stride, size, settings, STRIDE: tl.constexpr):
    """`settings` is [draw, 7] words: the row, the key's high and low halves, top-k; temperature, top-p, min-p."""
    own = settings + tl.program_id(0) * 7
    row = logits + tl.load(own).to(tl.int64) * row_stride
    key_high, key_low = tl.load(own + 1).to(tl.uint32, bitcast=True), tl.load(own + 2).to(tl.uint32, bitcast=True)
    top_k, temperature = tl.load(own + 3), tl.load(own + 4).to(tl.float32, bitcast=True)
    top_p, min_p = tl.load(own + 5).to(tl.float32, bitcast=True), tl.load(own + 6).to(tl.float32, bitcast=True)

    best, token_id = _best_after(row, size, float("inf"), -1, STRIDE)
    if best == float("inf"):
        token_id = tl.full([], _NOT_A_NUMBER, tl.int32)
    elif best == float("-inf"):
        token_id = tl.full([], _NO_TOKEN_LEFT, tl.int32)
    elif temperature >= _GREEDY_BELOW:
        # A token is in the race if it weighs more than `floor`. Positive floats order like their bits.
        gain = _LOG2_E / temperature
        floor_bits = tl.maximum(min_p.to(tl.int32, bitcast=True), 1) - 1
        if top_k > 0:
            floor_bits = _just_below_kth(row, size, best, gain, floor_bits, top_k, STRIDE)
        floor = floor_bits.to(tl.float32, bitcast=True)
        token_id, weight, total = _race(row, size, best, gain, floor, key_low, key_high, STRIDE)
        # The first token to arrive among those in the nucleus is the first of all, unless that one is outside it. Then
        # so is every token no likelier, and the race is run again without them.
        is_in_doubt = (top_p < 1) & (weight < 1)
        while is_in_doubt:
            rival, weight, mass = _race(row, size, best, gain, weight, key_low, key_high, STRIDE)
            is_outside = mass >= top_p * total
            token_id = tl.where(is_outside, rival, token_id)
            is_in_doubt = is_outside & (weight < 1)
    tl.store(token_ids + tl.program_id(0), token_id)


@triton.jit(do_not_specialize=["count"])
def score(log_totals, top_token_ids, top_logits, logits, row_stride, size, rows, count, STRIDE: tl.constexpr):
    index = tl.program_id(0)
    row = logits + tl.load(rows + index).to(tl.int64) * row_stride
    logit, token_id = _best_after(row, size, float("inf"), -1, STRIDE)
    totals = tl.zeros([STRIDE], tl.float32)
    for start in range(0, size, STRIDE):
        totals += _weights(row, start + tl.arange(0, STRIDE), size, logit, _LOG2_E)
    tl.store(log_totals + index, logit + tl.log(tl.sum(totals, 0)))
    for place in range(count):
        if place > 0:
            logit, token_id = _best_after(row, size, logit, token_id, STRIDE)
        tl.store(top_token_ids + index * count + place, token_id)
        tl.store(top_logits + index * count + place, logit)


@triton.jit
def mask(logits, row_stride, size, rows, allowed, num_words, STRIDE: tl.constexpr):
    index, token_ids = tl.program_id(0), tl.program_id(1) * STRIDE + tl.arange(0, STRIDE)
    words = tl.load(allowed + index * num_words + token_ids // 32, token_ids < size, -1)
    row = logits + tl.load(rows + index).to(tl.int64) * row_stride
    tl.store(row + token_ids, float("-inf"), (words >> token_ids % 32 & 1) == 0)


@triton.jit
def _best_after(row, size, last_logit, last_token_id, STRIDE: tl.constexpr):
    """The next token in the ranking, where ties go to the lowest id and NaN counts as plus infinity."""
    bests, winners = tl.full([STRIDE], float("-inf"), tl.float32), tl.full([STRIDE], -1, tl.int32)
    for start in range(0, size, STRIDE):
        token_ids = start + tl.arange(0, STRIDE)
        values = tl.load(row + token_ids, token_ids < size, 0.0)
        values = tl.where(values == values, values, float("inf"))
        is_later = (values < last_logit) | ((values == last_logit) & (token_ids > last_token_id))
        wins = (token_ids < size) & is_later & ((values > bests) | (winners < 0))
        bests, winners = tl.where(wins, values, bests), tl.where(wins, token_ids, winners)
    best = tl.max(bests, 0)
    return best, tl.min(tl.where((bests == best) & (winners >= 0), winners, size), 0)


@triton.jit
def _weights(row, token_ids, size, best, gain):
    """The best token weighs exactly 1."""
    return tl.exp2((tl.load(row + token_ids, token_ids < size, float("-inf")) - best) * gain)


@triton.jit
def _just_below_kth(row, size, best, gain, low, k, STRIDE: tl.constexpr):
    """The bits of a floor, no lower than `low`, that the k heaviest are above, and any that tie with the last."""
    high = tl.full([], _BITS_OF_ONE, tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        counts = tl.zeros([STRIDE], tl.int32)
        for start in range(0, size, STRIDE):
            weights = _weights(row, start + tl.arange(0, STRIDE), size, best, gain)
            counts += (weights > middle.to(tl.float32, bitcast=True)).to(tl.int32)
        count = tl.sum(counts, 0)
        low, high = tl.where(count >= k, middle, low), tl.where(count <= k, middle, high)
    return low


@triton.jit
def _race(row, size, best, gain, floor, key_low, key_high, STRIDE: tl.constexpr):
    """Among the tokens that weigh more than `floor`: the first to arrive, its weight, and the weight of them all."""
    speeds, winners = tl.zeros([STRIDE], tl.float32), tl.zeros([STRIDE], tl.int32)
    masses, winning_weights = tl.zeros([STRIDE], tl.float32), tl.zeros([STRIDE], tl.float32)
    for start in range(0, size, STRIDE):
        token_ids = start + tl.arange(0, STRIDE)
        weights = _weights(row, token_ids, size, best, gain)
        weights = tl.where(weights > floor, weights, 0.0)
        masses += weights
        speed = weights / _waiting_times(_token_bits(token_ids.to(tl.uint32), key_low, key_high))
        wins = speed > speeds
        speeds, winners = tl.where(wins, speed, speeds), tl.where(wins, token_ids, winners)
        winning_weights = tl.where(wins, weights, winning_weights)
    winner = tl.min(tl.where(speeds == tl.max(speeds, 0), winners, size), 0)
    return winner, tl.max(tl.where(winners == winner, winning_weights, 0.0), 0), tl.sum(masses, 0)


@triton.jit
def _waiting_times(bits):
    """-log1p(-u), by its series where float32 could not tell 1 - u from 1. Those are the tokens that win."""
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    return tl.where(u < 0.03125, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(rest))
