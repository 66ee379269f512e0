import asyncio
import random
import struct
from pathlib import Path

import numpy as np
import openai
import pytest

from cluster.http.app import create_app
from cluster.pipeline.pooling_files import read_pooling_files
from cluster.text.tokenizer import Tokenizer
from cownose import AsyncClient, Client
from engine_core.errors import StartupError
from engine_core.messages import RequestOutput
from tests.cluster.http.serving import client_of, refusal
from tests.cluster.http.test_fuzzing import draw
from tests.cluster.pipeline.scripted import (
    HELLO,
    ScriptedEngines,
    accepted,
    cached_tokenizer_files,
    changed_copy,
    failed,
    load_model,
    smollm2_folder,
)
from workers.download import model_folder

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CLS, SEP, A = 101, 102, 1037


def giving(values):
    def script(request):
        vector = values(request.prompt_token_ids)
        data = struct.pack(f"<{len(vector)}f", *vector)
        return [accepted(request), RequestOutput(request.id, vector=data, finish_reason="stop")]

    return script


@pytest.fixture(scope="module")
def model():
    return load_model(model=str(model_folder(EMBEDDER, weights=False)), served_model_name="bert")


@pytest.fixture(scope="module")
def bert(model):
    with client_of(create_app([model], tuple)) as client:
        yield client


@pytest.fixture(scope="module")
def sdk(bert):
    with Client(str(bert.base_url), max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def reference(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model.config.model)


@pytest.fixture
def embedder(model):
    engines = model.engines = ScriptedEngines()
    engines.limits = {"vocab_size": 30522, "max_model_len": 32, "task": "embed"}
    engines.script = giving(lambda token_ids: [len(token_ids), 4, 0.5])
    return engines


@pytest.fixture
def reranker(embedder):
    embedder.limits["task"], embedder.script = "score", giving(lambda token_ids: [len(token_ids) - 7])
    return embedder


def words(rng):
    return " ".join(rng.choices(["Ray", "naïve", "unswimmable", "海", "[SEP]", "\r\n", "!"], k=rng.randrange(1, 30)))


def test_openais_client_gets_the_same_vectors_in_both_encodings(bert, embedder):
    with openai.OpenAI(base_url=f"{bert.base_url}/v1", api_key="any") as client:
        for options in ({}, {"encoding_format": "float"}):
            answer = client.embeddings.create(model="bert", input=["a", "a a"], **options)
            assert [(each.index, each.embedding) for each in answer.data] == [(0, [3, 4, 0.5]), (1, [4, 4, 0.5])]
            assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == ("bert", 7, 7)


def test_texts_get_the_ids_that_transformers_gives_them(sdk, embedder, reference):
    rng = random.Random(0)
    texts = ["", *(words(rng) for _ in range(50))]
    for given, length in [(-1, 32), (9, 9), (1000, 32)]:
        embedder.requests.clear()
        sdk.embed(texts, truncate_prompt_tokens=given)
        expected = reference(texts, truncation=True, max_length=length)["input_ids"]
        assert [request.prompt_token_ids for request in embedder.requests] == expected


def test_ids_are_taken_as_they_are(sdk, embedder):
    sdk.embed([5, 6])
    sdk.embed([[5, 6, 7, 8], "a"], truncate_prompt_tokens=3)
    sdk.embed("a", add_special_tokens=False)
    assert [request.prompt_token_ids for request in embedder.requests] == [[5, 6], [5, 6, 7], [CLS, A, SEP], [A]]
    assert sdk.detokenize(sdk.tokenize("Unswimmable rays", add_special_tokens=False)) == "unswimmable rays"


def test_a_cut_vector_is_normalised_again(sdk, embedder):
    assert np.allclose(sdk.embed("a", dimensions=2).vectors, [[0.6, 0.8]])


def test_the_largest_call_keeps_its_order_and_never_fills_a_queue(sdk, embedder):
    script, queued = embedder.script, []
    embedder.script = lambda request: queued.append(len(embedder.running)) or script(request)
    answer = sdk.embed(["a " * (index % 30) for index in range(2048)], priority=3)
    assert [vector[0] for vector in answer.vectors] == [index % 30 + 2 for index in range(2048)]
    assert max(queued) == 256
    assert {request.priority for request in embedder.requests} == {3}


def test_one_failed_input_ends_the_whole_call(bert, embedder):
    embedder.script = lambda request: [
        failed(request, "overloaded") if request.id.endswith("-300") else accepted(request)
    ]
    refusal(bert.post("/v1/embeddings", json={"input": ["a"] * 1000}), 429)
    assert not embedder.running


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "`input` is not valid"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"input": ["a", "a " * 31]}, "maximum context length is 32 tokens, and `input[1]` makes 33"),
        ({"input": "a" * (2**20 + 1)}, "1,048,576 characters"),
        ({"input": [[]]}, "`input[0]` is empty"),
        ({"input": [30522]}, "ids are below 30522"),
        ({"input": [1, "a"]}, "mixes"),
        ({"dimensions": 4}, "at most this model's 3"),
        ({"truncate_prompt_tokens": 2}, "more than 2"),
        ({"encoding_format": "int8"}, "`encoding_format`"),
    ],
)
def test_a_bad_input_is_refused_by_its_cause(bert, embedder, fields, cause):
    assert cause in refusal(bert.post("/v1/embeddings", json={"input": "a", **fields}))
    assert not embedder.running


