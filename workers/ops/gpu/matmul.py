"""Matrix products, by cuBLAS. Torch has these forms only for CUDA, so CPU tensors get their definitions."""

import torch
from torch import Tensor

from workers.fp8 import Fp8


def product(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """x @ weight.T, summed in float32 and rounded once, to `dtype`."""
    if x.is_cpu:
        return (x.float() @ weight.float().T).to(dtype)
    return torch.mm(x, weight.T) if dtype == x.dtype else torch.mm(x, weight.T, out_dtype=dtype)


def fp8_product(x: Fp8, weight: Fp8) -> Tensor:
    """In bfloat16, the one result that every GPU with FP8 gives when rows have scales of their own."""
    if x.values.is_cpu:
        return (x.widen() @ weight.widen().T).bfloat16()
    scales = x.scales, weight.scales.view(1, -1)
    return torch._scaled_mm(x.values, weight.values.T, *scales, out_dtype=torch.bfloat16)
