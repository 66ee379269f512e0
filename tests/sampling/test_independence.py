"""A request's result depends on no other row, on no draft, and not on when it was admitted."""

import math
import random

import pytest

from cownose.sampling import Grammar
from tests.sampling.harness import THINK, VOCAB_SIZE, VOCABULARY, Stream, model, request, run, step

GRAMMARS = [
    Grammar("json", '{"type":"object","properties":{"name":{"type":"string"}},"required":["name"]}'),
    Grammar("regex", "(ab|name[0-9]é)+"),
    Grammar("grammar", 'start: "(" start ")" start | "ab"'),
]


def random_request(rng, registry):
    few = rng.sample(range(4, 200), 6)
    specs = [
        {"type": "disallowed_tokens", "token_ids": rng.sample(range(4, VOCAB_SIZE), rng.choice([2, 150]))},
        {"type": "thinking_budget", "budget": rng.randint(0, 9)},
        {"type": "no_repeat_ngram", "ngram_size": 2, "window_size": 9},
        {"type": "quota", "token_id": few[0], "limit": 2},
        {"type": "top_sigma", "sigmas": 3},
    ]
    options = {
        "grammar": rng.choice(GRAMMARS),
        "bad_token_sequences": (tuple(few[:2]), (few[2],)),
        "logit_bias": dict.fromkeys(few, 6.0),
        "logits_processors": registry.validate(rng.sample(specs, rng.randint(1, 4)), VOCABULARY),
        "repetition_penalty": 1.4,
        "frequency_penalty": 0.5,
        "presence_penalty": -0.5,
        "min_tokens": 9,
        "logprobs": rng.randint(0, 4),
        "temperature": rng.choice([0, 0.7]),
        "top_p": 0.9,
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.5}
    return request([THINK, *few[:3]], max_tokens=24, seed=rng.getrandbits(32), **chosen)


def outcome(stream):
    return stream.output, stream.logprobs, stream.last.failure, stream.last.grammar_ended


@pytest.mark.parametrize("seed", range(4))
def test_a_mixed_batch_with_drafts_and_preemption_equals_each_alone(sampler, registry, seed):
    rng = random.Random(seed)
    requests = [random_request(rng, registry) for _ in range(16)]
    alone = [run(sampler, [each])[0] for each in requests]
    assert list(map(outcome, run(sampler, requests))) == list(map(outcome, alone))

    streams = [Stream(sampler, each, row) for row, each in enumerate(requests)]

    def drafts(stream):
        truth = [*alone[streams.index(stream)].output[len(stream.output) :], 7, 8]
        guess = [token if rng.random() < 0.8 else rng.randrange(VOCAB_SIZE) for token in truth[: rng.randint(0, 5)]]
        return guess if sampler.takes_drafts(stream.request) else []

    while running := [stream for stream in streams if not stream.finished]:
        moved = [stream for stream in running if rng.random() < 0.3]
        rows = [stream.row for stream in moved]
        for row in rows:
            sampler.release(row)
        for stream, row in zip(moved, reversed(rows), strict=True):
            stream.admit(row)
        step(rng.sample(running, rng.randint(1, len(running))), drafts)
    assert list(map(outcome, streams)) == list(map(outcome, alone))
    assert sum(stream.steps for stream in streams) < sum(stream.steps for stream in alone)


def faulty(name, how):
    return {"logits_processors": ({"type": name, "how": how},)}


@pytest.mark.parametrize(
    ("params", "kind", "cause", "tokens"),
    [
        (faulty("faulty", "start"), "internal", "'faulty' raised RuntimeError: boom", 0),
        (faulty("faulty", "observe"), "internal", "boom", 2),
        (faulty("faulty", "beyond"), "internal", "outside the vocabulary", 2),
        (faulty("faulty", "negative"), "internal", "negative", 2),
        (faulty("faulty", "text"), "internal", "TypeError", 2),
        (faulty("faulty", "force"), "internal", "outside the vocabulary", 2),
        (faulty("faulty", "mask"), "internal", "token_mask", 2),
        (faulty("faulty_callback", "raise"), "internal", "boom ?", 2),
        (faulty("faulty_callback", "exit"), "internal", "SystemExit", 2),
        (faulty("faulty_callback", "nan"), "nan", "NaN", 2),
        (faulty("unregistered", ""), "internal", "unknown logits processor", 0),
        ({"allowed_token_ids": (5,), "bad_token_sequences": ((5, 5),)}, "invalid", "no token is left", 1),
        ({"allowed_token_ids": (VOCAB_SIZE,)}, "invalid", "outside the vocabulary", 0),
    ],
)
def test_a_request_fails_alone(sampler, params, kind, cause, tokens):
    healthy = request(logprobs=1, logit_bias={20: 1}, repetition_penalty=1.2)
    (alone,) = run(sampler, [healthy])
    before, failed, after = run(sampler, [healthy, request(logprobs=1, ignore_eos=True, **params), healthy])
    assert outcome(before) == outcome(after) == outcome(alone)
    assert failed.last.failure.kind == kind and cause in failed.last.failure.message
    assert len(failed.output) == len(failed.logprobs) == tokens


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"logprobs": 2},
        {"repetition_penalty": 2},
        {"grammar": GRAMMARS[0]},
        {"logits_processors": [{"type": "thinking_budget", "budget": 0}]},
    ],
)
def test_nan_from_the_model_fails_its_request_alone(sampler, registry, params):
    params = {**params, "logits_processors": registry.validate(params.get("logits_processors", []), VOCABULARY)}
    failed, healthy = run(
        sampler,
        [request([THINK], **params), request(ignore_eos=True)],
        model=lambda history: model(history) * (math.nan if history[0] == THINK else 1),
    )
    assert (failed.output, failed.last.failure.kind) == ([], "nan")
    assert len(healthy.output) == 16
