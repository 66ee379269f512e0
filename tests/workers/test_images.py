"""A tiny Idefics3, against `transformers`."""

import json
from contextlib import closing

import msgspec
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from engine_core.config import EngineConfig
from engine_core.messages import Image
from tests.engine_core.fakes import Recorder, new_request
from tests.workers.tiny import SHAPE, relative_error, save_randomized
from workers.build import build_engine
from workers.models.vision import Idefics3Vision

PLACEHOLDER = 200
PROMPT = [5, 6, 7, *[PLACEHOLDER] * 16, 8, *[PLACEHOLDER] * 16, 9]
PIXELS = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
IMAGES = tuple(
    Image(digest=bytes([index]), offset=3 + 17 * index, length=16, height=32, width=32, pixels=tile.numpy().tobytes())
    for index, tile in enumerate(PIXELS)
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    tower = {"hidden_size": 40, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "idefics3",
        text_config={"model_type": "llama", "pad_token_id": 0, **SHAPE},
        vision_config={"image_size": 32, "patch_size": 4, **tower},
        image_token_id=PLACEHOLDER,
    )
    model = save_randomized(AutoModelForImageTextToText.from_config(config), folder)
    scaling = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.5, 0.25], "rescale_factor": 1 / 255}
    (folder / "preprocessor_config.json").write_text(json.dumps(scaling))
    with closing(build_engine(EngineConfig(model=str(folder), dtype="float32", max_num_batched_tokens=11))) as engine:
        yield model, Recorder(engine)


@torch.no_grad()
def test_logprobs_match_with_images_split_over_steps_and_text_beside_them(served):
    model, recorder = served
    _, output = recorder.run(
        new_request([1], max_tokens=9), new_request(PROMPT, images=IMAGES, max_tokens=4, logprobs=5)
    )
    pixels = (PIXELS / 255 - torch.tensor([0.5, 0.4, 0.3])) / torch.tensor([0.5, 0.5, 0.25])
    logits = model(torch.tensor([PROMPT + output.token_ids[:3]]), pixel_values=pixels.permute(0, 3, 1, 2)[None]).logits[
        0, -4:
    ]
    best = torch.tensor([entry.top_logprobs for entry in output.logprobs])
    assert relative_error(best, logits.log_softmax(1).topk(5).values) < 1e-4


def test_an_image_is_encoded_once_for_each_namespace(served, monkeypatch):
    encoded, encode = [], Idefics3Vision.encode
    monkeypatch.setattr(Idefics3Vision, "encode", lambda self, image: encoded.append(image) or encode(self, image))
    for first_token, tenant in [(1, "a"), (2, "a"), (2, "b")]:
        served[1].run(new_request([first_token, *PROMPT[1:]], images=IMAGES, tenant=tenant, max_tokens=1))
    assert encoded == [*IMAGES, *IMAGES]


def test_an_image_of_another_size_is_refused(served):
    (output,) = served[1].run(new_request(PROMPT, images=(msgspec.structs.replace(IMAGES[0], pixels=b""),)))
    assert "32 by 32" in output.failure.message
