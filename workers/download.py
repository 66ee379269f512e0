"""Finds a model's files, in a folder or on the Hub. Only safetensors and data files are fetched, never code."""

from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from engine_core.errors import StartupError

_METADATA = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_WEIGHTS = ["model*.safetensors", "[0-9]_*/model.safetensors"]
_OTHER_FOLDERS = ["[!0-9]*/*"]
"""Those that start with a number hold the parts of a sentence-transformers model."""


def model_folder(model: str, revision: str | None = None, *, weights: bool) -> Path:
    """Return the folder that holds the model's config and tokenizer, and its weights if asked.

    A folder from the Hub is named after its commit. With that as `revision`, a cached model needs no network.
    """
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser().resolve()
    try:
        with disable_progress_bars():
            folder = _snapshot(model, revision, _METADATA)
        if weights and not has_cached_weights(model, folder):
            _snapshot(model, folder.name, _WEIGHTS)
    except errors.HFValidationError as error:
        raise StartupError(f"{model} is neither a folder nor a Hub name of the form owner/model.") from error
    except errors.GatedRepoError as error:
        raise StartupError(f"{model} is gated: ask for access on its Hub page, and set HF_TOKEN.") from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(f"{model} is neither a folder nor a model on the Hub. If private, set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision}.") from error
    except OSError as error:
        cause = " ".join(str(error.__cause__ or error).strip().splitlines()[:1])
        raise StartupError(f"{model} is not a folder, and could not be fetched from the Hub: {cause}") from error
    return folder


def has_cached_weights(model: str, folder: Path) -> bool:
    """Whether this is a model from the Hub, whose weights for the commit in `folder` were all downloaded."""
    if Path(model).expanduser().is_dir():
        return False
    try:
        with disable_progress_bars():
            return any(_snapshot(model, folder.name, _WEIGHTS, local_files_only=True).glob(_WEIGHTS[0]))
    except errors.LocalEntryNotFoundError:
        return False


def _snapshot(model: str, revision: str | None, patterns: list[str], *, local_files_only: bool = False) -> Path:
    return Path(
        snapshot_download(
            model,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=_OTHER_FOLDERS,
            local_files_only=local_files_only,
        )
    )
