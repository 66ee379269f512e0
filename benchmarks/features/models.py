"""Adapters, embeddings, images and the model families, beside the libraries that define them."""

import base64
import io
import random
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from benchmarks.features.harness import PROSE, Bench, chats, fresh_salt, per_second, rate, serve
from cluster.offline import LLM
from cownose import Client
from tests.e2e.servers import KEY, MODEL, Server

_EMBEDDER, _VISION_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolVLM-256M-Instruct"
_ADAPTERS = {"rank 8 on q and v": (8, ["q_proj", "v_proj"]), "rank 16 on every linear layer": (16, "all-linear")}
_SHAPE = {"vocab_size": 49152, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "head_dim": 64}
_SHAPE |= {
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "max_position_embeddings": 4096,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 512},
    "qwen3_5_text": {"linear_num_key_heads": 6, "linear_num_value_heads": 6},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512},
}


def adapters(bench: Bench) -> None:
    from peft import LoraConfig, get_peft_model

    with tempfile.TemporaryDirectory() as folder:
        flags, base = [], AutoModelForCausalLM.from_pretrained(MODEL)
        for rank, targets in _ADAPTERS.values():
            for index in range(8):
                model = get_peft_model(base, LoraConfig(r=rank, target_modules=targets, init_lora_weights=False))
                model.save_pretrained(f"{folder}/{rank}-{index}")
                flags += ["--lora", f"{rank}-{index}={folder}/{rank}-{index}"]
                base = model.unload()
        with serve("--no-speculation", *flags) as server:
            cases = {"the base model": partial(_adapted, server, [MODEL])}
            for name, (rank, _) in _ADAPTERS.items():
                cases[f"8 of {name}"] = partial(_adapted, server, [f"{rank}-{index}" for index in range(8)])
            bench.compare("Adapters, 32 clients: output tokens/s", cases)


def _adapted(server: Server, names: list[str]) -> float:
    # A salt for each request keeps the base model from gaining by a template that adapters cannot share.
    posts = [chats(32, model=names[index % len(names)], cache_salt=fresh_salt())[index] for index in range(32)]
    return rate(server, posts, 32)


def embeddings(bench: Bench) -> None:
    from sentence_transformers import SentenceTransformer

    rng = random.Random(0)
    starts = [rng.randrange(len(PROSE) - 200) for _ in range(1000)]
    texts = [" ".join(PROSE[start : start + int(rng.triangular(3, 120, 3))]) for start in starts]
    for dtype in ("bfloat16", "float32"):
        reference = SentenceTransformer(_EMBEDDER, model_kwargs={"dtype": getattr(torch, dtype)})
        with serve("--dtype", dtype, model=_EMBEDDER) as server, Client(server.url, api_key=KEY) as client:
            encoders = {
                "sentence-transformers, in process": reference.encode,
                "Cownose, through HTTP": lambda texts: client.embed(texts, truncate_prompt_tokens=-1).vectors,
            }
            for calls in ([[text] for text in texts[:50]], [texts]):
                cases = {name: partial(per_second, partial(_count, encode, calls)) for name, encode in encoders.items()}
                bench.compare(f"Embeddings in {dtype}, {len(calls[0])} in a call: texts/s", cases)


def _count(encode: Any, calls: list[list[str]]) -> int:
    return sum(len(encode(texts)) for texts in calls)


def images(bench: Bench) -> None:
    processor = AutoProcessor.from_pretrained(_VISION_MODEL, backend="pil")
    reference = AutoModelForImageTextToText.from_pretrained(_VISION_MODEL, dtype=torch.bfloat16)

    def question(image_part: Any) -> list[Any]:
        return [{"role": "user", "content": [image_part, {"type": "text", "text": "What is in this picture?"}]}]

    def picture() -> Image.Image:
        return Image.effect_noise((640, 320), 50).convert("RGB")

    def ask_transformers() -> int:
        prompt = processor.apply_chat_template(question({"type": "image"}), add_generation_prompt=True)
        inputs = processor(text=prompt, images=[picture()], return_tensors="pt")
        reference.generate(**inputs, do_sample=False, min_new_tokens=32, max_new_tokens=32)
        return 60

    def ask_cownose() -> int:
        picture().save(file := io.BytesIO(), "PNG")
        url = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
        fields = {"temperature": 0, "min_tokens": 32, "max_tokens": 32, "cache_salt": fresh_salt()}
        body = {"messages": question({"type": "image_url", "image_url": url}), **fields}
        server.http.post("/v1/chat/completions", json=body).raise_for_status()
        return 60

    with serve("--no-speculation", model=_VISION_MODEL) as server:
        cases = {"transformers, in process": ask_transformers, "Cownose, through HTTP": ask_cownose}
        title = "A new picture of 9 tiles and 32 tokens out, in bfloat16: requests a minute"
        bench.compare(title, {name: partial(per_second, ask) for name, ask in cases.items()})


def families(bench: Bench) -> None:
    """Random weights in one shape. The experts that a token uses add up to the others' MLP."""
    with tempfile.TemporaryDirectory() as folder:
        models = {}
        for family, fields in _FAMILIES.items():
            AutoConfig.for_model(family, **_SHAPE, **fields).save_pretrained(path := Path(folder, family))
            AutoTokenizer.from_pretrained(MODEL).save_pretrained(path)
            models[family] = {"model": str(path), "load_format": "random"}
        models["GPT-2, through transformers"] = {"model": "openai-community/gpt2"}
        with ExitStack() as stack:
            loaded = {
                name: stack.enter_context(closing(LLM(**each, speculation=False))) for name, each in models.items()
            }
            for count, length in [(1, 64), (32, 64), (1, 960)]:
                cases = {
                    name: partial(per_second, partial(_generate, llm, count, length)) for name, llm in loaded.items()
                }
                bench.compare(
                    f"Families, offline, {count} prompts of {length} tokens and 32 out: output tokens/s", cases
                )


def _generate(llm: LLM, count: int, length: int) -> int:
    prompts = [random.choices(range(100, 40000), k=length) for _ in range(count)]
    return sum(each.usage.completion_tokens for each in llm.complete_many(prompts, max_tokens=32, ignore_eos=True))
