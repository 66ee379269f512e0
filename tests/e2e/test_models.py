"""Real models and engines behind the routes, against the libraries that the models were made for."""

import asyncio
import random
from contextlib import closing
from functools import partial

import httpx
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from cluster.config import ServerConfig
from cluster.http.app import create_app
from cluster.http.policy import Policy
from cluster.offline.engines import LocalEngines
from cluster.offline.llm import LLM
from cownose import AsyncClient, BadRequestError, image
from tests.cluster.http.test_pooling import EMBEDDER, RERANKER
from tests.cluster.images.files import VISION_MODEL, saved
from tests.cluster.pipeline.scripted import HELLO, MODEL, changed_copy, load_model
from tests.workers.tiny import save_tiny_model
from workers.build import build_engine
from workers.download import model_folder

PASSAGES = [
    "Cownose rays crush clams and oysters between plates of flat teeth.",
    "Paris is the capital of France.",
    "Rays migrate in schools of thousands, and feed on the sea floor.",
    "An X-ray shows a broken bone.",
    "Naïve CAFÉ owners sell 海鮮\r\nand bread.",
]


def test_embeddings_are_those_of_sentence_transformers_alone_and_batched():
    from sentence_transformers import SentenceTransformer

    folder, rng = model_folder(EMBEDDER, weights=True), random.Random(0)
    texts = ["", *(" ".join(rng.choices(PASSAGES, k=count)) for count in [1, 1, 2, 3, 5, 8, 40] * 3)]
    reference = SentenceTransformer(str(folder))
    with LLM(folder) as llm:
        batched = np.array(llm.embed(texts, truncate_prompt_tokens=-1).vectors)
        alone = np.array([llm.embed(text, truncate_prompt_tokens=-1).vectors[0] for text in texts])
        cut = np.array(llm.embed(PASSAGES, dimensions=64).vectors)
        with pytest.raises(BadRequestError, match="is an embedding model"):
            llm.chat(HELLO)
        with pytest.raises(BadRequestError, match="maximum context length is 256"):
            llm.embed(texts)
    expected = reference.encode(texts)
    expected_cut = reference.encode(PASSAGES, truncate_dim=64, normalize_embeddings=True)
    for actual, wanted in [(batched, expected), (alone, expected), (cut, expected_cut)]:
        assert np.allclose(np.linalg.norm(actual, axis=1), 1, atol=1e-4)
        assert (actual * wanted).sum(axis=1).min() > 0.999


def test_the_reranker_ranks_as_sentence_transformers_does():
    from sentence_transformers import CrossEncoder

    folder, documents = model_folder(RERANKER, weights=True), [*PASSAGES, PASSAGES[2] * 60]
    reference = CrossEncoder(str(folder))
    with LLM(folder, dtype="float32") as llm:
        for query in ("What do rays eat?", "Where is Paris?"):
            results, expected = (
                llm.rerank(query, documents, truncate_prompt_tokens=-1).results,
                reference.rank(query, documents),
            )
            assert [each.index for each in results] == [each["corpus_id"] for each in expected]
            assert np.allclose(
                [each.relevance_score for each in results], [each["score"] for each in expected], atol=2e-3
            )


def test_an_adapter_for_another_base_model_is_refused_and_harms_nothing(tmp_path):
    from peft import LoraConfig, get_peft_model

    tiny = save_tiny_model(tmp_path / "tiny")
    get_peft_model(tiny, LoraConfig(r=4, target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    config = ServerConfig(model=MODEL, kv_cache_tokens=256)

    async def run():
        engines = LocalEngines(MODEL, partial(build_engine, config), asyncio.get_running_loop())
        app = create_app([load_model(engines)], tuple, lambda: Policy(admin_keys=frozenset(["admin"])))
        with closing(engines):
            engines.start()
            async with AsyncClient(api_key="admin", transport=httpx.ASGITransport(app), trust_env=False) as client:
                with pytest.raises(BadRequestError, match="another base model"):
                    await client.load_adapter("foreign", tmp_path / "adapter")
                assert [model.id for model in await client.models()] == [MODEL]
                assert (await client.chat(HELLO, max_tokens=2, temperature=0)).text

    asyncio.run(run())


def drawing(colour):
    picture = Image.new("RGB", (640, 200), "white")
    ImageDraw.Draw(picture).ellipse((240, 20, 400, 180), colour)
    return picture


def greedy_tokens(folder, picture, question, count):
    """What `transformers` answers."""
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, image_seq_len=64)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor([picture], text, return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :].tolist()


def test_smolvlm_gives_the_tokens_of_transformers_and_caches_by_the_picture(tmp_path):
    small = {"preprocessor_config.json": {"size": {"longest_edge": 512}}}
    folder, question = changed_copy(model_folder(VISION_MODEL, weights=True), tmp_path, small), "What colour is it?"
    with LLM(folder, dtype="float32", kv_cache_tokens=1024) as llm:

        def ask(picture):
            messages = [{"role": "user", "content": [image(saved(picture)), {"type": "text", "text": question}]}]
            return llm.chat(messages, temperature=0, max_tokens=8, return_token_ids=True)

        first, again, other = map(ask, [drawing("red"), drawing("red"), drawing("blue")])
    assert first.choices[0].token_ids == greedy_tokens(folder, drawing("red"), question, 8)
    assert again.text == first.text and "red" in first.text.lower() and "blue" in other.text.lower()
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in (first, again, other)]
    assert cached == [0, (first.usage.prompt_tokens - 1) // 16 * 16, 0]
