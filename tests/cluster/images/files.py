"""Image files for tests."""

from io import BytesIO

import numpy as np
from PIL import Image

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(picture, format="PNG", **options):
    file = BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()
