"""Where a model gets its weights: a checkpoint, random numbers, or another source seen through a change."""

import zlib
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from workers.fp8 import Fp8
from workers.ops.interface import Weight


class Weights(ABC):
    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Tensor: ...

    def find_prefix(self, prefixes: list[str], name: str) -> str:
        """The first under which the weights have this name, or else the first of all."""
        return next((prefix for prefix in prefixes if prefix + name in self), prefixes[0])

    def matrix(self, layer: str, num_outputs: int, num_inputs: int) -> Tensor | Fp8:
        return self.tensor(f"{layer}.weight", num_outputs, num_inputs)

    def bias(self, layer: str, num_outputs: int) -> Tensor:
        return self.tensor(f"{layer}.bias", num_outputs)

    def linear(self, outputs: dict[str, int], num_inputs: int) -> tuple[Weight, Tensor | None]:
        """The weight and bias of these layers side by side. `outputs` gives each one's name and size."""
        parts: list[Weight] = [self.matrix(name, size, num_inputs) for name, size in outputs.items()]
        has_bias = any(f"{name}.bias" in self for name in outputs)
        bias = torch.cat([self.bias(name, size) for name, size in outputs.items()]) if has_bias else None
        if len(parts) == 1:
            return parts[0], bias
        if all(isinstance(part, Fp8) for part in parts):
            return Fp8.cat(parts), bias
        return torch.cat([part.widen() if isinstance(part, Fp8) else part for part in parts]), bias


class RandomWeights(Weights):
    """With no biases. A name gives the same values in every process."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return name.endswith(".weight")

    def tensor(self, name: str, *shape: int) -> Tensor:
        values = torch.ones(shape, dtype=torch.bfloat16, device=self._device)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return values if len(shape) == 1 else values.normal_(std=shape[-1] ** -0.5, generator=generator)


class Fp8Weights(Weights):
    """Quantizes the layers' matrices on the device. Embeddings and the output head stay as they are."""

    def __init__(self, source: Weights, device: torch.device) -> None:
        self._source, self._device = source, device

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._source.tensor(name, *shape)

    def matrix(self, layer: str, num_outputs: int, num_inputs: int) -> Fp8:
        matrix = self._source.matrix(layer, num_outputs, num_inputs)
        return matrix if isinstance(matrix, Fp8) else Fp8.quantize(matrix.to(self._device))
