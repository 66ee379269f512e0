"""Matrices in 8-bit floats."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


@dataclass(frozen=True)
class Fp8:
    """The matrix `values * scales`."""

    values: Tensor
    scales: Tensor
    """float32 [rows, 1]"""

    @staticmethod
    def quantize(matrix: Tensor) -> "Fp8":
        scales = matrix.abs().amax(1, keepdim=True).float().clamp_(min=1e-20) / FP8_MAX
        return Fp8((matrix / scales).to(FP8), scales)

    @staticmethod
    def cat(parts: Sequence["Fp8"]) -> "Fp8":
        values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(FP8)
        return Fp8(values, torch.cat([part.scales for part in parts]))

    def widen(self) -> Tensor:
        return self.values.float() * self.scales

    def narrow(self, dim: int, start: int, length: int) -> "Fp8":
        return Fp8(self.values.narrow(dim, start, length), self.scales if dim else self.scales.narrow(0, start, length))

    def to(self, device: torch.device) -> "Fp8":
        return Fp8(self.values.to(device).contiguous(), self.scales.to(device).contiguous())
