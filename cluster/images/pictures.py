"""Makes a request's pictures ready for a model, off the event loop, and remembers the latest."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import groupby
from pathlib import Path
from threading import Lock

import msgspec
from msgspec import Struct

from cluster.images.decoding import ImageError, decode
from cluster.images.idefics3 import Idefics3
from cluster.images.interface import Preprocessor
from cluster.images.sources import Fetcher, is_data_url, read_data_url
from cluster.model_files import read_json
from cownose.errors import BadRequestError
from engine_core.messages import Image

MAX_IMAGES = 64
MAX_TILE_BYTES = 48 * 2**20
"""Of a request. With its tokens, this fits one frame to an engine."""
CACHE_BYTES = 128 * 2**20
_DECODERS = 2
"""Each can need most of a gigabyte, for the largest image."""

_FAMILIES: dict[str, Callable[[Path], Preprocessor]] = {"idefics3": Idefics3}


class _ModelConfig(Struct):
    model_type: str = ""


class Picture(Struct, frozen=True):
    text: str
    """Stands for it in the prompt."""
    tiles: tuple[Image, ...]
    """With no span yet."""

    @property
    def num_bytes(self) -> int:
        return sum(len(tile.pixels) for tile in self.tiles)


def read_preprocessor(folder: Path) -> Preprocessor | None:
    """None for a model that takes no images."""
    family = _FAMILIES.get(read_json(folder / "config.json", _ModelConfig).model_type)
    return family(folder) if family else None


def placed(pictures: Sequence[Picture], token_ids: Sequence[int], placeholder_id: int) -> tuple[Image, ...]:
    """The pictures' tiles, each with the span of its run of placeholders."""
    spans, offset = [], 0
    for is_placeholder, run in groupby(token_ids, placeholder_id.__eq__):
        length = len(list(run))
        if is_placeholder:
            spans.append((offset, length))
        offset += length
    tiles = [tile for picture in pictures for tile in picture.tiles]
    return tuple(
        msgspec.structs.replace(tile, offset=offset, length=length)
        for tile, (offset, length) in zip(tiles, spans, strict=True)
    )


class PictureLoader:
    def __init__(self, preprocessor: Preprocessor, fetcher: Fetcher) -> None:
        self._preprocessor = preprocessor
        self._fetcher = fetcher
        self._decoders = ThreadPoolExecutor(_DECODERS, "images")
        self._cache = _Cache()

    async def load(
        self, urls: Sequence[tuple[str, str]], namespace: tuple[str, ...], hold: Callable[[int], None]
    ) -> list[Picture]:
        """`urls` are each with the field that holds it. `hold` is told of the bytes that the request comes to keep.

        Nothing is shared between namespaces, here or in an engine, or timing would show what others have sent.
        """
        if len(urls) > MAX_IMAGES:
            raise BadRequestError(f"`messages` has {len(urls)} images, and the limit is {MAX_IMAGES}.", "messages")
        pictures: list[Picture] = []
        for url, param in urls:
            try:
                pictures.append(await self._load(url, msgspec.msgpack.encode(namespace), hold))
            except ImageError as error:
                raise BadRequestError(f"The image in `{param}` {error}.", param, code="invalid_image") from None
            if sum(picture.num_bytes for picture in pictures) > MAX_TILE_BYTES:
                message = f"Resized for this model, the images take over {MAX_TILE_BYTES // 2**20} MiB. Send fewer."
                raise BadRequestError(message, "messages")
            hold(pictures[-1].num_bytes)
        return pictures

    async def _load(self, url: str, namespace: bytes, hold: Callable[[int], None]) -> Picture:
        if is_inline := is_data_url(url):
            source = url.encode()
        else:
            source = await self._fetcher.fetch(url)
            hold(len(source))
        key = await asyncio.to_thread(_digest, namespace, bytes([is_inline]), source)
        return self._cache.get(key) or await asyncio.get_running_loop().run_in_executor(
            self._decoders, self._prepare, key, namespace, source, is_inline
        )

    def _prepare(self, key: bytes, namespace: bytes, source: bytes, is_inline: bool) -> Picture:
        if picture := self._cache.get(key):  # Another request had it decoded while this one waited for a thread.
            return picture
        text, parts = self._preprocessor.split(decode(read_data_url(source) if is_inline else source))
        tiles = []
        for part in parts:
            pixels = part.tobytes()
            digest = _digest(namespace, msgspec.msgpack.encode(part.size), pixels)
            tiles.append(Image(digest=digest, offset=0, length=0, height=part.height, width=part.width, pixels=pixels))
        picture = Picture(text, tuple(tiles))
        self._cache.put(key, picture)
        return picture


def _digest(*parts: bytes) -> bytes:
    digest = sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


class _Cache:
    """Drops the least recently used. Safe to share between threads."""

    def __init__(self) -> None:
        self._pictures: OrderedDict[bytes, Picture] = OrderedDict()
        self._num_bytes = 0
        self._lock = Lock()

    def get(self, key: bytes) -> Picture | None:
        with self._lock:
            if picture := self._pictures.get(key):
                self._pictures.move_to_end(key)
            return picture

    def put(self, key: bytes, picture: Picture) -> None:
        with self._lock:
            if self._pictures.setdefault(key, picture) is picture:
                self._num_bytes += picture.num_bytes
            while self._num_bytes > CACHE_BYTES:
                self._num_bytes -= self._pictures.popitem(last=False)[1].num_bytes
