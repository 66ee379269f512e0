"""Tiny random models that `transformers` builds, and our decoder loaded from them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine_core.blocks import blocks_for
from workers.batch import Batch
from workers.models.checkpoint import Checkpoint
from workers.models.decoder import Decoder
from workers.models.spec import read_spec

VOCAB_SIZE = 203
MAX_LENGTH = 1024

SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LENGTH,
}


def save_tiny_model(folder, model_type="llama", **fields):
    """Every parameter is random, norms and biases too, and exact in bfloat16."""
    return save_randomized(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**SHAPE, **fields})), folder
    )


def save_randomized(model, folder):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn_like(parameter) * 1.5 * parameter.shape[-1] ** -0.5 + ("norm" in name.lower())
        parameter.data.copy_(values.bfloat16())
    model.save_pretrained(folder)
    return model.eval()


def all_logits(folder, ops, token_ids, chunk_size=128):
    """Our logits at every position of one sequence."""
    model, blocks = Decoder(read_spec(folder).body, Checkpoint(folder), ops), blocks_for(len(token_ids))
    model.allocate_cache(dict.fromkeys(model.block_bytes, blocks), len(token_ids))
    batch = Batch(chunk_size, 1, len(token_ids), filter(None, model.block_bytes))
    for tables in batch.row_arrays:
        tables[0] = list(reversed(range(blocks)))
    forward, logits = model.capture(batch), []
    for start in range(0, len(token_ids), chunk_size):
        chunk = token_ids[start : start + chunk_size]
        batch.ends.positions[:] = start + len(chunk) - 1
        batch.fill(chunk, [0] * len(chunk), range(start, start + len(chunk)), range(len(chunk)))
        logits.append(forward().clone())
    ops.close()
    return torch.cat(logits)


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()
