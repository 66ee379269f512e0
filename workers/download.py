"""Finds a model's files, in a folder or on the Hub. Only safetensors and data files are fetched, never code."""

from pathlib import Path

from huggingface_hub import snapshot_download

_METADATA = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_WEIGHTS = ["model*.safetensors"]


def model_folder(model: str, revision: str | None = None, *, weights: bool) -> Path:
    """Return the folder that holds the model's config and tokenizer, and its weights if asked."""
    if Path(model).is_dir():
        return Path(model).resolve()
    patterns = _METADATA + _WEIGHTS * weights
    return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
