"""The operations that a model is written over. Each device implements them, and one test suite holds them all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from sampling.kernels import SamplingKernels
from workers.batch import Batch, Tokens

Activations: TypeAlias = Any
"""[tokens, width], in the device's own form. A model only hands them from one operation to the next."""

Weight: TypeAlias = Any
"""A matrix as it was read: a tensor or, only for a GPU, an `Fp8`."""

Packed: TypeAlias = Any
"""Weights, in the device's own layout."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    """All that one layer's attention needs beside its projections."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    """How many tokens, its own included, each token sees. None is all."""
    rotation: Packed
    """A constant, [position, head_dim]: the cosines of the half-head's angles, then their sines."""
    query_norm: Packed | None
    key_norm: Packed | None
    norm_eps: float
    cache: Tensor


class Ops(Protocol):
    @property
    def dtype(self) -> torch.dtype:
        """Of matrices and the KV cache. Sums, the residual stream and logits are float32."""

    @property
    def kv_layout(self) -> str:
        """Engines can exchange blocks only if this is the same."""

    @property
    def step_overhead(self) -> float:
        """See `Executor.step_overhead`."""

    @property
    def sampling(self) -> SamplingKernels: ...

    def kv_memory(self) -> int:
        """The bytes that a KV pool may take by default, now that the weights are loaded."""

    def constant(self, values: Tensor) -> Packed:
        """A float32 vector or table, such as a norm's weight."""

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Packed:
        """An [outputs, inputs] matrix, for `linear` or `embed`."""

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Packed:
        """The gate's rows and then as many others, for `gated_linear`."""

    def kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> Tensor:
        """Its first axis is the block."""

    def embed(self, table: Packed, batch: Batch) -> Activations: ...

    def rms_norm(self, x: Activations, weight: Packed, eps: float) -> Activations: ...

    def linear(self, x: Activations, weight: Packed, add_to: Activations | None = None) -> Activations:
        """`x` is the result of a norm, of `gated_linear` or of `attend`. `add_to` is consumed."""

    def gated_linear(self, x: Activations, weight: Packed) -> Activations:
        """silu(gate(x)) * up(x)"""

    def rotate_and_store(self, qkv: Activations, layer: Attention, batch: Batch) -> Activations:
        """Norm and rotate queries and keys, write keys and values to the cache, and return the queries."""

    def attend(self, queries: Activations, layer: Attention, batch: Batch, tokens: Tokens) -> Activations:
        """Causal attention over the cache. `tokens` is the batch's inputs or its outputs, to match `queries`."""

    def select_outputs(self, x: Activations, batch: Batch) -> Activations: ...

    def exchange(self, x: Activations, collective: Callable[[Tensor], None]) -> Activations:
        """Have `collective` change the values, as one contiguous float32 tensor, in each step. `x` is consumed."""

    def capture(self, forward: Callable[[Batch], Activations], batch: Batch) -> Callable[[], Tensor]:
        """Return a function that runs `forward` on what `batch` holds at the time. Its result lasts until the next.

        `forward` may be run only once, to record its operations, so it must not look at the batch's contents. The
        function need not wait for the device, and the batch can be refilled as soon as it returns.
        """

    def close(self) -> None: ...
