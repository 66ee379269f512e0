"""Puts the vectors of a step's images where the model reads them, and keeps recent ones."""

from collections import OrderedDict
from collections.abc import Iterable

from torch import Tensor

from engine_core.executor import Chunk
from engine_core.messages import Image, NewRequest
from workers.batch import Batch
from workers.models.vision import VisionEncoder

CACHE_BYTES = 2**28


class ImageFeeder:
    def __init__(self, encoder: VisionEncoder, vectors: Tensor) -> None:
        self.check = encoder.check
        self._encoder, self._vectors = encoder, vectors
        self._cache: OrderedDict[tuple[str, str, bytes], Tensor] = OrderedDict()
        self._cached_bytes = 0

    def feed(self, batch: Batch, chunks: Iterable[tuple[int, Chunk, NewRequest]]) -> None:
        """Each chunk comes with the index of its first input."""
        batch.image_rows[:] = -1
        for first, chunk, request in chunks:
            for image in request.images:
                start, stop = max(chunk.start, image.offset), min(chunk.stop, image.offset + image.length)
                if start < stop:
                    places = range(first + start - chunk.start, first + stop - chunk.start)
                    vectors = self._encode(request, image)[start - image.offset : stop - image.offset]
                    self._vectors[places.start : places.stop] = vectors
                    batch.image_rows[places.start : places.stop] = places

    def _encode(self, request: NewRequest, image: Image) -> Tensor:
        # A hit is quicker, so a cache shared between tenants would tell one what another has sent.
        key = request.tenant, request.cache_salt, image.digest
        if key not in self._cache:
            self._cache[key] = self._encoder.encode(image)
            self._cached_bytes += self._cache[key].nbytes
        self._cache.move_to_end(key)
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return self._cache[key]
