"""The checks that every device's operations are held to. `scripts/gpu-check` runs them too, so they need no pytest.

A check takes the operations and a source of random tensors, and returns a list of results.
"""

import random
from functools import partial

import torch

from engine_core.config import BLOCK_SIZE
from tests.workers.tiny import relative_error
from workers.batch import Batch
from workers.fp8 import Fp8
from workers.ops.interface import Attention
from workers.ops.reference import ReferenceOps

TABLE_ROWS = 500
SIZES = [[(0, 0, count)] for count in (1, 2, 3, 4, 5, 6, 7, 17, 193, 400)]


def worst_error(check, ops):
    """Against the reference. A NaN is the worst of all."""

    def results(ops):
        generator = torch.Generator().manual_seed(0)
        return check(ops, lambda *shape: torch.randn(shape, generator=generator).bfloat16().float())

    pairs = list(zip(results(ops), results(ReferenceOps(ops.dtype)), strict=True))
    assert all(actual.shape == expected.shape for actual, expected in pairs)
    return torch.tensor([relative_error(actual.cpu(), expected) for actual, expected in pairs]).max().item()


def run_steps(ops, forward, steps, block_tables=()):
    """Each step is a list of (row, start, stop). Its outputs are its inputs, backwards, without the first."""
    batch, results = Batch(640, 8, 1024), []
    for row, table in enumerate(block_tables):
        batch.block_tables[row, : len(table)] = table
    captured = ops.capture(forward, batch)
    for step in steps:
        rows, positions = zip(*[(row, p) for row, start, stop in step for p in range(start, stop)], strict=True)
        token_ids = [
            (7 * position + (position >= 528) * row) % TABLE_ROWS for row, position in zip(rows, positions, strict=True)
        ]
        batch.fill(token_ids, rows, positions, range(len(rows) - 1, 0, -1) or [0])
        results.append(captured().clone())
    return results


def embedding_norm_and_selection(width, ops, randn):
    table, weight = ops.pack(randn(TABLE_ROWS, width)), ops.constant(randn(width))
    return run_steps(
        ops, lambda batch: ops.rms_norm(ops.select_outputs(ops.embed(table, batch), batch), weight, 0.1), SIZES
    )


def linear_layer(kind, inputs, outputs, has_bias, ops, randn):
    table, norm = ops.pack(randn(TABLE_ROWS, inputs)), ops.constant(randn(inputs))
    residual, last_norm = ops.pack(randn(TABLE_ROWS, outputs)), ops.constant(randn(outputs))
    pack, size = (ops.pack_gated, 2 * outputs) if kind == "gated" else (ops.pack, outputs)
    weight = pack(randn(size, inputs), randn(size) if has_bias else None)

    def forward(batch):
        x = ops.rms_norm(ops.embed(table, batch), norm, 1e-6)
        if kind == "gated":
            return ops.activated_linear(x, weight, "silu")
        x = ops.linear(x, weight, None if kind == "plain" else ops.embed(residual, batch))
        return ops.rms_norm(x, last_norm, 1e-6) if kind == "added and normed" else x

    return run_steps(ops, forward, SIZES)


def fp8_error(ops, inputs, outputs):
    """Of one product with FP8 weights and activations, against the exact one."""
    torch.manual_seed(0)
    table, weight, errors = torch.randn(TABLE_ROWS, inputs), torch.randn(outputs, inputs), []

    def products(ops, weight):
        packed, norm, weight = ops.pack(table), ops.constant(torch.ones(inputs)), ops.pack(weight)
        return run_steps(
            ops, lambda batch: ops.linear(ops.rms_norm(ops.embed(packed, batch), norm, 1e-6), weight), SIZES
        )

    for pair in zip(products(ops, Fp8.quantize(weight)), products(ReferenceOps(torch.float32), weight), strict=True):
        errors.append(relative_error(pair[0].cpu(), pair[1]))
    return torch.tensor(errors).max().item()


def attention_layer(ops, randn, heads, kv_heads, head_dim, window=None, has_norms=False):
    angles = randn(1024, head_dim // 2)
    return Attention(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        window=window,
        rotation=ops.constant(torch.cat([angles.cos(), angles.sin()], dim=1)),
        query_norm=ops.constant(randn(head_dim)) if has_norms else None,
        key_norm=ops.constant(randn(head_dim)) if has_norms else None,
        norm_eps=1e-6,
        cache=ops.kv_cache(100, kv_heads, head_dim),
    )


def attention_forward(ops, table, layer):
    return lambda batch: ops.attend(
        ops.rotate_and_store(ops.embed(table, batch), layer, batch), layer, batch, batch.inputs
    )


def attention_over_mixed_batches_with_shared_blocks(shape, ops, randn):
    heads, kv_heads, head_dim = shape[:3]
    blocks = random.Random(0).sample(range(100), 100)
    shared = 528 // BLOCK_SIZE
    tables = [blocks[:shared] + blocks[40 + 5 * row : 45 + 5 * row] for row in range(3)] + [blocks[60:]]
    steps = [
        [(0, 0, 250), (3, 0, 1)],
        [(3, 1, 2), (0, 250, 540), (1, 528, 531), (2, 528, 529)],
        [(0, 540, 541), (1, 531, 532), (2, 529, 534), (3, 2, 40)],
        [(0, 541, 542), (3, 40, 41)],
    ]
    table = ops.pack(randn(TABLE_ROWS, (heads + 2 * kv_heads) * head_dim))
    return run_steps(ops, attention_forward(ops, table, attention_layer(ops, randn, *shape)), steps, tables)


def infinities_left_in_a_block_do_not_reach_its_next_holder(ops, randn):
    values, layer = randn(TABLE_ROWS, 4 * 64), attention_layer(ops, randn, 2, 1, 64)
    values[7 * 9, -64:] = torch.inf
    steps = [[(0, 0, 12)], [(1, 0, 3)]]
    spoiled, clean = run_steps(ops, attention_forward(ops, ops.pack(values), layer), steps, [[5], [5]])
    assert not spoiled[9:].isfinite().any()
    return spoiled[:9], clean


ATTENTION_SHAPES = [(9, 3, 64), (2, 2, 8), (8, 1, 128, None, True), (14, 2, 80, 300), (64, 1, 16), (4, 2, 32, 5, True)]
CHECKS = {
    **{f"embedding and norm {width}": partial(embedding_norm_and_selection, width) for width in (10, 64, 200)},
    **{
        f"linear, {kind} {shape}": partial(linear_layer, kind, *shape)
        for kind in ("plain", "added", "added and normed", "gated")
        for shape in [(64, 128, False), (38, 70, True), (256, 5, False)]
    },
    **{
        f"attention {shape}": partial(attention_over_mixed_batches_with_shared_blocks, shape)
        for shape in ATTENTION_SHAPES
    },
    "infinities left in a block": infinities_left_in_a_block_do_not_reach_its_next_holder,
}
