"""A PEFT adapter's files, and the digest that stands for their content. Routers use this too, so it needs no torch."""

from hashlib import sha256
from pathlib import Path

from huggingface_hub import snapshot_download

from engine_core.messages import Adapter

_NAMES = ["adapter_config.json", "adapter_model.safetensors"]


def identify_adapter(source: str) -> Adapter:
    """`source` is a folder or a Hub name. Raises `ValueError`."""
    if (folder := Path(source).expanduser()).is_dir():
        source = str(folder.resolve())
    return Adapter(_digest(*_read(source)), source)


def read_adapter(adapter: Adapter) -> tuple[bytes, bytes]:
    """The config and the weights. Raises `ValueError`."""
    config, weights = _read(adapter.source)
    if _digest(config, weights) != adapter.digest:
        raise ValueError(f"The adapter's files in {adapter.source} have changed since it was loaded. Load it again.")
    return config, weights


def _read(source: str) -> tuple[bytes, bytes]:
    try:
        folder = Path(source if Path(source).is_dir() else snapshot_download(source, allow_patterns=_NAMES))
    except (OSError, ValueError) as error:
        raise ValueError(f"The adapter {source} is neither a folder nor a repository on the Hub.") from error
    try:
        config, weights = ((folder / name).read_bytes() for name in _NAMES)
    except OSError as error:
        raise ValueError(f"Cannot read the adapter's {error.filename}: {error.strerror}.") from error
    return config, weights


def _digest(config: bytes, weights: bytes) -> bytes:
    return sha256(sha256(config).digest() + sha256(weights).digest()).digest()
