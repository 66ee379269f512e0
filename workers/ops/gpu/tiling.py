"""How work is cut into programs."""

from dataclasses import dataclass

from triton import next_power_of_2


@dataclass(frozen=True)
class Tiling:
    """Any powers of two give the same results, up to rounding. The interpreter is quicker with large ones."""

    values: int = 2048
    """That a program of a row-wise kernel takes, unless one row has more."""
    query_rows: int = 64
    """(token, head) pairs that attend together."""
    key_bytes: int = 16384
    """Of the keys that attention reads at a time."""
    programs: int = 1024
    """About as many as fill a GPU. With fewer, attention splits each context."""
    logits: int = 8192
    """That a sampling kernel reads at a time."""

    def rows(self, width: int) -> int:
        return max(1, self.values // padded(width))


def padded(size: int) -> int:
    """Triton's tensors have sides that are powers of two."""
    return int(next_power_of_2(size))
