"""The checks that every device's operations are held to. `scripts/gpu-check` runs them too, so they need no pytest.

A check takes the operations and a source of random tensors, and returns a list of results.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from engine_core.config import BLOCK_SIZE
from engine_core.trailing import RecurrentState, Window
from tests.workers.tiny import relative_error
from workers.batch import Batch
from workers.fp8 import Fp8
from workers.ops.interface import Attention, Recurrence
from workers.ops.reference import ReferenceOps

TABLE_ROWS = 500
SIZES = [[(0, 0, count)] for count in (1, 2, 3, 4, 5, 6, 7, 17, 193, 400)]
FEW_SIZES = [[(0, 0, count)] for count in (1, 70, 5)]


def worst_error(check, ops):
    """Against the reference. A NaN is the worst of all."""

    def results(ops):
        generator = torch.Generator().manual_seed(0)
        return check(ops, lambda *shape: torch.randn(shape, generator=generator).bfloat16().float())

    pairs = list(zip(results(ops), results(ReferenceOps(ops.dtype)), strict=True))
    assert all(actual.shape == expected.shape for actual, expected in pairs)
    return torch.tensor([relative_error(actual.cpu(), expected) for actual, expected in pairs]).max().item()


def run_steps(ops, forward, steps, block_tables=(), kind=None, adapters=(0,) * 8):
    """Each step is a list of (row, start, stop). Its outputs are its inputs, backwards, without the first.

    A fourth number says how many of the tokens are drafts. `kind` is that of the tables, and `adapters` go by row.
    """
    batch, results = Batch(640, 8, 1024, [kind] if kind else []), []
    for row, table in enumerate(block_tables):
        batch.tables_of(kind)[row, : len(table)] = table
    captured = ops.capture(forward, batch)
    for step in steps:
        tokens = [(row, p, stop - 1 - sum(drafts)) for row, start, stop, *drafts in step for p in range(start, stop)]
        rows, positions, ends = zip(*tokens, strict=True)
        batch.ends.positions[: len(rows)] = ends
        batch.inputs.adapters[: len(rows)] = [adapters[row] for row in rows]
        batch.image_rows[: len(rows)] = [position if position % 3 else -1 for position in positions]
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


def sums_whose_terms_all_have_one_sign(ops, randn):
    """The worst case for integer sums: a row times itself, and even attention over values that lie along one axis."""
    table, layer = ops.pack(randn(TABLE_ROWS, 1020).sign()), attention_layer(ops, randn, 1, 1, 16)
    values = torch.zeros(TABLE_ROWS, 3 * 16)
    values[:, -1] = 1
    results = run_steps(ops, lambda batch: ops.linear(ops.embed(table, batch), table), FEW_SIZES)
    return results + run_steps(ops, attention_forward(ops, ops.pack(values), layer), [[(0, 0, 260)]], [range(17)])


def scaled_looked_up_and_replaced_rows(ops, randn):
    table, places, images = ops.pack(randn(TABLE_ROWS, 70)), ops.constant(randn(70, 70)), ops.constant(randn(70, 70))

    def forward(batch):
        x = ops.look_up(places, batch.inputs.positions, batch, add_to=ops.embed(table, batch, 2.5))
        return ops.replace_rows(x, images, batch.image_rows)

    return run_steps(ops, forward, FEW_SIZES)


def norms_on_the_residual_stream_and_a_gate(ops, randn):
    table, matrix = ops.pack(randn(TABLE_ROWS, 70) + 1), ops.pack(randn(70, 70) / 8)
    weight, bias = ops.constant(randn(70)), ops.constant(randn(70))

    def forward(batch):
        x = ops.layer_norm(ops.linear(ops.embed(table, batch), matrix, ops.embed(table, batch)), weight, bias, 0.1)
        x = ops.rms_norm(ops.linear(x, matrix), weight, 0.1, add_to=x)
        return ops.gate(ops.rms_norm(x, weight, 0.1), ops.linear(x, matrix))

    return run_steps(ops, forward, FEW_SIZES)


def activation(kind, is_gated, ops, randn):
    table = ops.pack(randn(TABLE_ROWS, 38))
    weight = (ops.pack_gated if is_gated else ops.pack)(randn(70, 38) / 4, randn(70))
    return run_steps(ops, lambda batch: ops.activated_linear(ops.embed(table, batch), weight, kind), FEW_SIZES)


def adapters_in_mixed_batches(ops, randn):
    """Slot 9 changes one matrix only, and is then given to an adapter that changes only the other."""
    table, up, down = ops.pack(randn(TABLE_ROWS, 150)), ops.pack_gated(randn(140, 150) / 8), ops.pack(randn(150, 70))

    def load(matrix, slot, rank):
        inputs, outputs = (150, 140) if matrix is up else (70, 150)
        factors = (randn(rank, inputs) / 16, randn(outputs, rank)) if rank else None
        with ThreadPoolExecutor(1) as thread:
            thread.submit(ops.set_adapter, matrix, slot, factors).result()

    def forward(batch):
        x = ops.embed(table, batch)
        inner = ops.select_outputs(ops.activated_linear(x, up, "silu", batch.inputs), batch)
        return ops.linear(inner, down, ops.select_outputs(x, batch), batch.outputs)

    steps, slots = [[(0, 0, 2), (1, 0, 35), (2, 0, 1), (3, 0, 3)], [(0, 0, 3)]], [0, 255, 9, 255]
    for arguments in (up, 255, 3), (down, 255, 20), (up, 9, 33):
        load(*arguments)
    results = run_steps(ops, forward, steps, adapters=slots)
    load(up, 9, 0)
    load(down, 9, 1)
    return results + run_steps(ops, forward, [[(2, 0, 2), (3, 0, 2)]], adapters=slots)


def mixture_of_experts(count, top_k, renormalizes, kind, hidden, inner, ops, randn):
    table = ops.pack(randn(TABLE_ROWS, hidden))
    matrices = randn(count, hidden) / 8, randn(count, 2 * inner, hidden) / 8, randn(count, hidden, inner)
    experts = ops.pack_experts(*matrices, top_k, renormalizes)
    return run_steps(
        ops,
        lambda batch: ops.mix_experts(ops.embed(table, batch), experts, kind, ops.embed(table, batch)),
        FEW_SIZES[:2],
    )


def a_nan_among_experts_spoils_only_its_token(ops, randn):
    values = randn(TABLE_ROWS, 16)
    values[0] = torch.nan
    table, experts = ops.pack(values), ops.pack_experts(randn(3, 16), randn(3, 32, 16), randn(3, 16, 16), 2, True)
    (result,) = run_steps(
        ops,
        lambda batch: ops.mix_experts(ops.embed(table, batch), experts, "silu", ops.embed(table, batch)),
        [[(0, 0, 5)]],
    )
    assert result[0].isnan().all()
    return [result[1:]]


def recurrent_layer(ops, randn, heads, key_heads, key_dim, value_dim, taps):
    channels = 2 * key_heads * key_dim + heads * value_dim
    return Recurrence(
        num_heads=heads,
        num_key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        taps=ops.constant(randn(taps, channels)),
        decay_rates=ops.constant(randn(heads).abs() / 4),
        decay_biases=ops.constant(randn(heads)),
        norm=ops.constant(randn(value_dim)),
        norm_eps=1e-6,
        history=ops.state_cache(6, taps - 1, channels),
        states=ops.state_cache(6, heads, key_dim, value_dim),
    )


def recurrence_with_drafts_and_a_shared_block(shape, ops, randn):
    """Row 1 starts from row 0's first block. Row 2 keeps no state at the end of its first."""
    layer, (heads, _, _, value_dim, _) = recurrent_layer(ops, randn, *shape), shape
    table = ops.pack(randn(TABLE_ROWS, layer.taps.shape[1] + heads * (value_dim + 2)))
    steps = [[(0, 0, 17)], [(1, 16, 18), (0, 17, 20, 2), (2, 0, 17)], [(0, 18, 19), (1, 18, 19)]]
    tables = [[4, 1], [4, 2], [-1, 0]]
    results = run_steps(
        ops, lambda batch: ops.recur(ops.embed(table, batch), layer, batch), steps, tables, RecurrentState()
    )
    return [*results, layer.history, layer.states]


