"""Each family's logits, against `transformers`' own."""

import json
import random
import statistics
from contextlib import closing

import msgspec
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from engine_core.config import EngineConfig
from engine_core.errors import StartupError
from tests.engine_core.fakes import Recorder, new_request
from tests.workers.tiny import SHAPE, VOCAB_SIZE, all_logits, relative_error, save_randomized, save_tiny_model
from workers.build import build_engine
from workers.ops.cpu.ops import CpuOps
from workers.ops.reference import ReferenceOps


def rope(rope_type, **fields):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0, **fields}}


MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama3 rope": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=128),
    ),
    "linear rope": ("llama", rope("linear", factor=2.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "qwen2": ("qwen2", {}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3 with yarn": ("qwen3", {"head_dim": 32, **rope("yarn", factor=4.0, original_max_position_embeddings=256)}),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 80, "num_key_value_heads": 1}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3 experts": (
        "qwen3_moe",
        {
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 20,
            "mlp_only_layers": [1],
            "num_hidden_layers": 3,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 32,
            "sliding_window": 24,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
            },
        },
    ),
    "qwen3.5": (
        "qwen3_5_text",
        {
            "head_dim": 32,
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 24,
            "linear_value_head_dim": 72,
        },
    ),
}
FOREIGN_MODELS = {
    "gpt2": ("gpt2", {"n_inner": 100, "bos_token_id": 0, "eos_token_id": 0}),
    "phi3 with a window": ("phi3", {"sliding_window": 20, "pad_token_id": 0, "eos_token_id": 0}),
    "granite": ("granite", {"attention_multiplier": 0.2, "logits_scaling": 2.0}),
}
TOKEN_IDS = random.Random(0).choices(range(VOCAB_SIZE), k=300)


def median_error(actual, expected):
    return statistics.median(map(relative_error, actual, expected))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_logits_match_transformers(name, tmp_path):
    model_type, fields = MODELS[name]
    expected = save_tiny_model(tmp_path, model_type, **fields)(torch.tensor([TOKEN_IDS])).logits[0]
    assert relative_error(all_logits(tmp_path, ReferenceOps(torch.float32), TOKEN_IDS), expected) < 1e-4
    assert relative_error(all_logits(tmp_path, CpuOps(torch.float32, 2), TOKEN_IDS), expected) < 1e-4

    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, experts_implementation="eager")
    theirs = narrow(torch.tensor([TOKEN_IDS])).logits[0]
    ours = all_logits(tmp_path, CpuOps(torch.bfloat16, 2), TOKEN_IDS)
    # Any rounding sends a few tokens to other experts, and those few make up the total. The median shows the rest.
    measure = median_error if "expert" in str(fields) else relative_error
    assert measure(ours, expected) <= measure(theirs, expected)


@pytest.mark.parametrize("name", ["qwen3", "mistral", "mixtral", "qwen3 experts", "gemma3", "qwen3.5", *FOREIGN_MODELS])
@torch.no_grad()
def test_logprobs_match_through_chunking_prefix_hits_preemption_and_rejected_drafts(name, tmp_path):
    model_type, fields = (MODELS | FOREIGN_MODELS)[name]
    model = save_tiny_model(tmp_path, model_type, **fields)
    config = {"model": str(tmp_path), "dtype": "float32", "max_num_seqs": 3}
    requests = [
        new_request([*TOKEN_IDS[:70], *[seed] * seed], seed=seed, max_tokens=50, logprobs=5) for seed in range(1, 6)
    ]
    with closing(build_engine(EngineConfig(**config, speculation=False, enable_prefix_caching=False))) as engine:
        alone = [Recorder(engine).run(request)[0] for request in requests]

    with closing(build_engine(EngineConfig(**config, max_num_batched_tokens=37, kv_cache_tokens=256))) as engine:
        recorder = Recorder(engine)
        for request, output in zip(requests, alone, strict=True):
            guess = [0 if index % 11 == 10 else token_id for index, token_id in enumerate(output.token_ids)]
            recorder.add(msgspec.structs.replace(request, predicted_token_ids=guess))
        recorder.step(8)
        recorder.run(new_request(TOKEN_IDS[100:250], priority=-1))
    outputs = [recorder.outputs[request.id] for request in requests]
    assert any(event.kind == "preempted" for output in outputs for event in output.events)
    assert all(output.num_accepted_drafts and output.num_rejected_drafts for output in outputs)
    assert outputs[1].num_cached_tokens == 64

    for request, output, expected in zip(requests, outputs, alone, strict=True):
        assert output.token_ids == expected.token_ids
        assert output.logprobs == expected.logprobs or name in FOREIGN_MODELS
        logits = model(torch.tensor([request.prompt_token_ids + output.token_ids])).logits[0, -51:-1]
        best = torch.tensor([entry.top_logprobs for entry in output.logprobs])
        assert relative_error(best, logits.log_softmax(1).topk(5).values) < 1e-4


