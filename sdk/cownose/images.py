"""Attaches a picture to a message."""

from base64 import b64encode
from os import PathLike
from pathlib import Path

from cownose.requests import ContentPart

_SUBTYPES = {b"\xff\xd8\xff": "jpeg", b"\x89PNG": "png", b"GIF8": "gif", b"RIFF": "webp"}


def image(source: bytes | str | PathLike[str]) -> ContentPart:
    """A part of a message's content, from an image file's bytes, its path, or a URL for the server to fetch."""
    if isinstance(source, str) and source.startswith(("data:", "http://", "https://")):
        return {"type": "image_url", "image_url": {"url": source}}
    data = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    subtype = next((subtype for start, subtype in _SUBTYPES.items() if data.startswith(start)), "unknown")
    return image(f"data:image/{subtype};base64,{b64encode(data).decode()}")
