"""What the loader and the runner need from any model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from engine_core.errors import StartupError
from engine_core.trailing import TrailingKind
from workers.batch import Batch
from workers.ops.interface import Nonlinearity, Packed

CacheKind = TrailingKind | None
"""None is full attention."""

_NONLINEARITIES: dict[str, Nonlinearity] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Site:
    """A matrix that adapters can change: the rows `order` of some layers side by side."""

    matrix: Packed
    outputs: Mapping[str, int]
    """Each layer's name, without the model's prefix, and its size."""
    num_inputs: int
    order: Tensor | None


class Model(Protocol):
    @property
    def sites(self) -> Sequence[Site]: ...

    @property
    def block_bytes(self) -> Mapping[CacheKind, int]:
        """What one block of each kind takes, over all the layers that declare that kind."""

    def allocate_cache(self, num_blocks: Mapping[CacheKind, int], max_model_len: int) -> list[Tensor]:
        """Returns the caches that use the block tables of full attention."""

    def capture(self, batch: Batch) -> Callable[[], Tensor]:
        """Returns a function that gives the logits of the batch's outputs, or their vectors if the model pools."""


def nonlinearity(name: str) -> Nonlinearity:
    if name not in _NONLINEARITIES:
        raise StartupError(f"The activation {name} is not supported; these are: {', '.join(_NONLINEARITIES)}.")
    return _NONLINEARITIES[name]
