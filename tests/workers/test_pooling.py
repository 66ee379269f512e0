"""Embedders and cross-encoders, against `transformers`."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from engine_core.config import EngineConfig
from engine_core.errors import StartupError
from engine_core.messages import Pooling
from tests.engine_core.fakes import Recorder, new_request
from tests.workers.test_families import TOKEN_IDS
from tests.workers.tiny import SHAPE, relative_error, save_randomized
from workers.build import build_engine

PROMPTS = [[token_id for token_id in TOKEN_IDS[:length] if token_id > 1] for length in (300, 1, 17, 60)]
POOLS = {"cls": lambda x: x[0], "mean": lambda x: x.mean(0), "lasttoken": lambda x: x[-1]}


def save(folder, model_type, kind=AutoModel, **fields):
    return save_randomized(kind.from_config(AutoConfig.for_model(model_type, **SHAPE, **fields)), folder)


def save_modules(folder, **modules):
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for kind, fields in modules.items():
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": f"{len(listed)}_{kind}"})
        (folder / listed[-1]["path"]).mkdir()
        (folder / listed[-1]["path"] / "config.json").write_text(json.dumps(fields))
    (folder / "modules.json").write_text(json.dumps(listed))


def vectors(folder, second_segment=None):
    """They are the same alone, and together with a warm cache."""
    requests = [new_request(prompt, pooling=Pooling(second_segment)) for prompt in PROMPTS]
    with closing(build_engine(EngineConfig(model=str(folder), dtype="float32", max_num_batched_tokens=50))) as engine:
        alone = [np.frombuffer(Recorder(engine).run(request)[0].vector, "<f4") for request in requests]
        together = [np.frombuffer(output.vector, "<f4") for output in Recorder(engine).run(*requests)]
    np.testing.assert_allclose(alone, together, atol=1e-6)
    return torch.tensor(np.stack(together))


@pytest.mark.parametrize(
    ("model_type", "mode"), [("bert", "cls"), ("xlm-roberta", "mean"), ("qwen3", "lasttoken"), ("llama", "mean")]
)
@torch.no_grad()
def test_embeddings_are_pooled_as_the_models_files_say(model_type, mode, tmp_path):
    model = save(tmp_path, model_type)
    save_modules(tmp_path, Pooling={"pooling_mode": mode}, Normalize={})
    expected = torch.stack([POOLS[mode](model(torch.tensor([prompt])).last_hidden_state[0]) for prompt in PROMPTS])
    assert relative_error(vectors(tmp_path), torch.nn.functional.normalize(expected)) < 1e-4


@torch.no_grad()
def test_a_dense_layer_follows_the_pooling(tmp_path):
    model, weight = save(tmp_path, "bert"), torch.randn(5, 72) / 8
    dense = {"in_features": 72, "out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    save_modules(tmp_path, Pooling={"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, Dense=dense)
    save_file({"linear.weight": weight}, tmp_path / "2_Dense" / "model.safetensors")
    expected = torch.stack([model(torch.tensor([prompt])).last_hidden_state[0, 0] for prompt in PROMPTS])
    assert relative_error(vectors(tmp_path), (expected @ weight.T).tanh()) < 1e-4


@pytest.mark.parametrize(("model_type", "segments"), [("bert", 2), ("roberta", 1)])
@torch.no_grad()
def test_a_cross_encoder_gives_its_classifiers_logits(model_type, segments, tmp_path):
    model = save(tmp_path, model_type, AutoModelForSequenceClassification, num_labels=1, type_vocab_size=segments)
    expected = [
        model(torch.tensor([prompt]), token_type_ids=(torch.arange(len(prompt)) >= 9)[None] * (segments - 1)).logits
        for prompt in PROMPTS
    ]
    assert relative_error(vectors(tmp_path, second_segment=9), torch.cat(expected)) < 1e-4


def test_an_embedder_refuses_to_generate(tmp_path):
    save(tmp_path, "bert")
    with closing(build_engine(EngineConfig(model=str(tmp_path)))) as engine:
        assert "generates no text" in Recorder(engine).run(new_request([5]))[0].failure.message


def test_an_unknown_way_of_pooling_is_refused(tmp_path):
    save(tmp_path, "bert")
    save_modules(tmp_path, Pooling={"pooling_mode_max_tokens": True})
    with pytest.raises(StartupError, match="max_tokens is not supported"):
        build_engine(EngineConfig(model=str(tmp_path)))
