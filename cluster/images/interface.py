"""What the router needs from a family of vision models."""

from typing import Protocol

from PIL.Image import Image


class Preprocessor(Protocol):
    @property
    def placeholder(self) -> str:
        """The special token that the chat template writes for an image, and that each of its vectors replaces."""

    def split(self, image: Image) -> tuple[str, list[Image]]:
        """The text that stands for an RGB image, and the encoder's inputs: one for each run of placeholders in it."""