def attention_in_both_directions(ops, randn):
    table, layer = ops.pack(randn(TABLE_ROWS, 6 * 24)), attention_layer(ops, randn, 2, 2, 24)

    def forward(batch):
        return ops.attend(ops.rotate_and_store(ops.embed(table, batch), layer, batch), layer, batch, batch.ends)

    return run_steps(ops, forward, [[(0, 0, 70), (1, 0, 1), (2, 0, 18)]], [[9, 3, 5, 1, 0], [2], [8, 7]])


def attention_in_a_window_that_reuses_its_blocks(ops, randn):
    table = ops.pack(randn(TABLE_ROWS, 4 * 16))
    layer = replace(attention_layer(ops, randn, 2, 1, 16, 10), cache_kind=Window(10))
    steps = [[(0, 0, 30), (1, 0, 2)], [(0, 30, 45), (1, 2, 3)]]
    return run_steps(ops, attention_forward(ops, table, layer), steps, [[7, 3, 7], [5]], layer.cache_kind)


def captures_that_take_turns_and_read_rewritten_constants(ops, randn):
    inbox, matrix, runs, results = ops.constant(torch.zeros(6, 20)), ops.pack(randn(20, 20) / 4), [], []
    for size in 6, 3:
        batch = Batch(size, 1, size)
        batch.fill([0] * size, [0] * size, range(size), [])
        runs.append(
            ops.capture(lambda batch: ops.linear(ops.look_up(inbox, batch.inputs.positions, batch), matrix), batch)
        )
    for _ in range(2):
        inbox.copy_(randn(6, 20))
        results.append(runs[0]().clone())
        inbox[1:3] = results[-1][4:]
        results.append(runs[1]().clone())
    return results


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
    "sums of one sign": sums_whose_terms_all_have_one_sign,
    "attention in both directions": attention_in_both_directions,
    "attention with trailing tables": attention_in_a_window_that_reuses_its_blocks,
    "scaled, looked-up and replaced rows": scaled_looked_up_and_replaced_rows,
    "residual norms and a gate": norms_on_the_residual_stream_and_a_gate,
    **{
        f"activation {kind}{', gated' * is_gated}": partial(activation, kind, is_gated)
        for kind in ("silu", "gelu", "gelu_tanh")
        for is_gated in (False, True)
    },
    "adapters": adapters_in_mixed_batches,
    "experts, 3 of 7": partial(mixture_of_experts, 7, 3, False, "gelu_tanh", 24, 20),
    "experts, 2 of 2": partial(mixture_of_experts, 2, 2, True, "silu", 72, 70),
    "experts with a NaN": a_nan_among_experts_spoils_only_its_token,
    "recurrence": partial(recurrence_with_drafts_and_a_shared_block, (2, 1, 24, 72, 4)),
    "captures that take turns": captures_that_take_turns_and_read_rewritten_constants,
}
