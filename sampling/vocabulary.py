"""What the router knows of a model's tokens, for checking and completing the arguments of logits processors."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Vocabulary:
    size: int
    encode: Callable[[str], list[int]]
    """Adds no beginning-of-sequence token, and maps added tokens such as `<think>` to their ids."""
