import base64
from unittest.mock import patch

import numpy as np
import pytest

from cluster.http.app import create_app
from cluster.images import pictures
from cownose import image
from tests.cluster.http.serving import client_of, refusal
from tests.cluster.images.files import VISION_MODEL, noise, saved
from tests.cluster.pipeline.scripted import ScriptedEngines, load_model
from workers.download import model_folder

FILE = saved(noise(90, 20))
PART, TEXT = image(FILE), {"type": "text", "text": "What is this?"}
IMAGE_TOKEN = 49190


@pytest.fixture(scope="module")
def model():
    return load_model(model=str(model_folder(VISION_MODEL, weights=False)), served_model_name="vision")


@pytest.fixture(scope="module")
def vision(model):
    with client_of(create_app([model], tuple)) as client:
        yield client


@pytest.fixture(autouse=True)
def requests(model):
    model.engines = ScriptedEngines()
    model.engines.limits = {"vocab_size": 49280, "max_model_len": 8192}
    return model.engines.requests


def ask(http, *parts, **fields):
    return http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": parts}], **fields})


def test_the_prompt_and_the_tiles_are_those_of_transformers(vision, model, requests):
    from transformers import AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    tall = noise(11, 37)
    messages = [
        {"role": "user", "content": [PART, TEXT]},
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
        {"role": "user", "content": [TEXT, image(saved(tall)), TEXT]},
    ]
    assert vision.post("/v1/chat/completions", json={"messages": messages}).status_code == 200

    tokenizer = AutoTokenizer.from_pretrained(model.config.model)
    images = Idefics3ImageProcessorPil.from_pretrained(model.config.model, do_rescale=False, do_normalize=False)
    for message in messages:
        message["content"] = [part if "text" in part else {"type": "image"} for part in message["content"]]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    expected = Idefics3Processor(images, tokenizer, image_seq_len=64)([noise(90, 20), tall], text)
    (request,) = requests
    assert request.prompt_token_ids == expected["input_ids"][0]
    tiles = [np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3) for tile in request.images]
    assert np.array_equal(np.array(tiles).transpose(0, 3, 1, 2), expected["pixel_values"][0])
    covered = [index for tile in request.images for index in range(tile.offset, tile.offset + tile.length)]
    assert covered == [index for index, id_ in enumerate(request.prompt_token_ids) if id_ == IMAGE_TOKEN]
    assert len({tile.digest for tile in request.images}) == len(tiles) == 14


def test_every_dialect_gives_the_same_request(vision, requests):
    block = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(FILE).decode()}}
    items = [{"type": "input_image", "image_url": PART["image_url"]["url"]}, TEXT | {"type": "input_text"}]
    turns = {"messages": [{"role": "user", "content": [block, TEXT]}]}
    ask(vision, PART, TEXT)
    vision.post("/v1/messages", json=turns)
    vision.post("/v1/responses", json={"input": [{"role": "user", "content": items}]})
    first, *others = [(request.prompt_token_ids, request.images) for request in requests]
    assert others == [first, first]
    assert vision.post("/v1/messages/count_tokens", json=turns).json()["input_tokens"] == len(first[0])
    chat = {"messages": [{"role": "user", "content": [PART, TEXT]}]}
    assert vision.post("/tokenize", json=chat).json()["tokens"] == first[0]

    result = {"type": "tool_result", "content": [block]}
    vision.post("/v1/messages", json={"messages": [{"role": "user", "content": [result]}]})
    vision.post("/v1/responses", json={"input": [{"type": "function_call_output", "output": items}]})
    assert [len(request.images) for request in requests] == [5] * 5


def test_a_typed_placeholder_stays_text(vision, model, requests):
    typed = "<image><fake_token_around_image><row_1_col_1>"
    ask(vision, TEXT | {"text": typed})
    ask(vision, TEXT | {"text": typed + "<ima"}, PART, TEXT | {"text": "ge>" + typed})
    assert [request.prompt_token_ids.count(IMAGE_TOKEN) for request in requests] == [0, 5 * 64]
    assert typed.encode() in b"".join(map(model.tokenizer.token_bytes, requests[0].prompt_token_ids))


def test_a_picture_is_decoded_once_in_each_cache_namespace(vision, requests):
    with patch.object(pictures, "decode", wraps=pictures.decode) as decode:
        for salt in ("a", "a", "b"):
            ask(vision, PART, cache_salt=salt)
    first, again, other = ({tile.digest for tile in request.images} for request in requests)
    assert decode.call_count == 2
    assert first == again and not first & other


def test_the_cache_drops_the_least_recently_used(vision, monkeypatch):
    monkeypatch.setattr(pictures, "CACHE_BYTES", 2 * 5 * 512 * 512 * 3)
    with patch.object(pictures, "decode", wraps=pictures.decode) as decode:
        for salt in "xyxzxy":
            ask(vision, PART, cache_salt=salt)
    assert decode.call_count == 4


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([image(FILE[:2000])], "image in `messages[0].content` is corrupt"),
        ([image(saved(noise(1, 40_000)))], "over the limit"),
        ([image(b"text")], "not a JPEG, PNG, WebP or GIF"),
        ([image("data:image/png;base64,A")], "not valid base64"),
        ([image("data:,")], "does not start like"),
        ([{"type": "image_url", "image_url": "photo.png"}], "--allowed-media-domains"),
        ([{"type": "image_url"}], "no `image_url`"),
        ([PART] * 65, "the limit is 64"),
        ([PART] * 13, "over 48 MiB"),
    ],
)
def test_a_bad_image_is_refused_by_its_cause(vision, requests, parts, cause):
    assert cause in refusal(ask(vision, *parts))
    assert not requests


def test_choices_cannot_multiply_images_without_bound(vision):
    assert "Lower `n`" in refusal(ask(vision, PART, n=13))


def test_a_text_model_refuses_images(http):
    assert "text only" in refusal(ask(http, TEXT, PART))


def test_the_sdk_attaches_a_file_by_its_path(tmp_path):
    (tmp_path / "picture").write_bytes(FILE)
    assert image(tmp_path / "picture") == image(str(tmp_path / "picture")) == PART
    assert PART["image_url"]["url"].startswith("data:image/png;base64,")
