import random

import pytest

from sampling.processors.registry import ProcessorRegistry
from sampling.vocabulary import Vocabulary
from tests.sampling.harness import END_THINK, THINK, VOCAB_SIZE, VOCABULARY, request, run

IDS = {"S": THINK, "E": END_THINK, "N": VOCABULARY.encode("\n")[0], "a": 20, "b": 21, "c": 22, "x": 23, "y": 24}
S, E, N = IDS["S"], IDS["E"], IDS["N"]
EVERY_TOKEN = set(range(VOCAB_SIZE))


def thinking(budget):
    return {"type": "thinking_budget", "budget": budget, "start_token_id": S, "end_token_id": E, "newline_token_id": N}


def ngram(size, window, whitelist=()):
    return {"type": "no_repeat_ngram", "ngram_size": size, "window_size": window, "whitelist_token_ids": whitelist}


def disallowed(*token_ids):
    return {"type": "disallowed_tokens", "token_ids": token_ids}


@pytest.mark.parametrize(
    ("prompt", "output", "budget", "forced"),
    [("S", "ab", 3, None), ("S", "abc", 3, N), ("S", "abN", 3, E), ("SN", "", 0, N), ("SxEyS", "abc", 3, N)],
)
def test_thinking_budget_vectors(banned, registry, prompt, output, budget, forced):
    specs = registry.validate([{"type": "thinking_budget", "budget": budget}], VOCABULARY)
    each = request(map(IDS.get, prompt), map(IDS.get, output), logits_processors=specs)
    assert banned(each) == (set() if forced is None else EVERY_TOKEN - {forced})


def naive_thinking_bans(prompt, output, budget):
    ended_by_force = False
    for length in range(len(output) + 1):
        history = prompt + output[:length]
        markers = [index for index, token in enumerate(history) if token in (S, E)]
        spent = bool(markers) and history[markers[-1]] == S and len(history) - markers[-1] - 1 >= budget
        ended_by_force |= spent and output[length : length + 1] == [E]
    if spent:
        return EVERY_TOKEN - {E if output[-1:] == [N] else N}
    return {S} if ended_by_force else set()


def test_thinking_budget_matches_a_naive_reference(banned):
    rng = random.Random(1)
    for _ in range(400):
        prompt, output = (rng.choices([S, E, N, 20, 21], k=rng.randint(least, 8)) for least in (1, 0))
        budget = rng.randint(0, 4)
        each = request(prompt, output, logits_processors=(thinking(budget),))
        assert banned(each) == naive_thinking_bans(prompt, output, budget)


def test_forced_end_survives_penalties_and_thinking_cannot_reopen(sampler):
    each = request(
        [N, E, S],
        logits_processors=(thinking(0),),
        logit_bias={S: 100, N: -100},
        bad_token_sequences=((E,),),
        repetition_penalty=2,
        presence_penalty=2,
        top_k=1,
        min_p=1,
        ignore_eos=True,
    )
    (stream,) = run(sampler, [each])
    assert stream.output[:2] == [N, E]
    assert len(stream.output) == 16 and S not in stream.output


@pytest.mark.parametrize(
    ("preset", "start", "end", "newline"),
    [("glm4_moe", 151350, 151351, 198), ("qwen3", 151667, 151668, 198), ("deepseek_r1", 128798, 128799, 201)],
)
def test_presets_give_their_ids_unless_overridden(preset, start, end, newline):
    spec = {"type": "thinking_budget", "budget": 5, "preset": preset}
    plain, overridden = ProcessorRegistry({}).validate([spec, {**spec, "end_token_id": 7}], Vocabulary(152000, list))
    assert (plain["start_token_id"], plain["end_token_id"], plain["newline_token_id"]) == (start, end, newline)
    assert overridden == {**plain, "end_token_id": 7}


@pytest.mark.parametrize(
    ("history", "size", "window", "whitelist", "expected"),
    [
        ([1, 2, 3, 1, 2], 3, 5, [], {3}),
        ([1, 2, 3, 1, 2], 3, 4, [], set()),
        ([1, 2, 3, 1, 2], 3, 5, [3], set()),
        ([1, 2, 3, 1, 2], 1, 2, [], {1, 2}),
        ([7, 7], 2, 2, [], {7}),
    ],
)
def test_no_repeat_ngram_vectors(banned, history, size, window, whitelist, expected):
    for cut in range(1, len(history) + 1):
        each = request(history[:cut], history[cut:], logits_processors=(ngram(size, window, whitelist),))
        assert banned(each) == expected


def test_no_repeat_ngram_matches_a_naive_reference(banned):
    rng = random.Random(2)
    for _ in range(400):
        prompt, output = (rng.choices([5, 6, 256], k=rng.randint(least, 20)) for least in (1, 0))
        size, window = rng.randint(1, 5), rng.choice([None, *range(1, 25)])
        whitelist = rng.sample([5, 6], rng.randint(0, 1))
        recent = (prompt + output)[-(window or 99) :]
        ngrams = [recent[start : start + size] for start in range(len(recent) - size + 1)]
        expected = {gram[-1] for gram in ngrams if gram[:-1] == recent[len(recent) - size + 1 :]} - set(whitelist)
        assert banned(request(prompt, output, logits_processors=(ngram(size, window, whitelist),))) == expected


@pytest.mark.parametrize("count", [0, 1, 50, 200, VOCAB_SIZE - 1])
def test_disallowed_tokens_are_banned_and_no_others(banned, count):
    token_ids = random.Random(count).sample(range(VOCAB_SIZE), count)
    assert banned(request(logits_processors=(disallowed(*token_ids),))) == set(token_ids)


def test_processors_apply_in_the_order_given(sampler):
    specs = (disallowed(N), thinking(0))
    forced, stuck = run(sampler, [request([S], max_tokens=1, logits_processors=each) for each in (specs, specs[::-1])])
    assert forced.output == [N]
    assert stuck.last.failure.kind == "invalid" and "no token is left" in stuck.last.failure.message
