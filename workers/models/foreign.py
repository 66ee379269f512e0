"""Runs a decoder as `transformers` wrote it, over the flat batch, with our paged attention.

On the CPU its linear layers are ours too. The rest is torch's, so results need not be batch-invariant.
"""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from engine_core.errors import StartupError
from workers.batch import Batch
from workers.models.encoder import plain_attention
from workers.models.foreign_spec import ForeignSpec
from workers.models.model import CacheKind
from workers.ops.interface import Activations, Attention, Ops, Packed

_UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "position_bias")


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **arguments: Any) -> Any:
    """Each is [1, heads, tokens, head_dim]. The model hands `attend` down from its own arguments."""
    return arguments.pop("attend")(module, query, key, value, **arguments), None


AttentionInterface.register("cownose", _attention)


class ForeignDecoder:
    sites = ()

    def __init__(self, spec: ForeignSpec, folder: Path, ops: Ops, device: torch.device) -> None:
        self._spec, self._ops, self._device = spec, ops, device
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=ops.dtype, attn_implementation="cownose", use_safetensors=True, output_loading_info=True
        )
        self._model: Any = loaded[0]
        if missing := loaded[1]["missing_keys"]:
            raise StartupError(f"The weights in {folder} lack {min(missing)}.")
        self._model.to(device).requires_grad_(False)
        self._shapes: dict[nn.Module, tuple[tuple[int, int, int], float, int | None]] = {}
        self._call(torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, 1, dtype=torch.int64), 1, self._measure)
        if len(self._shapes) != self._model.config.get_text_config().num_hidden_layers:
            raise StartupError(f"The architecture {spec.architecture} is not supported: not every layer is attention.")
        size = sum(ops.kv_cache(1, *shape[1:]).nbytes for shape, _, _ in self._shapes.values())
        self.block_bytes: Mapping[CacheKind, int] = {None: size}
        self._layers: dict[nn.Module, Attention] = {}
        self._linears = self._replace_linears() if device.type == "cpu" else []

    def allocate_cache(self, num_blocks: Mapping[CacheKind, int], max_model_len: int) -> list[Tensor]:
        self._layers = {
            module: plain_attention(self._ops, *shape, num_blocks[None], max_model_len)
            for module, shape in self._shapes.items()
        }
        return [layer.cache for layer in self._layers.values()]

    def capture(self, batch: Batch) -> Callable[[], Tensor]:
        ops, capacity = self._ops, len(batch.token_ids)
        inbox = cache(lambda width: ops.constant(torch.zeros(capacity, width)))
        batch.image_rows[:] = range(capacity)  # With no images, it serves to read an inbox in order.
        runs = {module: self._capture_attention(layer, batch, inbox) for module, layer in self._layers.items()}
        for linear in self._linears:
            linear.capture(ops, inbox)

        def attend(module: nn.Module, *parts: Tensor, **_arguments: Any) -> Tensor:
            qkv = torch.cat(parts, dim=1)[0].transpose(0, 1).flatten(1)
            inbox(qkv.shape[1])[: len(qkv)] = qkv
            return runs[module]().to(qkv.dtype, copy=True).view(1, len(qkv), parts[0].shape[1], -1)

        def run() -> Tensor:
            token_ids, positions = (
                torch.from_numpy(each[None, : batch.inputs.count[0]]).long()
                for each in (batch.token_ids, batch.inputs.positions)
            )
            kept = torch.from_numpy(batch.output_indexes[: batch.outputs.count[0]]).long().to(self._device)
            return self._call(token_ids, positions, kept, attend)

        return run

    def _call(self, token_ids: Tensor, positions: Tensor, kept: Tensor | int, attend: Callable[..., Tensor]) -> Tensor:
        inputs = {"input_ids": token_ids.to(self._device), "position_ids": positions.to(self._device)}
        logits: Tensor = self._model(**inputs, logits_to_keep=kept, use_cache=False, attend=attend).logits
        return logits[0].float()

    def _measure(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> Tensor:
        unsupported = [name for name in _UNSUPPORTED_ARGUMENTS if arguments.get(name) is not None]
        if unsupported or value.shape != key.shape or not getattr(module, "is_causal", True):
            cause = unsupported[0] if unsupported else "another form"
            raise StartupError(
                f"The architecture {self._spec.architecture} is not supported: its attention has {cause}."
            )
        config, size = self._model.config.get_text_config(), query.shape[3]
        kinds = getattr(config, "layer_types", None)
        slides = not kinds or kinds[len(self._shapes)] == "sliding_attention"
        window = arguments.get("sliding_window", getattr(config, "sliding_window", None) if slides else None)
        self._shapes[module] = (query.shape[1], key.shape[1], size), arguments.get("scaling") or size**-0.5, window
        return query.transpose(1, 2)

    def _capture_attention(
        self, layer: Attention, batch: Batch, inbox: Callable[[int], Tensor]
    ) -> Callable[[], Tensor]:
        ops, qkv = self._ops, inbox((layer.num_heads + 2 * layer.num_kv_heads) * layer.head_dim)

        def forward(batch: Batch) -> Activations:
            queries = ops.rotate_and_store(ops.look_up(qkv, batch.image_rows, batch), layer, batch)
            return ops.attend(queries, layer, batch, batch.inputs)

        return ops.capture(forward, batch)

    def _replace_linears(self) -> list["_Linear"]:
        linears = []
        for name, module in list(self._model.named_modules()):
            if type(module) in (nn.Linear, Conv1D):
                weight = module.weight.T if type(module) is Conv1D else module.weight
                linears.append(_Linear(self._ops.pack(weight, module.bias), weight.shape[1]))
                self._model.set_submodule(name, linears[-1])
        self._model.float()
        return linears


class _Linear(nn.Module):
    weight = torch.empty(0)
    """Some models look up its dtype."""

    def __init__(self, matrix: Packed, num_inputs: int) -> None:
        super().__init__()
        self._matrix, self._num_inputs = matrix, num_inputs

    def capture(self, ops: Ops, inbox: Callable[[int], Tensor]) -> None:
        self._inbox = inbox(self._num_inputs)
        self._batch = Batch(len(self._inbox), 1, 1)
        self._batch.token_ids[:] = range(len(self._inbox))
        self._run = ops.capture(
            lambda batch: ops.linear(ops.look_up(self._inbox, batch.token_ids, batch), self._matrix), self._batch
        )

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        self._batch.inputs.count[0] = len(rows)
        self._inbox[: len(rows)] = rows
        product = self._run().clone()
        return product.view(*x.shape[:-1], product.shape[1])
