"""The operations that a model is written over. Each device implements them, and one test suite holds them all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_core.trailing import Window
from sampling.kernels import SamplingKernels
from workers.batch import Batch, Tokens

Activations: TypeAlias = Any
"""[tokens, width], in the device's own form. A model only hands them from one operation to the next.

An operation consumes its `add_to`.
"""

Weight: TypeAlias = Any
"""A matrix as it was read: a tensor or, only for a GPU, an `Fp8`."""

Packed: TypeAlias = Any
"""Weights, in the device's own layout."""

Nonlinearity = Literal["silu", "gelu", "gelu_tanh"]

ADAPTER_SLOTS = 256
MAX_JOINT_RANK = 1024
"""Of one adapter, over the layers that are packed into one matrix."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    """All that one layer's attention needs beside its projections."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    """How many tokens, its own included, each token sees. None is all."""
    rotation: Tensor
    """A constant, [position, head_dim]: the cosines of the half-head's angles, then their sines."""
    query_norm: Tensor | None
    key_norm: Tensor | None
    norm_eps: float
    cache: Tensor
    cache_kind: Window | None = None
    """Whose block tables lead into the cache. None is those of full attention, whatever the window."""


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """One layer of gated delta attention.

    Its input is [queries, keys, values, gates, strengths, steps], with one of each of the last two for each head. The
    first three go through a causal convolution and silu, and queries and keys are scaled to unit length. Then

        state *= exp(-decay_rate * softplus(step + decay_bias))
        state += outer(key, sigmoid(strength) * (value - key @ state))
        output = rms_norm(query @ state / sqrt(key_dim)) * silu(gate)

    A token's state is written to its block, if the table has one, when the token ends the block or is at `Batch.ends`.
    """

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    taps: Tensor
    """[tap, channel], oldest first."""
    decay_rates: Tensor
    decay_biases: Tensor
    norm: Tensor
    norm_eps: float
    history: Tensor
    """[block, taps - 1, channel]: the convolution's last inputs."""
    states: Tensor
    """[block, head, key_dim, value_dim]"""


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

    def constant(self, values: Tensor) -> Tensor:
        """A float32 vector or table, such as a norm's weight. Writing to it between runs hands values to a model."""

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Packed:
        """An [outputs, inputs] matrix, for `linear` or `embed`."""

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Packed:
        """The gate's rows and then as many others, for `activated_linear`."""

    def pack_experts(self, router: Tensor, gate_and_up: Tensor, down: Tensor, top_k: int, renormalizes: bool) -> Packed:
        """Each has the expert as its first axis. `renormalizes` makes the chosen experts' weights sum to 1."""

    def set_adapter(self, weight: Packed, slot: int, factors: tuple[Tensor, Tensor] | None) -> None:
        """Tokens with this slot get `x @ shrink.T @ expand.T` more. Any thread may call it, for a slot not in use."""

    def kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> Tensor:
        """Its first axis is the block."""

    def state_cache(self, num_blocks: int, *shape: int) -> Tensor:
        """Contiguous float32."""

    def embed(self, table: Packed, batch: Batch, scale: float = 1.0) -> Activations: ...

    def look_up(
        self, table: Tensor, indexes: NDArray[np.int32], batch: Batch, add_to: Activations | None = None
    ) -> Activations:
        """Rows of a constant. `indexes` is one of the batch's arrays, with an entry for each input."""

    def replace_rows(self, x: Activations, table: Tensor, indexes: NDArray[np.int32]) -> Activations:
        """Like `look_up`, where an index is not negative; elsewhere the row of `x`, which is consumed."""

    def rms_norm(
        self, x: Activations, weight: Tensor, eps: float, add_to: Activations | None = None
    ) -> Activations: ...

    def layer_norm(self, x: Activations, weight: Tensor, bias: Tensor, eps: float) -> Activations:
        """In float32, so that the result can carry on the residual stream."""

    def gate(self, x: Activations, gates: Activations) -> Activations:
        """x * sigmoid(gates). `x` is consumed."""

    def linear(
        self, x: Activations, weight: Packed, add_to: Activations | None = None, tokens: Tokens | None = None
    ) -> Activations:
        """With the `tokens` that `x` stands for, each one's adapter applies."""

    def activated_linear(
        self, x: Activations, weight: Packed, kind: Nonlinearity, tokens: Tokens | None = None
    ) -> Activations:
        """kind(linear(x)), or for a gated matrix kind(gate(x)) * up(x)."""

    def mix_experts(self, x: Activations, experts: Packed, kind: Nonlinearity, add_to: Activations) -> Activations:
        """Each token's best experts, which are gated MLPs, weighted by the softmax of the router's scores."""

    def recur(self, projected: Activations, layer: Recurrence, batch: Batch) -> Activations:
        """Linear attention over the inputs. It reads and writes the blocks of `RecurrentState`."""

    def rotate_and_store(self, qkv: Activations, layer: Attention, batch: Batch) -> Activations:
        """Norm and rotate queries and keys, write keys and values to the cache, and return the queries."""

    def attend(self, queries: Activations, layer: Attention, batch: Batch, tokens: Tokens) -> Activations:
        """Causal attention over the cache. `tokens` is the batch's inputs or outputs, to match `queries`.

        With `batch.ends`, each token sees its whole sequence.
        """

    def select_outputs(self, x: Activations, batch: Batch) -> Activations: ...

    def exchange(self, x: Activations, collective: Callable[[Tensor], None]) -> Activations:
        """Have `collective` change the values, as one contiguous float32 tensor, in each step. `x` is consumed."""

    def capture(self, forward: Callable[[Batch], Activations], batch: Batch) -> Callable[[], Tensor]:
        """Return a function that runs `forward` on what `batch` then holds. Its result lasts until any such runs.

        `forward` may be run only once, to record its operations, so it must not look at the batch's contents. The
        function need not wait for the device, and the batch can be refilled as soon as it returns.
        """

    def close(self) -> None: ...
