"""A model's weights on disk. Only safetensors files are read."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine_core.errors import StartupError


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = folder / "model.safetensors.index.json"
        try:
            shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
            self._paths = [folder / name for name in sorted(set(shards))]
            self._path_of = {name: path for path in self._paths for name in safe_open(path, "pt").offset_keys()}
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise StartupError(f"Cannot read safetensors weights in {folder}: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._path_of

    def num_values(self) -> int:
        return sum(self._read(name).numel() for name in self._path_of)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Kernels check no bounds, so a shape is checked here."""
        if name not in self:
            raise StartupError(f"The weights in {self._folder} lack {name}.")
        if (tensor := self._read(name)).shape != shape:
            raise StartupError(f"{name} has the shape {tuple(tensor.shape)}, and config.json implies {shape}.")
        return tensor

    def linear(self, outputs: dict[str, int], num_inputs: int) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of these layers side by side. `outputs` gives each one's name and size."""
        weights = [self.tensor(f"{name}.weight", size, num_inputs) for name, size in outputs.items()]
        has_bias = any(f"{name}.bias" in self for name in outputs)
        bias = torch.cat([self.tensor(f"{name}.bias", size) for name, size in outputs.items()]) if has_bias else None
        return torch.cat(weights) if len(weights) > 1 else weights[0], bias

    def digest(self) -> bytes:
        """Of the config and every weight."""
        whole = hashlib.sha256()
        for path in [self._folder / "config.json", *self._paths]:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.digest()

    def _read(self, name: str) -> Tensor:
        # A file that stayed open would keep every page read from it counted as this process's memory.
        tensor: Tensor = safe_open(self._path_of[name], "pt").get_tensor(name)
        return tensor
