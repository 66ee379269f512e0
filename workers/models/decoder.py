"""The decoder that serves every family."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache

from torch import Tensor

from workers.batch import Batch, Tokens
from workers.models.decoder_spec import AttentionSpec, DecoderSpec, Rope
from workers.models.layers import LinearAttention, Loader, SelfAttention, only
from workers.models.model import CacheKind
from workers.models.weights import Weights
from workers.ops.interface import Activations, Ops, Packed


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: Weights, ops: Ops, *, has_head: bool = True) -> None:
        """Load the weights, in the order of their use."""
        loader, shape = Loader(spec, weights, ops), (spec.vocab_size, spec.hidden_size)
        self._spec, self._ops = spec, ops
        self._layers = [_Layer(loader, index) for index in range(len(spec.mixers))]
        self._norm = loader.norm("norm", spec.hidden_size)
        self._head = None
        if has_head and not spec.ties_embeddings:
            prefix = weights.find_prefix(["", "language_model."], "lm_head.weight")
            self._head = ops.pack(weights.tensor(f"{prefix}lm_head.weight", *shape))
        self._embedding = ops.pack(loader.tensor("embed_tokens.weight", *shape))
        if has_head and spec.ties_embeddings:
            self._head = self._embedding

        self.sites = loader.sites
        self.image_vectors: Tensor | None = None
        """Set before `capture`, for a model that takes images. See `Batch.image_rows`."""
        self.block_bytes = Counter[CacheKind]({None: 0})
        for layer in self._layers:
            self.block_bytes[layer.mixer.cache_kind] += layer.mixer.block_bytes

    def allocate_cache(self, num_blocks: Mapping[CacheKind, int], max_model_len: int) -> list[Tensor]:
        @cache
        def rotation(rope: Rope) -> Tensor:
            return self._ops.constant(rope.table(max_model_len, self._spec.head_dim))

        mixers = [layer.mixer for layer in self._layers]
        caches = [mixer.allocate_cache(num_blocks[mixer.cache_kind], rotation) for mixer in mixers]
        return [each for each, mixer in zip(caches, mixers, strict=True) if mixer.cache_kind is None]

    def capture(self, batch: Batch) -> Callable[[], Tensor]:
        return self._ops.capture(self._forward, batch)

    def _forward(self, batch: Batch) -> Activations:
        spec, ops = self._spec, self._ops
        x = ops.embed(self._embedding, batch, spec.hidden_size**0.5 if spec.family.scales_embeddings else 1.0)
        if self.image_vectors is not None:
            x = ops.replace_rows(x, self.image_vectors, batch.image_rows)
        for layer in self._layers:
            # All that other tokens leave behind is in the cache once the last layer has stored their keys.
            x = layer.forward(x, batch, batch.outputs if layer is self._layers[-1] else batch.inputs)
        x = ops.rms_norm(x, self._norm, spec.norm_eps)
        return x if self._head is None else ops.linear(x, self._head)


class _Layer:
    def __init__(self, loader: Loader, index: int) -> None:
        spec, name, mixer, experts = (
            loader.spec,
            f"layers.{index}",
            loader.spec.mixers[index],
            loader.spec.experts[index],
        )
        hidden, inner = spec.hidden_size, spec.intermediate_size
        self._spec, self._ops = spec, loader.ops

        def norm(part: str) -> Tensor:
            return loader.norm(f"{name}.{part}_layernorm", hidden)

        self._before_mixer = norm("input")
        self.mixer = (
            SelfAttention(loader, name, mixer)
            if isinstance(mixer, AttentionSpec)
            else LinearAttention(loader, name, mixer)
        )
        self._after_mixer = self._after_mlp = None
        if spec.family.norms_branches:
            self._after_mixer, self._after_mlp = norm("post_attention"), norm("post_feedforward")
        self._before_mlp = norm("pre_feedforward" if spec.family.norms_branches else "post_attention")
        self._experts = loader.experts(name, experts) if experts else None
        if not experts:
            outputs = {f"{name}.mlp.gate_proj": inner, f"{name}.mlp.up_proj": inner}
            self._gate_and_up = loader.linear(outputs, hidden, is_gated=True)
            self._down = loader.linear({f"{name}.mlp.down_proj": hidden}, inner)

    def forward(self, x: Activations, batch: Batch, tokens: Tokens) -> Activations:
        """`x` is for the inputs, and the result for `tokens`."""
        ops, eps, kind = self._ops, self._spec.norm_eps, self._spec.nonlinearity
        mixed = self.mixer.mix(ops.rms_norm(x, self._before_mixer, eps), batch, tokens)
        x = self._join(only(ops, x, batch, tokens), mixed, self.mixer.output, self._after_mixer, tokens)
        normed = ops.rms_norm(x, self._before_mlp, eps)
        if self._experts is not None:
            return ops.mix_experts(normed, self._experts, kind, add_to=x)
        inner = ops.activated_linear(normed, self._gate_and_up, kind, tokens)
        return self._join(x, inner, self._down, self._after_mlp, tokens)

    def _join(
        self, x: Activations, branch: Activations, weight: Packed, norm: Tensor | None, tokens: Tokens
    ) -> Activations:
        """Project a branch back onto the residual stream."""
        if norm is None:
            return self._ops.linear(branch, weight, x, tokens)
        return self._ops.rms_norm(self._ops.linear(branch, weight, None, tokens), norm, self._spec.norm_eps, add_to=x)
