"""One rank's part of a model: some of the heads, and some of the MLP's width. All else is whole on every rank."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from engine_core.errors import StartupError
from workers.batch import Batch, Tokens
from workers.fp8 import Fp8
from workers.models.decoder_spec import DecoderSpec
from workers.models.spec import ModelSpec
from workers.models.weights import Weights
from workers.ops.interface import Activations, Ops, Packed
from workers.parallel.group import Group

_DIVISIBLE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_SPLIT_BY_INPUTS = ("o_proj", "down_proj")
_SPLIT_BY_KV_HEADS = ("k_proj", "v_proj")


def divisible_body(spec: ModelSpec) -> DecoderSpec:
    if not isinstance(spec.body, DecoderSpec) or spec.config.model_type not in _DIVISIBLE_FAMILIES:
        families = ", ".join(_DIVISIBLE_FAMILIES)
        raise StartupError(f"Tensor parallelism does not support {spec.config.model_type}; it supports {families}.")
    return spec.body


def shard_spec(spec: DecoderSpec, size: int) -> DecoderSpec:
    """With fewer KV heads than ranks, several ranks hold the same one."""

    def fits(size: int) -> bool:
        divides_kv = spec.num_kv_heads % size == 0 or size % spec.num_kv_heads == 0
        return divides_kv and spec.num_heads % size == 0 and spec.intermediate_size % size == 0

    if not fits(size):
        sizes = ", ".join(str(each) for each in range(1, spec.num_heads + 1) if fits(each))
        raise StartupError(f"tensor_parallel_size is {size}, but this model divides only among {sizes} ranks.")
    return replace(
        spec,
        num_heads=spec.num_heads // size,
        num_kv_heads=max(1, spec.num_kv_heads // size),
        intermediate_size=spec.intermediate_size // size,
    )


class ShardedWeights(Weights):
    """It is asked for the shapes of `shard_spec(spec, size)`."""

    def __init__(self, source: Weights, spec: DecoderSpec, rank: int, size: int) -> None:
        self._source, self._spec, self._rank, self._size = source, spec, rank, size

    def __contains__(self, name: str) -> bool:
        # The ranks' products are summed, and the sum must hold the bias once.
        is_elsewhere = self._rank > 0 and name.endswith(tuple(f"{layer}.bias" for layer in _SPLIT_BY_INPUTS))
        return name in self._source and not is_elsewhere

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._source.tensor(name, *shape)

    def matrix(self, layer: str, num_outputs: int, num_inputs: int) -> Tensor | Fp8:
        if layer.endswith(_SPLIT_BY_INPUTS):
            whole = self._source.matrix(layer, num_outputs, num_inputs * self._size)
            return whole.narrow(1, self._rank * num_inputs, num_inputs)
        index, parts = self._part(layer)
        return self._source.matrix(layer, num_outputs * parts, num_inputs).narrow(0, index * num_outputs, num_outputs)

    def bias(self, layer: str, num_outputs: int) -> Tensor:
        index, parts = (0, 1) if layer.endswith(_SPLIT_BY_INPUTS) else self._part(layer)
        return self._source.bias(layer, num_outputs * parts).narrow(0, index * num_outputs, num_outputs)

    def _part(self, layer: str) -> tuple[int, int]:
        """Which part of the layer's outputs is this rank's, of how many."""
        parts = min(self._size, self._spec.num_kv_heads) if layer.endswith(_SPLIT_BY_KV_HEADS) else self._size
        return self._rank * parts // self._size, parts


class ShardedOps:
    """`Ops` in which the residual stream is the same on all ranks."""

    def __init__(self, ops: Ops, group: Group) -> None:
        self._ops, self._group = ops, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Packed, batch: Batch, scale: float = 1.0) -> Activations:
        """Only rank 0 samples, so only it knows the tokens that stayed on the device."""
        return self._ops.exchange(self._ops.embed(table, batch, scale), self._group.broadcast)

    def linear(
        self, x: Activations, weight: Packed, add_to: Activations | None = None, tokens: Tokens | None = None
    ) -> Activations:
        """The layers that add to the residual stream are those split by inputs. Rank 0 brings the stream to the sum.

        There are no adapters here, so `tokens` is not used.
        """
        if add_to is None:
            return self._ops.linear(x, weight)
        part = self._ops.linear(x, weight, add_to if self._group.rank == 0 else None)
        return self._ops.exchange(part, self._group.sum)