@pytest.mark.parametrize(("path", "engines_name"), [("/v1/embeddings", "embedder"), ("/v1/rerank", "reranker")])
def test_no_request_is_a_500(bert, request, path, engines_name):
    engines, document = request.getfixturevalue(engines_name), bert.get("/openapi.json").json()
    schema, rng = (
        document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"],
        random.Random(0),
    )
    bodies = [draw(rng, schema, document["components"]["schemas"]) for _ in range(150)]
    assert {bert.post(path, json=body).status_code for body in bodies} == {200, 400}
    assert not engines.running


def test_a_model_of_another_kind_names_the_route_that_it_serves(bert, http, embedder):
    assert "use /v1/embeddings" in refusal(bert.post("/v1/chat/completions", json={"messages": HELLO}))
    assert "use /v1/embeddings" in refusal(bert.post("/v1/rerank", json={"query": "a", "documents": ["a"]}))
    assert "use /v1/chat/completions" in refusal(http.post("/v1/embeddings", json={"input": "a"}))


def test_pairs_get_the_ids_and_segments_that_transformers_gives_them(sdk, reranker, reference):
    rng = random.Random(0)
    for length in (5, 6, 17, 18, 31, 32) * 2:
        reranker.requests.clear()
        query, documents = words(rng), [words(rng) for _ in range(20)]
        sdk.rerank(query, documents, truncate_prompt_tokens=length)
        expected = reference([query] * 20, documents, truncation=True, max_length=length)
        assert [request.prompt_token_ids for request in reranker.requests] == expected["input_ids"]
        starts = [types.index(1) for types in expected["token_type_ids"]]
        assert [request.pooling.second_segment for request in reranker.requests] == starts


def test_documents_come_best_first(bert, reranker):
    async def rerank(**fields):
        async with AsyncClient(str(bert.base_url)) as client:
            return await client.rerank("a", ["a", {"text": "a a a"}, "b"], **fields)

    ranked = asyncio.run(rerank(top_n=2)).results
    assert [(each.index, each.document) for each in ranked] == [(1, {"text": "a a a"}), (0, {"text": "a"})]
    assert ranked[0].relevance_score == 0.5
    ranked = asyncio.run(rerank(return_documents=False, max_tokens_per_doc=1)).results
    assert [(each.index, each.document) for each in ranked] == [(0, None), (1, None), (2, None)]
    assert bert.post("/v2/rerank", json={"query": "a", "documents": ["a"]}).json()["usage"]["total_tokens"] == 5


def test_the_models_files_set_the_text_and_the_score(model, tmp_path):
    assert read_pooling_files(model_folder(RERANKER, weights=False)).activation(-9.0) == -9.0
    options = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    files = {"sentence_bert_config.json": {"do_lower_case": True}, "config_sentence_transformers.json": options}
    read = read_pooling_files(changed_copy(Path(model.config.model), tmp_path, files))
    assert (read.lowercases, read.prefix, read.normalizes) == (True, "query: ", True)
    assert (read.activation(-1e4), read.activation(1e4)) == (0, 1)
    lowering = Tokenizer(cached_tokenizer_files(smollm2_folder()).definition, lowercases=True)
    assert b"".join(map(lowering.token_bytes, lowering.encode("RAY"))) == b"ray"

    (tmp_path / "config_sentence_transformers.json").write_text('{"activation_fn": "torch.nn.Softplus"}')
    with pytest.raises(StartupError, match="Softplus"):
        read_pooling_files(tmp_path)
