"""LoRA adapters, against `peft`."""

import copy
import json
from contextlib import closing

import pytest
import torch
from peft import LoraConfig, get_peft_model

from engine_core.config import EngineConfig
from tests.engine_core.fakes import Recorder, new_request
from tests.workers.test_families import MODELS, TOKEN_IDS
from tests.workers.tiny import relative_error, save_tiny_model
from workers import adapters
from workers.adapter_files import identify_adapter
from workers.build import build_engine

VARIANTS = [
    {"r": 3, "target_modules": ["q_proj", "v_proj"]},
    {"r": 32, "lora_alpha": 4, "target_modules": "all-linear", "use_rslora": True},
    {
        "r": 8,
        "target_modules": ["up_proj", "down_proj", "k_proj"],
        "rank_pattern": {"up_proj": 5},
        "alpha_pattern": {"down_proj": 2},
    },
]


def save_adapter(base, folder, seed=0, **fields):
    torch.manual_seed(seed)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(init_lora_weights=False, **fields))
    model.save_pretrained(folder)
    return model.eval()


def request(adapter, length=40):
    return new_request(TOKEN_IDS[:length], adapter=adapter, max_tokens=8, logprobs=5)


def start(folder, **config):
    return closing(build_engine(EngineConfig(**{"model": str(folder), "dtype": "float32", **config})))


@torch.no_grad()
def error(model, request, output):
    logits = model(torch.tensor([request.prompt_token_ids + output.token_ids])).logits[0, -9:-1]
    return relative_error(
        torch.tensor([entry.top_logprobs for entry in output.logprobs]), logits.log_softmax(1).topk(5).values
    )


@pytest.mark.parametrize(("name", "quantization"), [("qwen2", None), ("qwen3.5", None), ("qwen2", "int8")])
def test_three_adapters_and_the_base_model_in_one_batch_each_match_peft(name, quantization, tmp_path):
    base = save_tiny_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    for weight in [each.data for each in base.parameters() if quantization and each.dim() == 2]:
        step = weight.abs().amax(1, keepdim=True) / 127
        weight.div_(step).round_().mul_(step)
    models = [save_adapter(base, tmp_path / str(index), **fields) for index, fields in enumerate(VARIANTS)]
    chosen = [identify_adapter(str(tmp_path / str(index))) for index in range(3)]
    requests = [request(adapter, 30 + index) for index, adapter in enumerate([*chosen, None] * 2)]
    with start(tmp_path, enable_prefix_caching=False, quantization=quantization) as engine:
        alone = [Recorder(engine).run(each)[0] for each in requests]
        together = Recorder(engine).run(*requests)
    assert [output.logprobs for output in together] == [output.logprobs for output in alone]
    for model, each, output in zip([*models, base] * 2, requests, together, strict=True):
        assert error(model, each, output) < 1e-4
        assert model is base or error(base, each, output) > 1e-2


def test_an_overwritten_adapter_reuses_no_cache_and_spares_running_requests(tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "IDLE_ADAPTERS", 0)
    base, folder = save_tiny_model(tmp_path), tmp_path / "adapter"
    old_model, old = save_adapter(base, folder, **VARIANTS[1]), request(identify_adapter(str(folder)))
    with start(tmp_path) as engine:
        recorder = Recorder(engine)
        recorder.add(old)
        while old.id not in recorder.outputs or not recorder.outputs[old.id].token_ids:
            recorder.step()
        new_model, new = save_adapter(base, folder, seed=1, **VARIANTS[1]), request(identify_adapter(str(folder)))
        (output,) = recorder.run(new)
    assert output.num_cached_tokens == 0
    assert error(new_model, new, output) < 1e-4
    assert error(old_model, old, recorder.outputs[old.id]) < 1e-4


def test_more_adapters_than_slots_can_be_served_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "IDLE_ADAPTERS", 1)
    monkeypatch.setattr(adapters, "ADAPTER_SLOTS", 3)
    base = save_tiny_model(tmp_path)
    with start(tmp_path) as engine:
        for seed in range(4):
            model = save_adapter(base, tmp_path / "adapter", seed, **VARIANTS[seed % 2])
            each = request(identify_adapter(str(tmp_path / "adapter")))
            assert error(model, each, Recorder(engine).run(each)[0]) < 1e-4


def test_an_adapter_that_cannot_work_fails_only_its_request_and_says_why(tmp_path):
    base = save_tiny_model(tmp_path)
    save_adapter(save_tiny_model(tmp_path / "other", hidden_size=48), tmp_path / "another base model", **VARIANTS[0])
    save_adapter(save_tiny_model(tmp_path / "other", num_hidden_layers=3), tmp_path / "layers.2", **VARIANTS[0])
    save_adapter(base, tmp_path / "use_dora", use_dora=True, **VARIANTS[0])
    save_adapter(base, tmp_path / "lm_head", modules_to_save=["lm_head"], **VARIANTS[0])
    for name in ("damaged", "changed"):
        save_adapter(base, tmp_path / name, **VARIANTS[0])
    (tmp_path / "damaged" / "adapter_model.safetensors").write_bytes(b"oops")
    causes = ["another base model", "layers.2", "use_dora", "lm_head", "damaged", "changed"]
    requests = [request(identify_adapter(str(tmp_path / cause))) for cause in causes]
    (tmp_path / "changed" / "adapter_config.json").write_text(json.dumps({}))
    with start(tmp_path) as engine:
        *refused, served = Recorder(engine).run(*requests, request(None))
    assert served.finish_reason == "length"
    for cause, output in zip(causes, refused, strict=True):
        assert output.failure.kind == "invalid"
        assert cause in output.failure.message.replace(str(tmp_path / cause), "")
