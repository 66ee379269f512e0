"""16-bit fixed point, for CPUs that multiply int16 faster than float32 and cannot multiply bfloat16 at all.

A row becomes whole numbers and one float32, their unit. The unit gives the row a set Euclidean length. No dot product
exceeds the product of its vectors' lengths, so lengths that multiply to less than 2**31 keep every int32 sum exact.
Rounding then errs by 0.29 * sqrt(size) / length of the row. That is 2e-4 for 576 activations, and reaches bfloat16's
1.7e-3 at 35,000.
"""

from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from workers.ops.cpu.compiler import native
from workers.ops.cpu.vectors import LANES, dot, load, store
from workers.ops.cpu.views import View, as_floats, intrinsic

ROW_LENGTH = 32_000
"""Of activations, queries and keys. It is short of 2**15, since rounding can lengthen a row."""
WEIGHTS_LENGTH = 2**16
ATTENTION_LENGTH, VALUE_LENGTH = 16_000, 2**13
"""A span has 256 values, so one of their columns is at most 16 times as long as each."""

UNIT_SIZE = 2
"""The int16 that a unit takes the place of."""

_LEAST_SQUARE = 1e-30


@intrinsic
def is_fixed_point(_typing: Any, view: Any) -> Any:
    return types.boolean(view), lambda context, *_: context.get_constant(types.boolean, view.element == types.int16)


@native
def unit_of(squares: float, length: int) -> Any:
    """For a row whose squares have this sum. It is not finite if that is not, and then no product of the row is."""
    return np.sqrt(np.float32(squares) + np.float32(_LEAST_SQUARE)) * np.float32(1 / length)


@native
def store_in_units(out: View, x: View, size: int, unit: float) -> None:
    """The unit follows the row's last word, where the tile looks for it."""
    factor = np.float32(1.0) / unit
    for column in range(0, size, LANES):
        store(out, column, load(x, column) * factor)
    as_floats(out)[(size + 1) // 2] = unit


@native
def store_row(out: View, x: View, size: int, length: int) -> None:
    """Copy whole vectors of `x`, converting them to whatever `out` holds."""
    if is_fixed_point(out):
        store_in_units(out, x, size, unit_of(dot(x, x, size), length))
        return
    for column in range(0, size, LANES):
        store(out, column, load(x, column))


def weight_units(rows: Tensor) -> Tensor:
    """Powers of two, so that every bfloat16 weight of 128 units or more stays exactly as it is."""
    least = torch.maximum(torch.linalg.vector_norm(rows, dim=1) / WEIGHTS_LENGTH, rows.abs().amax(dim=1) / ROW_LENGTH)
    return least.clamp(min=1e-20).log2().ceil().exp2()
