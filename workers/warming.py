"""Has the system back the KV blocks that will be used next, while there is nothing else to do.

A pool takes memory only as it is touched. In a virtual machine the first touch can cost seconds for each GiB, which
would otherwise fall on requests.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

LEAD_BYTES = 3 * 2**29
"""How far ahead of the blocks used so far."""

_SLICE_BYTES = 2**20
_PAGE_BYTES = 4096


class Warmer:
    """Blocks that were never used are handed out in order."""

    def __init__(self, caches: Sequence[Tensor]) -> None:
        self._bytes = [cache.view(torch.uint8).flatten(1) for cache in caches if cache.is_cpu]
        self._lead = LEAD_BYTES // max(1, sum(each.shape[1] for each in self._bytes))
        self._touched = [0] * len(self._bytes)
        """In blocks, for each cache."""
        self.num_used = 0

    def touch_some(self) -> bool:
        """Return whether there was anything to do. It changes no value, and must not run during a step."""
        if not self._bytes:
            return False
        index = self._touched.index(min(self._touched))
        cache, start = self._bytes[index], max(self._touched[index], self.num_used)
        stop = min(start + max(1, _SLICE_BYTES // cache.shape[1]), self.num_used + self._lead, len(cache))
        if stop <= self._touched[index]:
            return False
        cache[start:stop].view(-1)[::_PAGE_BYTES].bitwise_or_(0)
        self._touched[index] = stop
        return True
