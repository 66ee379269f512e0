import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch

from cownose.processors import DisallowedTokens, NoRepeatNgram, ThinkingBudget
from engine_core.errors import StartupError
from sampling.processors.registry import ProcessorRegistry
from sampling.vocabulary import Vocabulary
from tests.sampling.harness import VOCAB_SIZE, VOCABULARY, request, run

ROOT = Path(__file__).parents[2]


def test_the_sdk_specs_are_accepted_and_null_means_absent(registry):
    specs = msgspec.to_builtins([DisallowedTokens([4]), NoRepeatNgram(3, 9), ThinkingBudget(5)])
    specs[1]["whitelist_token_ids"] = None
    resolved = registry.validate(specs, VOCABULARY)
    assert resolved[:2] == (specs[0], {"type": "no_repeat_ngram", "ngram_size": 3, "window_size": 9})
    assert registry.validate(resolved, VOCABULARY) == resolved


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ([{"type": "os:system"}], "unknown logits processor 'os:system'.*no_repeat_ngram"),
        ([{"budget": 3}], "`type`"),
        ([{"type": ["quota"]}], "`type`"),
        ([{"type": "disallowed_tokens"}], "token_ids"),
        ([{"type": "disallowed_tokens", "token_ids": [1.5]}], "token_ids"),
        ([{"type": "disallowed_tokens", "token_ids": [-1]}], "token_ids"),
        ([{"type": "disallowed_tokens", "token_ids": [VOCAB_SIZE]}], "token id 300 is outside"),
        ([{"type": "disallowed_tokens", "token_ids": [299] * 800_000}], "exceed"),
        ([{"type": "no_repeat_ngram", "ngram_size": 0}], "ngram_size"),
        ([{"type": "no_repeat_ngram", "ngram_size": 2, "whitelist_token_ids": [999]}], "999"),
        ([{"type": "thinking_budget", "budget": -1}], "budget"),
        ([{"type": "thinking_budget", "budget": 1, "preset": "qwen3"}], "151667 is outside"),
        ([{"type": "thinking_budget", "budget": 1, "preset": "other"}], "preset"),
        ([{"type": "thinking_budget", "budget": 1, "end_token_id": 2}], "must all differ"),
        ([{"type": "top_sigma", "sigma": 1}], "'top_sigma': unknown argument 'sigma'"),
        ([{"type": "double", "factor": 3}], "unknown argument"),
        ([{"type": "quota", "token_id": 999, "limit": 1}], "999"),
        ([{"type": "quota", "token_id": 9, "limit": 2**70}], "cannot be sent"),
        ([{"type": "nested", "weights": {"999": 1}}], "999"),
        ([{"type": "nested", "inner": [{"pair": [1, 888]}, {"pair": [999, 1]}]}], "999"),
        ([{"type": "double"}] * 17, "at most 16"),
        ([{"type": "no_repeat_ngram", "ngram_size": 2}] * 3, "at most 2 times"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(registry, specs, cause):
    with pytest.raises(ValueError, match=cause):
        registry.validate(specs, VOCABULARY)


def test_a_thinking_budget_needs_markers(registry):
    with pytest.raises(ValueError, match=r"no '<think>' token.*start_token_id"):
        registry.validate([{"type": "thinking_budget", "budget": 1}], Vocabulary(300, lambda text: list(text.encode())))


@pytest.mark.parametrize(
    ("name", "path", "cause"),
    [
        ("mine", "no_such_module:thing", "No module named"),
        ("mine", "examples.logits_processors:nothing", "no attribute"),
        ("mine", "examples.logits_processors", "not a callable"),
        ("mine", "examples.logits_processors:QuotaArgs", "subclass of LogitsProcessor"),
        ("mine", "tests.sampling.harness:model", r"must take \(token_ids, logits, args\)"),
        ("thinking_budget", "examples.logits_processors:Quota", "built in"),
    ],
)
def test_a_bad_registration_stops_the_start(name, path, cause):
    with pytest.raises(StartupError, match=cause):
        ProcessorRegistry({name: path})


def test_an_installed_package_registers_through_its_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[cownose.logits_processors]\nmine = examples.logits_processors:Quota\n")
    monkeypatch.syspath_prepend(tmp_path)
    described = {entry["name"]: entry for entry in ProcessorRegistry({}).describe()}
    assert list(described) == ["disallowed_tokens", "thinking_budget", "no_repeat_ngram", "mine"]
    assert described["mine"]["description"] == "Generate a token at most `limit` times."
    assert described["mine"]["arguments"]["required"] == ["token_id", "limit"]


def test_the_router_side_does_not_import_torch():
    code = (
        "import sys, sampling.grammar.source, sampling.processors.registry, examples.logits_processors;"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_callback_sees_the_output_so_far_and_takes_no_drafts(sampler):
    each = request(max_tokens=3, temperature=0, logits_processors=({"type": "count_up"},))
    assert run(sampler, [each])[0].output == [100, 101 + 100 % 7, 102 + 203 % 7]
    assert not sampler.takes_drafts(each)
    assert sampler.takes_drafts(request(logits_processors=({"type": "quota"},)))


def test_a_callback_gets_its_arguments_across_the_wire_and_its_place_in_the_order(edited, registry):
    specs = [
        {"type": "disallowed_tokens", "token_ids": [5]},
        {"type": "nested", "weights": {"5": 3, "6": 4, "7": 1}},
        {"type": "disallowed_tokens", "token_ids": [6]},
        {"type": "double"},
    ]
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(registry.validate(specs, VOCABULARY)))
    assert edited(request(logits_processors=sent))[4:8].tolist() == [0, 6, -torch.inf, 2]


def test_a_native_function_gets_tokens_logits_and_user_data(sampler):
    _, stream = run(sampler, [request(), request(max_tokens=3, logits_processors=({"type": "native"},))])
    assert stream.output == [VOCAB_SIZE - 3, VOCAB_SIZE - 6, VOCAB_SIZE - 9]


def test_the_documented_examples_work(sampler, registry, edited):
    specs = registry.validate([{"type": "quota", "token_id": 9, "limit": 2}, {"type": "top_sigma"}], VOCABULARY)
    (stream,) = run(sampler, [request(logit_bias={9: 100}, logits_processors=specs)])
    assert stream.output[:2] == [9, 9] and stream.output.count(9) == 2
    # The standard deviation of 0 to 299 is 86.6.
    kept = edited(request(logits_processors=specs[1:]), torch.arange(300.0)).isfinite()
    assert kept.nonzero().flatten().tolist() == list(range(213, 300))


def test_the_docs_quote_the_examples_as_they_are():
    page = (ROOT / "docs/logits-processors.md").read_text()
    blocks = [part.partition("```")[0] for part in page.split("```python\n")[1:]]
    quoted = [block for block in blocks if block.startswith("class ")]
    assert len(quoted) == 2
    assert all(block in (ROOT / "examples/logits_processors.py").read_text() for block in quoted)
