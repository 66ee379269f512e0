"""Activation functions. Each is x * sigmoid(x * p(x**2)) for some polynomial p, so one piece of code serves all."""

import math

import numpy as np
from numpy.typing import NDArray

from workers.ops.cpu.compiler import native
from workers.ops.cpu.vectors import LOG2_E, Vector, exp2, fma, maximum, splat, where
from workers.ops.cpu.views import View
from workers.ops.interface import Nonlinearity

_LARGEST_SQUARE = 36.0
_POLYNOMIALS: dict[Nonlinearity | None, list[float]] = {
    None: [],
    "silu": [1.0],
    "gelu_tanh": [0.044715 * math.sqrt(8 / math.pi), math.sqrt(8 / math.pi)],
    # Fitted to the exact GELU, which it matches within 1e-6.
    "gelu": [-9.66128438e-08, 5.13114966e-06, -9.01335357e-05, -0.000132598479, 0.0727562755, 1.59573485],
}


def polynomial(kind: Nonlinearity | None) -> NDArray[np.float32]:
    """The number of coefficients, and then those, highest first."""
    return np.array([len(_POLYNOMIALS[kind]), *_POLYNOMIALS[kind]], np.float32)


@native
def times_sigmoid(factor: Vector, x: Vector, is_rough: bool) -> Vector:
    return factor / (1.0 + exp2(maximum(splat(-87.0), x) * -LOG2_E, is_rough))


@native
def activate(x: Vector, coefficients: View, is_rough: bool) -> Vector:
    square, slope = where(x * x > _LARGEST_SQUARE, _LARGEST_SQUARE, x * x), splat(coefficients[1])
    for index in range(2, int(coefficients[0]) + 1):
        slope = fma(slope, square, coefficients[index])
    return times_sigmoid(x, x * slope, is_rough)