def test_rows_whose_windows_start_at_different_places_of_one_prefix_each_read_their_own(tmp_path):
    save_tiny_model(tmp_path, "mistral", sliding_window=512, max_position_embeddings=2048)
    prefix = random.Random(0).choices(range(VOCAB_SIZE), k=1150)
    requests = [new_request([*prefix[:length], 1], max_tokens=5, logprobs=1) for length in (1024, 1120)]
    with closing(build_engine(EngineConfig(model=str(tmp_path), speculation=False, kv_cache_tokens=4096))) as engine:
        recorder = Recorder(engine)
        recorder.add(new_request(prefix, max_tokens=20))
        recorder.step(3)
        together = recorder.run(*requests)
        alone = [Recorder(engine).run(msgspec.structs.replace(each, cache_salt=each.id))[0] for each in requests]
    assert [output.num_cached_tokens for output in together] == [1024, 1120]
    assert [output.logprobs for output in together] == [output.logprobs for output in alone]


def test_a_prompt_whose_logits_are_not_numbers_fails_to_be_scored(tmp_path):
    model = save_tiny_model(tmp_path)
    model.model.embed_tokens.weight.data[7] = torch.nan
    model.save_pretrained(tmp_path)
    requests = [new_request([1, token_id, 2], prompt_logprobs=0, max_tokens=0) for token_id in (7, 8)]
    with closing(build_engine(EngineConfig(model=str(tmp_path)))) as engine:
        spoiled, sound = Recorder(engine).run(*requests)
    assert (spoiled.failure.kind, sound.failure, len(sound.prompt_logprobs)) == ("nan", None, 2)


@pytest.mark.parametrize(("model_type", "text"), [("gemma3", "gemma3"), ("qwen3_5", "qwen3.5")])
@torch.no_grad()
def test_the_text_model_of_a_multimodal_checkpoint_is_served(model_type, text, tmp_path):
    tower = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "depth": 1,
        "num_heads": 2,
    }
    config = AutoConfig.for_model(model_type, text_config=SHAPE | MODELS[text][1], vision_config=tower)
    model = save_randomized(AutoModelForImageTextToText.from_config(config), tmp_path)
    expected = model(torch.tensor([TOKEN_IDS[:40]])).logits[0]
    assert relative_error(all_logits(tmp_path, CpuOps(torch.float32, 1), TOKEN_IDS[:40]), expected) < 1e-4


@torch.no_grad()
def test_int8_weights_stay_close(tmp_path):
    expected = save_tiny_model(tmp_path, tie_word_embeddings=True)(torch.tensor([TOKEN_IDS])).logits[0]
    for dtype in (torch.bfloat16, torch.float32):
        assert 1e-3 < relative_error(all_logits(tmp_path, CpuOps(dtype, 2, "int8"), TOKEN_IDS), expected) < 0.06


def test_attention_that_we_cannot_compute_is_refused(tmp_path):
    save_tiny_model(tmp_path, "gemma2", head_dim=16)
    with pytest.raises(StartupError, match=r"Gemma2ForCausalLM .* softcap"):
        build_engine(EngineConfig(model=str(tmp_path)))


def test_a_sharded_checkpoint_gives_the_same_logits(tmp_path):
    save_tiny_model(tmp_path / "whole").save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    whole, sharded = (all_logits(tmp_path / name, CpuOps(torch.float32, 1), [1, 2]) for name in ("whole", "sharded"))
    assert torch.equal(whole, sharded)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "relu"}, "relu"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \(100, 72\)"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_model_that_cannot_work_is_refused_by_name(change, cause, tmp_path):
    save_tiny_model(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change), encoding="utf-8-sig")
    with pytest.raises(StartupError, match=cause) as raised:
        build_engine(EngineConfig(model=str(tmp_path)))
    assert "\n" not in str(raised.value)


def test_truncated_weights_are_refused(tmp_path):
    save_tiny_model(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match="Cannot read safetensors weights"):
        build_engine(EngineConfig(model=str(tmp_path)))
