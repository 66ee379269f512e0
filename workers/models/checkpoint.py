"""A model's weights on disk. Only safetensors files are read."""

import hashlib
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine_core.errors import StartupError
from workers.fp8 import FP8, Fp8
from workers.models.weights import Weights

_SCALE_BLOCK = 128


class Checkpoint(Weights):
    def __init__(self, folder: Path, *, is_fp8: bool = False) -> None:
        self._folder, self._is_fp8 = folder, is_fp8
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
        if (tensor := self._shaped(name, shape)).itemsize == 1:
            raise StartupError(f"{name} is stored as {tensor.dtype}, which is not supported there.")
        return tensor

    def matrix(self, layer: str, num_outputs: int, num_inputs: int) -> Tensor | Fp8:
        name, shape = f"{layer}.weight", (num_outputs, num_inputs)
        scale_name = next((each for each in (f"{name}_scale", f"{name}_scale_inv") if each in self), None)
        if scale_name is None:
            return self.tensor(name, *shape)
        values, scales = self._shaped(name, shape), self._read(scale_name).float()
        if values.dtype != FP8 or not self._is_fp8:
            raise StartupError(f"{name} is quantized to {values.dtype}, and config.json does not say so.")
        if scales.numel() == 1 or scales.shape in ((num_outputs,), (num_outputs, 1)):
            return Fp8(values, scales.reshape(-1, 1).expand(num_outputs, 1))
        # The product takes one scale for each row, so a matrix with one for each square block is rounded again.
        scales = self._shaped(scale_name, tuple(-(-side // _SCALE_BLOCK) for side in shape)).float()
        scales = scales.repeat_interleave(_SCALE_BLOCK, 0).repeat_interleave(_SCALE_BLOCK, 1)
        return Fp8.quantize(values.float() * scales[:num_outputs, :num_inputs])

    def digest(self) -> bytes:
        """Of the config and every weight."""
        whole = hashlib.sha256()
        for path in [self._folder / "config.json", *self._paths]:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.digest()

    def _shaped(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Kernels check no bounds, so a shape is checked here."""
        if name not in self:
            raise StartupError(f"The weights in {self._folder} lack {name}.")
        if (tensor := self._read(name)).shape != shape:
            raise StartupError(f"{name} has the shape {tuple(tensor.shape)}, and config.json implies {shape}.")
        return tensor

    def _read(self, name: str) -> Tensor:
        # A file that stayed open would keep every page read from it counted as this process's memory.
        tensor: Tensor = safe_open(self._path_of[name], "pt").get_tensor(name)
        return tensor
