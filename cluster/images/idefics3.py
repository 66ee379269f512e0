"""Idefics3 and SmolVLM: a grid of square tiles, and then the whole picture as one more.

Each resize rounds to bytes, so giving the pixels that `transformers` gives takes the same resizes in the same order.
"""

from math import ceil
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from PIL.Image import Image, Resampling

from cluster.model_files import read_json

_MAX_EDGE = 4096
_BORDER = "<fake_token_around_image>"


class _Size(Struct, frozen=True):
    longest_edge: Annotated[int, Meta(ge=1)]


class _ImageConfig(Struct, frozen=True):
    do_resize: bool = True
    size: _Size = _Size(1456)
    do_image_splitting: bool = True
    max_image_size: _Size = _Size(364)
    resample: Resampling = Resampling.LANCZOS


class _ProcessorConfig(Struct):
    image_seq_len: Annotated[int, Meta(ge=1)] = 169
    image_processor: _ImageConfig | None = None


class Idefics3:
    placeholder = "<image>"

    def __init__(self, folder: Path) -> None:
        processor = read_json(folder / "processor_config.json", _ProcessorConfig)
        self._config = processor.image_processor or read_json(folder / "preprocessor_config.json", _ImageConfig)
        self._run = self.placeholder * processor.image_seq_len

    def split(self, image: Image) -> tuple[str, list[Image]]:
        config, side = self._config, self._config.max_image_size.longest_edge
        if config.do_resize:
            image = image.resize(_fitted(image.size, config.size.longest_edge), config.resample)
        text, tiles = "", []
        if config.do_image_splitting and max(image.size) > side:
            image = image.resize(_in_whole_tiles(image.size, side), config.resample)
            for row, top in enumerate(range(0, image.height, side), start=1):
                for column, left in enumerate(range(0, image.width, side), start=1):
                    tiles.append(image.crop((left, top, left + side, top + side)))
                    text += f"{_BORDER}<row_{row}_col_{column}>{self._run}"
                text += "\n"
            text += "\n"
        whole = image.resize((side, side), config.resample)
        return f"{text}{_BORDER}<global-img>{self._run}{_BORDER}", [*tiles, whole]


def _scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """The same shape with this longest side. The other is rounded down, from the very float that `transformers` has."""
    width, height = size
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)


def _fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    width, height = _scaled(size, longest)
    width, height = (width, height + height % 2) if size[0] >= size[1] else (width + width % 2, height)
    size = max(1, width), max(1, height)
    width, height = _scaled(size, _MAX_EDGE) if max(size) > _MAX_EDGE else size
    return max(1, width), max(1, height)


def _in_whole_tiles(size: tuple[int, int], side: int) -> tuple[int, int]:
    width, height = _scaled(size, ceil(max(size) / side) * side)
    return max(1, ceil(width / side)) * side, max(1, ceil(height / side)) * side
