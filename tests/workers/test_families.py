"""Each family's logits, against `transformers`' own."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine_core.config import EngineConfig
from engine_core.errors import StartupError
from tests.workers.tiny import VOCAB_SIZE, all_logits, relative_error, save_tiny_model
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
}
TOKEN_IDS = random.Random(0).choices(range(VOCAB_SIZE), k=300)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_logits_match_transformers(name, tmp_path):
    model_type, fields = MODELS[name]
    expected = save_tiny_model(tmp_path, model_type, **fields)(torch.tensor([TOKEN_IDS])).logits[0]
    assert relative_error(all_logits(tmp_path, ReferenceOps(torch.float32), TOKEN_IDS), expected) < 1e-4
    assert relative_error(all_logits(tmp_path, CpuOps(torch.float32, 2), TOKEN_IDS), expected) < 1e-4

    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)(torch.tensor([TOKEN_IDS])).logits[0]
    ours = all_logits(tmp_path, CpuOps(torch.bfloat16, 2), TOKEN_IDS)
    assert relative_error(ours, expected) <= relative_error(theirs, expected)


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
