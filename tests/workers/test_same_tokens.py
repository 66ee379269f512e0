"""The central promise: on the CPU, a request's tokens and logprobs depend on nothing but the request."""

import json

import msgspec
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cownose.sampling import Grammar
from engine_core.config import EngineConfig
from tests.engine_core.fakes import Recorder, new_request
from tests.workers.devices import OVERLAPPED
from tests.workers.tiny import all_logits, relative_error
from workers.build import build_engine
from workers.device import CPU
from workers.download import model_folder
from workers.ops.cpu.ops import CpuOps

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {"name_of_the_city": {"type": "string", "maxLength": 12}, "is_a_capital": {"type": "boolean"}},
    "required": ["name_of_the_city", "is_a_capital"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def encode():
    return AutoTokenizer.from_pretrained(MODEL).encode


@pytest.fixture(scope="module")
def requests(encode):
    """No two alike. Four share a prefix that is longer than one span of attention."""
    shared = "".join(f"Day {day}: the ferry left at {day % 7 + 5} and came back by dusk.\n" for day in range(16))
    thinking = {
        "type": "thinking_budget",
        "budget": 5,
        "start_token_id": 9,
        "end_token_id": 10,
        "newline_token_id": 198,
    }
    cases = [
        (shared + "Day 16:", {"temperature": 0}),
        (shared + "In short,", {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2}),
        (
            shared,
            {"temperature": 0, "logits_processors": ({"type": "no_repeat_ngram", "ngram_size": 6, "window_size": 90},)},
        ),
        (shared, {"choice": 1, "top_k": 20, "frequency_penalty": 0.5, "presence_penalty": 0.3}),
        ("Describe Paris in JSON.\n", {"grammar": Grammar("json", json.dumps(SCHEMA))}),
        ("My number is ", {"grammar": Grammar("regex", r"\d{3}-\d{4}, and please call after \d pm"), "min_p": 0.05}),
        ("one two one two one two", {"logits_processors": ({"type": "disallowed_tokens", "token_ids": [827]},)}),
        ("Think.<issue_comment>", {"logits_processors": (thinking,), "logit_bias": {260: 2.0}, "min_tokens": 20}),
        ("The quick brown fox jumps over the lazy dog, and then " * 3, {"prompt_logprobs": 2, "temperature": 0.3}),
    ]
    common = {"max_tokens": 40, "logprobs": 2, "eos_token_ids": (2,)}
    return [new_request(encode(text), seed=seed, **common, **fields) for seed, (text, fields) in enumerate(cases)]


@pytest.fixture
def start():
    engines = []

    def start(device=CPU, **config):
        engines.append(build_engine(EngineConfig(**{"model": MODEL, "kv_cache_tokens": 4096, **config}), device=device))
        return Recorder(engines[-1])

    yield start
    for engine in engines:
        engine.close()


def essence(outputs):
    return [(output.token_ids, output.logprobs, output.prompt_logprobs, output.finish_reason) for output in outputs]


def renamed(requests, suffix, **fields):
    return [msgspec.structs.replace(request, id=request.id + suffix, **fields) for request in requests]


@pytest.fixture(scope="module")
def alone(requests):
    config = EngineConfig(model=MODEL, kv_cache_tokens=1024, enable_prefix_caching=False, speculation=False, threads=1)
    recorder = Recorder(build_engine(config, device=CPU))
    outputs = [recorder.run(request)[0] for request in requests]
    assert [output.failure for output in outputs] == [None] * len(requests)
    return essence(outputs)


@pytest.mark.parametrize(
    "config",
    [{}, {"speculation": False, "max_num_batched_tokens": 23}, {"max_num_batched_tokens": 100, "threads": 3}],
    ids=str,
)
def test_in_a_batch_with_a_cold_cache_and_a_warm_one(start, requests, alone, config):
    recorder = start(**config)
    assert essence(recorder.run(*requests)) == alone
    warm = recorder.run(*renamed(requests, "-again"))
    assert essence(warm) == alone
    assert warm[0].num_cached_tokens > 256
    assert (warm[0].num_accepted_drafts > 20) == config.get("speculation", True)


@pytest.mark.parametrize("device", [CPU, OVERLAPPED], ids=["in turn", "overlapped"])
def test_across_preemption(start, requests, alone, device):
    recorder = start(device, kv_cache_tokens=448, max_num_seqs=6)
    recorder.add(*requests)
    for index in range(6):
        recorder.step(4)
        recorder.add(new_request([index + 100] * 150, priority=-1, max_tokens=2))
    recorder.run()
    outputs = [recorder.outputs[request.id] for request in requests]
    assert essence(outputs) == alone
    assert sum(any(event.kind == "preempted" for event in output.events) for output in outputs) >= 3


def test_after_a_replay_on_another_engine(start, requests, alone):
    replays = [
        msgspec.structs.replace(request, output_token_ids=tokens[:7])
        for request, (tokens, *_) in zip(requests, alone, strict=True)
    ]
    for output, (tokens, logprobs, *_) in zip(start().run(*replays), alone, strict=True):
        assert (output.token_ids, output.logprobs) == (tokens[7:], logprobs[7:])


@torch.no_grad()
def test_a_real_model_agrees_with_transformers(start, encode):
    prompt = encode("The cownose ray is a species of")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    generated = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40)
    (output,) = start(dtype="float32").run(new_request(prompt, temperature=0, max_tokens=40, eos_token_ids=(2,)))
    assert prompt + output.token_ids == generated[0].tolist()

    expected = model(generated).logits[0]
    theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)(generated).logits[0]
    ours = all_logits(model_folder(MODEL, weights=True), CpuOps(torch.bfloat16, 2), generated[0].tolist())
    assert relative_error(ours, expected) <= relative_error(theirs, expected)
