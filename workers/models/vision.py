"""Vision encoders, which turn an image into the vectors of its placeholder tokens."""

import json
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from engine_core.blocks import blocks_for
from engine_core.messages import Image
from workers.batch import Batch
from workers.models.encoder import EncoderStack, Layout
from workers.models.weights import Weights
from workers.ops.interface import Activations, Ops

_SIGLIP = Layout(
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    up="mlp.fc1",
    down="mlp.fc2",
    norms=("layer_norm1", "layer_norm2"),
    norms_first=True,
)


class VisionEncoder(Protocol):
    def check(self, image: Image) -> None:
        """Raises `ValueError` for a size, or a number of placeholders, that the model does not take."""

    def encode(self, image: Image) -> Tensor:
        """[image.length, the text model's width], on the device."""


class Idefics3Vision:
    """A SigLIP tower over square tiles. Squares of neighbouring patches are then joined, and projected."""

    def __init__(self, config: Any, folder: Path, weights: Weights, ops: Ops) -> None:
        vision, name, self._ops = config.vision_config, "model.vision_model", ops
        hidden, patch = vision.hidden_size, vision.patch_size
        self._size, self._patch, self._joined = vision.image_size, patch, config.scale_factor
        num_patches = (self._size // patch) ** 2
        self._length = num_patches // self._joined**2

        fields = json.loads((folder / "preprocessor_config.json").read_bytes())
        self._mean, self._std = torch.tensor(fields["image_mean"]), torch.tensor(fields["image_std"])
        self._rescale = fields["rescale_factor"]

        filters = weights.tensor(f"{name}.embeddings.patch_embedding.weight", hidden, 3, patch, patch)
        bias = weights.bias(f"{name}.embeddings.patch_embedding", hidden)
        self._filters = ops.pack(filters.permute(0, 2, 3, 1).flatten(1), bias)
        self._places = ops.constant(weights.tensor(f"{name}.embeddings.position_embedding.weight", num_patches, hidden))
        self._stack = EncoderStack(vision, weights, ops, f"{name}.encoder.layers", _SIGLIP)
        self._norm = self._stack.load_norm(f"{name}.post_layernorm")
        self._stack.allocate_cache(blocks_for(num_patches), num_patches)
        self._patches = ops.constant(torch.zeros(num_patches, 3 * patch**2))
        self._run_tower = ops.capture(self._tower, _one_sequence(num_patches))

        width = hidden * self._joined**2
        outputs = {"model.connector.modality_projection.proj": config.text_config.hidden_size}
        projection, self._squares = (
            ops.pack(*weights.linear(outputs, width)),
            ops.constant(torch.zeros(self._length, width)),
        )
        self._run_connector = ops.capture(
            lambda batch: ops.linear(ops.look_up(self._squares, batch.inputs.positions, batch), projection),
            _one_sequence(self._length),
        )

    def check(self, image: Image) -> None:
        size = self._size
        if (image.height, image.width, len(image.pixels), image.length) != (size, size, 3 * size**2, self._length):
            raise ValueError(f"This model takes RGB tiles of {size} by {size} pixels, as {self._length} tokens each.")

    def encode(self, image: Image) -> Tensor:
        pixels = torch.from_numpy(np.frombuffer(image.pixels, np.uint8).astype(np.float32)).view(
            self._size, self._size, 3
        )
        self._patches.copy_(_squares((pixels * self._rescale - self._mean) / self._std, self._patch))
        side = self._size // self._patch
        self._squares.copy_(_squares(self._run_tower().reshape(side, side, -1), self._joined))
        return self._run_connector().clone()

    def _tower(self, batch: Batch) -> Activations:
        ops, positions = self._ops, batch.inputs.positions
        x = ops.linear(ops.look_up(self._patches, positions, batch), self._filters)
        return self._norm(self._stack.forward(ops.look_up(self._places, positions, batch, add_to=x), batch))


def _squares(grid: Tensor, size: int) -> Tensor:
    """Cut [side, side, channels] into squares, and flatten each."""
    count = len(grid) // size
    return grid.reshape(count, size, count, -1).transpose(1, 2).reshape(count**2, -1)


def _one_sequence(length: int) -> Batch:
    batch = Batch(length, 1, length)
    batch.block_tables[0] = range(blocks_for(length))
    batch.ends.positions[:] = length - 1
    batch.fill([0] * length, [0] * length, range(length), range(length))
    return batch
