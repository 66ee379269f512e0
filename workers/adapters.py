"""Loads LoRA adapters into slots of the model's matrices, off the engine's thread."""

import gc
import json
import re
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from engine_core.messages import Adapter
from workers.adapter_files import read_adapter
from workers.models.model import Site
from workers.ops.interface import ADAPTER_SLOTS, MAX_JOINT_RANK, Ops

IDLE_ADAPTERS = 32
"""How many of the latest stay loaded when no request holds them."""

_NAME = re.compile(r"(?:(?:base_model|model|language_model|text_model)\.)*(.+)\.lora_([AB])\.weight")
_UNSUPPORTED_FIELDS = ("use_dora", "layer_replication", "alora_invocation_tokens", "use_qalora")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""Other values of `init_lora_weights` change the base model too."""


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """The slot is this adapter's for as long as anyone holds this."""

    slot: int


class AdapterStore:
    def __init__(self, sites: Sequence[Site], ops: Ops) -> None:
        self._sites, self._ops = sites, ops
        self._thread = ThreadPoolExecutor(1, "cownose-adapters")
        self._free_slots = list(range(ADAPTER_SLOTS - 1, 0, -1))
        self._loaded = weakref.WeakValueDictionary[bytes, LoadedAdapter]()
        self._latest: OrderedDict[bytes, LoadedAdapter] = OrderedDict()

    def load(self, adapter: Adapter) -> Future[LoadedAdapter]:
        """It fails with a `ValueError` if the adapter does not fit the model."""
        if loaded := self._loaded.get(adapter.digest):  # It must not queue behind another's loading.
            future = Future[LoadedAdapter]()
            future.set_result(loaded)
            self._thread.submit(self._load, adapter)
            return future
        return self._thread.submit(self._load, adapter)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _load(self, adapter: Adapter) -> LoadedAdapter:
        loaded = self._loaded.get(adapter.digest) or self._fill_slot(self._read(adapter))
        self._loaded[adapter.digest] = self._latest[adapter.digest] = loaded
        self._latest.move_to_end(adapter.digest)
        if len(self._latest) > IDLE_ADAPTERS:
            self._latest.popitem(last=False)
        return loaded

    def _fill_slot(self, factors: list[tuple[Tensor, Tensor] | None]) -> LoadedAdapter:
        if not self._free_slots:
            gc.collect()  # A finished request's futures refer to one another, and through them to its adapter.
        if not self._free_slots:
            raise RuntimeError(f"Requests on this engine hold {ADAPTER_SLOTS - 1} adapters already, which is the most.")
        loaded = LoadedAdapter(self._free_slots.pop())
        weakref.finalize(loaded, self._free_slots.append, loaded.slot)
        for site, each in zip(self._sites, factors, strict=True):
            self._ops.set_adapter(site.matrix, loaded.slot, each)
        return loaded

    def _read(self, adapter: Adapter) -> list[tuple[Tensor, Tensor] | None]:
        if not self._sites:
            raise ValueError("This engine takes no adapters: they need a built-in decoder family, on a single rank.")
        config, data = read_adapter(adapter)
        try:
            layers = _layers(dict(json.loads(config)), safetensors.torch.load(data))
        except (SafetensorError, json.JSONDecodeError, UnicodeError, KeyError, TypeError, re.error) as error:
            raise ValueError(f"The adapter's files are damaged: {error!r}") from error
        if unknown := layers.keys() - {name for site in self._sites for name in site.outputs}:
            raise ValueError(f"The adapter changes {min(unknown)}, which this model lacks or cannot adapt.")
        return [_joined(site, layers) for site in self._sites]


def _layers(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each layer's two factors, with the scale taken into the second."""
    if config["peft_type"] != "LORA":
        raise ValueError(f"The adapter is of the type {config['peft_type']}; only LORA is supported.")
    unsupported = [field for field in _UNSUPPORTED_FIELDS if config.get(field)]
    if unsupported or config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        field = (unsupported or ["init_lora_weights"])[0]
        raise ValueError(f"An adapter with {field}={config[field]} is not supported.")
    factors: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if not (match := _NAME.fullmatch(name)) or tensor.dim() != 2 or not tensor.numel():
            raise ValueError(f"The adapter holds {name}, which is not a LoRA factor of a linear layer.")
        factors.setdefault(match[1], {})[match[2]] = tensor.float()
    layers = {}
    for layer, pair in factors.items():
        patterns = (config.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", f"model.{layer}"))
        scale = next(matching, config["lora_alpha"]) / len(pair["A"]) ** (0.5 if config.get("use_rslora") else 1)
        layers[layer] = pair["A"], pair["B"] * scale
    return layers


def _joined(site: Site, layers: dict[str, tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor] | None:
    """The factors of a site's layers, as those of its one matrix."""
    shrinks, expands = [], []
    for name, size in site.outputs.items():
        shrink, expand = layers.get(name, (torch.empty(0, site.num_inputs), torch.empty(size, 0)))
        if shrink.shape[1] != site.num_inputs or expand.shape != (size, len(shrink)):
            raise ValueError(
                f"The adapter was made for another base model: its {name} is {len(expand)} by {shrink.shape[1]}, "
                f"and this model's is {size} by {site.num_inputs}."
            )
        shrinks.append(shrink)
        expands.append(expand)
    shrink, expand = torch.cat(shrinks), torch.block_diag(*expands)  # type: ignore[no-untyped-call]
    if len(shrink) > MAX_JOINT_RANK:
        raise ValueError(f"The adapter's ranks in {', '.join(site.outputs)} sum to more than {MAX_JOINT_RANK}.")
    return (shrink, expand if site.order is None else expand[site.order]) if len(shrink) else None
