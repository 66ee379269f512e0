"""Logits processors: the interface for writing one, the built-in ones, and the registry. None of it imports torch."""

from sampling.processors.edits import Edits, token_mask
from sampling.processors.interface import LogitsProcessor
from sampling.processors.native import native_callback

__all__ = ["Edits", "LogitsProcessor", "native_callback", "token_mask"]
