"""Compiles each kernel with the arguments that a real pass launches it with. No GPU is needed."""

import traceback
from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from engine_core.trailing import RecurrentState
from gpu_check.table import Line
from sampling.kernels import Draw
from tests.workers.operations import attention_layer, recurrent_layer, run_steps
from workers.fp8 import Fp8
from workers.ops.gpu import attention, draws, experts, low_rank, recurrence, rotary, rowwise
from workers.ops.gpu.ops import TritonOps

SHARED_MEMORY = 99 * 1024
"""What every GPU of compute capability 8.0 or later lets a program have."""


def launch_everything() -> None:
    ops, randn = TritonOps(torch.bfloat16, torch.device("cpu"), max_graph_tokens=0), torch.randn
    table, norm = ops.pack(randn(16, 1024)), ops.constant(randn(1024))
    qkv, gated = ops.pack(Fp8.quantize(randn(4096, 1024))), ops.pack_gated(randn(2048, 2048))
    layer = attention_layer(ops, randn, 16, 8, 128, has_norms=True)

    def forward(batch):
        x = ops.embed(table, batch)
        queries = ops.rotate_and_store(ops.linear(ops.rms_norm(x, norm, 1e-6), qkv), layer, batch)
        x.addend = ops.activated_linear(ops.attend(queries, layer, batch, batch.inputs), gated, "silu").data
        return ops.rms_norm(x, norm, 1e-6)

    run_steps(ops, forward, [[(0, 0, 1)], [(0, 0, 128)]])
    launch_other_families(ops)
    logits = torch.zeros(1, 151936)
    ops.sampling.draw(logits, [Draw(0, 0, 0, 0, 1.0, 0, 1.0, 0.0)])
    ops.sampling.score(logits, [0], 5)
    ops.sampling.mask(logits, [0], np.zeros((1, 4748), np.int32))


def launch_other_families(ops: TritonOps) -> None:
    randn = torch.randn
    table, norm, matrix = ops.pack(randn(16, 1024)), ops.constant(randn(1024)), ops.pack(randn(1024, 1024))
    mixture = ops.pack_experts(randn(8, 1024), randn(8, 512, 1024), randn(8, 1024, 256), 2, True)
    linear_attention, projected = recurrent_layer(ops, randn, 16, 16, 128, 128, 4), ops.pack(randn(16, 8224))
    wide_heads = attention_layer(ops, randn, 2, 1, 256, 512)
    ops.set_adapter(matrix, 1, (randn(16, 1024), randn(1024, 16)))

    def forward(batch):
        ops.recur(ops.embed(projected, batch), linear_attention, batch)
        x = ops.replace_rows(ops.embed(table, batch), matrix.weight, batch.image_rows)
        ops.attend(ops.rotate_and_store(x, wide_heads, batch), wide_heads, batch, batch.inputs)
        x = ops.layer_norm(x, norm, norm, 1e-6)
        x = ops.gate(ops.activated_linear(x, matrix, "gelu", batch.inputs), x)
        return ops.mix_experts(x, mixture, "gelu_tanh", ops.embed(table, batch))

    run_steps(ops, forward, [[(0, 0, 256)]], kind=RecurrentState(), adapters=[1])


def source_of(kernel: JITFunction, arguments: tuple) -> ASTSource:
    """Specialized as a launch would: on constants, and on what is a multiple of 16."""
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if torch.is_tensor(value) or (isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize):
            attributes[index,] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, attributes)


def compile_all(capability: int) -> Iterator[Line]:
    launches, target = {}, GPUTarget("cuda", capability, 32)

    def note(kernel, *arguments, grid, warmup, **options):
        source = source_of(kernel, arguments)
        launches[source.hash()] = kernel, source, options

    with patch.object(JITFunction, "run", note):
        launch_everything()
    for kernel, source, options in launches.values():
        absent = [name for name, value in source.constants.items() if value is None]
        name = kernel.__name__ + "".join(f" (no {kernel.arg_names[index]})" for (index,) in absent)
        try:
            binary = triton.compile(source, target, options)
        except Exception as error:
            traceback.print_exc()
            yield Line(name, type(error).__name__, f"sm_{capability}", False)
            continue
        result = f"{len(binary.asm['cubin']):,} bytes; {binary.metadata.shared:,} of shared memory"
        yield Line(name, result, f"sm_{capability}", binary.metadata.shared <= SHARED_MEMORY)
    launched = {kernel.__name__ for kernel, _, _ in launches.values()}
    for module in attention, draws, experts, low_rank, recurrence, rotary, rowwise:
        for name, kernel in vars(module).items():
            if isinstance(kernel, JITFunction) and not name.startswith("_") and name not in launched:
                yield Line(name, "never launched", f"sm_{capability}", False)


for_sm_80, for_sm_90 = partial(compile_all, 80), partial(compile_all, 90)
