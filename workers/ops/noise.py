"""Stateless noise. A token is drawn by giving each an exponential waiting time, and taking the first to arrive."""

from sampling.kernels import Draw

_MASK = 2**64 - 1


def draw_key(draw: Draw) -> int:
    """64 well-mixed bits that stand for the seed, the choice and the position."""
    key = 0
    for part in (draw.seed, draw.choice << 32 | draw.position):
        key = (key + part + 0x9E3779B97F4A7C15) & _MASK
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        key = (key ^ key >> 27) * 0x94D049BB133111EB & _MASK
        key ^= key >> 31
    return key


# Triton would try to compile annotations.
def token_bits(token_ids, key_low, key_high):  # type: ignore[no-untyped-def]
    """32 random bits for each token, on any vector of unsigned 32-bit integers. Kernels compile this same function.

    With `u = (bits + 0.5) / 2**32`, the token's waiting time is `-log1p(-u) / probability`.
    """
    bits = token_ids + key_low
    bits = (bits ^ bits >> 16) * 0x21F0AAAD
    bits = (bits ^ bits >> 15) * 0x735A2D97
    bits = (bits ^ bits >> 15) + key_high
    bits = (bits ^ bits >> 16) * 0x21F0AAAD
    bits = (bits ^ bits >> 15) * 0x735A2D97
    return bits ^ bits >> 15
