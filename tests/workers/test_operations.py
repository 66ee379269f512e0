"""Each device's operations, against the reference."""

import os
import random
import subprocess
import sys

import pytest
import torch

from engine_core.config import BLOCK_SIZE
from tests.workers.tiny import relative_error
from workers.batch import Batch
from workers.ops.cpu.ops import CpuOps
from workers.ops.interface import Attention
from workers.ops.reference import ReferenceOps

DEVICES = {
    "cpu-float32": (lambda: CpuOps(torch.float32, 3), 1e-5),
    "cpu-bfloat16": (lambda: CpuOps(torch.bfloat16, 3), 1e-2),
}
TABLE_ROWS = 500


@pytest.fixture(params=DEVICES)
def agree(request):
    """Checks that `check(ops, randn)` gives nearly the same on the device as on the reference."""
    make, tolerance = DEVICES[request.param]
    ops = make()

    def run(check):
        def result(ops):
            generator = torch.Generator().manual_seed(0)
            return check(ops, lambda *shape: torch.randn(shape, generator=generator).bfloat16().float())

        for actual, expected in zip(result(ops), result(ReferenceOps(ops.dtype)), strict=True):
            assert actual.shape == expected.shape
            assert relative_error(actual.cpu(), expected) < tolerance

    yield run
    ops.close()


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


SIZES = [[(0, 0, count)] for count in (1, 2, 3, 4, 5, 6, 7, 17, 193, 400)]


@pytest.mark.parametrize("width", [10, 64, 200])
def test_embedding_norm_and_selection(agree, width):
    def check(ops, randn):
        table, weight = ops.pack(randn(TABLE_ROWS, width)), ops.constant(randn(width))
        return run_steps(
            ops, lambda batch: ops.rms_norm(ops.select_outputs(ops.embed(table, batch), batch), weight, 0.1), SIZES
        )

    agree(check)


@pytest.mark.parametrize(("inputs", "outputs", "has_bias"), [(64, 128, False), (38, 70, True), (256, 5, False)])
@pytest.mark.parametrize("kind", ["plain", "added", "gated"])
def test_linear_layers(agree, kind, inputs, outputs, has_bias):
    def check(ops, randn):
        table, norm = ops.pack(randn(TABLE_ROWS, inputs)), ops.constant(randn(inputs))
        residual = ops.pack(randn(TABLE_ROWS, outputs))
        pack, size = (ops.pack_gated, 2 * outputs) if kind == "gated" else (ops.pack, outputs)
        weight = pack(randn(size, inputs), randn(size) if has_bias else None)

        def forward(batch):
            x = ops.rms_norm(ops.embed(table, batch), norm, 1e-6)
            if kind == "gated":
                return ops.gated_linear(x, weight)
            return ops.linear(x, weight, ops.embed(residual, batch) if kind == "added" else None)

        return run_steps(ops, forward, SIZES)

    agree(check)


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


@pytest.mark.parametrize(
    "shape",
    [(9, 3, 64), (2, 2, 8), (8, 1, 128, None, True), (14, 2, 80, 300), (64, 1, 16), (4, 2, 32, 5, True)],
    ids=str,
)
def test_attention_over_mixed_batches_with_shared_blocks(agree, shape):
    heads, kv_heads, head_dim = shape[:3]
    blocks = random.Random(0).sample(range(100), 100)
    shared = 528 // BLOCK_SIZE
    tables = [blocks[:shared] + blocks[40 + 5 * row : 45 + 5 * row] for row in range(3)] + [blocks[60:]]
    steps = [
        [(0, 0, 250), (3, 0, 1)],
        [(3, 1, 2), (0, 250, 540), (1, 528, 531), (2, 528, 529)],
        [(0, 540, 541), (1, 531, 532), (2, 529, 534), (3, 2, 40)],
    ]

    def check(ops, randn):
        table = ops.pack(randn(TABLE_ROWS, (heads + 2 * kv_heads) * head_dim))
        return run_steps(ops, attention_forward(ops, table, attention_layer(ops, randn, *shape)), steps, tables)

    agree(check)


def test_infinities_left_in_a_block_do_not_reach_its_next_holder(agree):
    def check(ops, randn):
        values, layer = randn(TABLE_ROWS, 4 * 64), attention_layer(ops, randn, 2, 1, 64)
        values[7 * 9, -64:] = torch.inf
        steps = [[(0, 0, 12)], [(1, 0, 3)]]
        spoiled, clean = run_steps(ops, attention_forward(ops, ops.pack(values), layer), steps, [[5], [5]])
        assert not spoiled[9:].isfinite().any()
        return spoiled[:9], clean

    agree(check)


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ or os.uname().machine != "x86_64", reason="needs x86, run once")
def test_the_kernels_also_pass_with_plain_avx2():
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__, "-k", "cpu-bfloat16"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
