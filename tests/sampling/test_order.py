import math
import random

import pytest
import torch
from msgspec.structs import replace

from sampling.kernels import LOWEST_LOGPROB, Draw
from tests.sampling.harness import EOS, VOCAB_SIZE, Stream, model, request, run, step


def naive_logits(logits, each):
    params, prompt, output = each.sampling, each.prompt_token_ids, each.output_token_ids
    result = []
    for token, logit in enumerate(logits.tolist()):
        history = [*output, token]
        if (
            token not in params.allowed_token_ids
            or any(history[-len(bad) :] == list(bad) for bad in params.bad_token_sequences)
            or (len(output) < params.min_tokens and token in (*EOS, *params.stop_token_ids))
        ):
            logit = -math.inf
        logit = 2 * (logit + params.logit_bias.get(token, 0))
        if token in prompt + output:
            logit = logit / params.repetition_penalty if logit > 0 else logit * params.repetition_penalty
        result.append(
            logit - params.frequency_penalty * output.count(token) - params.presence_penalty * (token in output)
        )
    return torch.tensor(result)


def test_constraints_then_processors_then_penalties_match_a_naive_reference(edited):
    rng = random.Random(3)
    few = range(8)
    for _ in range(150):
        each = request(
            rng.choices(few, k=rng.randint(1, 4)),
            rng.choices(few[4:], k=rng.randint(0, 8)),
            allowed_token_ids=(VOCAB_SIZE - 1, *rng.sample(few, 7)),
            bad_token_sequences=tuple(tuple(rng.choices(few[3:], k=rng.randint(1, 3))) for _ in range(6)),
            min_tokens=rng.randint(0, 8),
            stop_token_ids=(2,),
            logit_bias={token: rng.uniform(-5, 5) for token in rng.sample(few, 3)},
            logits_processors=({"type": "double"},),
            repetition_penalty=rng.choice([1, 0.5, 1.3]),
            frequency_penalty=rng.choice([0, -0.4, 0.7]),
            presence_penalty=rng.choice([0, -1, 0.3]),
        )
        logits = model(each.output_token_ids)
        torch.testing.assert_close(edited(each, logits), naive_logits(logits, each))


def test_a_plain_request_draws_from_untouched_logits(edited):
    assert torch.equal(edited(request(), model([1])), model([1]))


@pytest.mark.parametrize(("top_k", "passed"), [(-1, 0), (0, 0), (5, 5), (VOCAB_SIZE, 0), (2**62, 0)])
def test_the_draw_gets_the_settings_and_the_position(edited, kernels, top_k, passed):
    edited(replace(request([4, 5, 6], [7], seed=9, temperature=0.5, top_k=top_k, top_p=0.9, min_p=0.1), choice=2))
    assert kernels.last_draw == Draw(0, 9, 2, 4, 0.5, passed, 0.9, 0.1)


def test_logprobs_come_from_the_raw_logits(sampler):
    shaped = {"logit_bias": {50: 3}, "repetition_penalty": 2, "allowed_token_ids": (10, 50, 60), "temperature": 3}
    streams = run(sampler, [request(logprobs=3, **shaped), request(logprobs=0), request(logprobs=20), request()])
    assert streams.pop().logprobs == []
    for stream in streams:
        assert len(stream.logprobs) == len(stream.output)
        for index, (token, entry) in enumerate(zip(stream.output, stream.logprobs, strict=True)):
            expected = model(stream.history[: 1 + index]).log_softmax(0)
            top = expected.topk(stream.request.sampling.logprobs)
            assert entry.logprob == pytest.approx(expected[token].item(), abs=1e-5)
            assert entry.top_token_ids == top.indices.tolist()
            assert entry.top_logprobs == pytest.approx(top.values.tolist(), abs=1e-5)


def test_a_greedy_logprob_is_the_same_float_as_the_best_and_as_in_a_prompt(sampler):
    (stream,) = run(sampler, [request(logprobs=2, temperature=0)])
    assert all(entry.logprob == entry.top_logprobs[0] for entry in stream.logprobs)
    logits = torch.stack([model(stream.history[: 1 + index]) for index in range(len(stream.output))])
    assert sampler.score_prompt(logits, stream.output, 2).prompt_logprobs == stream.logprobs


def test_logprobs_are_finite(sampler):
    logits = torch.full((1, VOCAB_SIZE), -math.inf)
    logits[0, 4] = 1
    (entry,) = sampler.score_prompt(logits, [9], 2).prompt_logprobs
    assert (entry.logprob, entry.top_logprobs) == (LOWEST_LOGPROB, [0, LOWEST_LOGPROB])


@pytest.mark.parametrize(
    ("params", "drafts", "expected"),
    [
        ({}, [11, 12, 13], [11, 12, 13, 14]),
        ({}, [11, 99, 100], [11, 12]),
        ({}, [99, 100], [11]),
        ({"max_tokens": 2}, [11, 12, 13], [11, 12]),
        ({"stop_token_ids": (12,), "ignore_eos": True}, [11, 12, 13], [11, 12]),
        ({"prompt": [VOCAB_SIZE - 1]}, [0, 1, 2], [0]),
        ({"prompt": [VOCAB_SIZE - 1], "ignore_eos": True}, [0, 1, 2], [0, 1, 2, 3]),
    ],
)
def test_drafts_are_taken_up_to_a_mismatch_or_the_end(sampler, params, drafts, expected):
    stream = Stream(sampler, request(temperature=0, **params))
    step([stream], lambda stream: drafts, lambda history: torch.eye(VOCAB_SIZE)[(history[-1] + 1) % VOCAB_SIZE])
    assert stream.output == expected
