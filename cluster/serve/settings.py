"""What a Serve config holds for Cownose: the application's `args`, and the router's `user_config`."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from cluster.config import ServerConfig
from engine_core.errors import StartupError

ApiKey = Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]
"""Visible ASCII with no spaces, which is what a header can carry."""

T = TypeVar("T")


class ApplicationArgs(Struct, frozen=True, forbid_unknown_fields=True):
    """Fixed while serving: Serve restarts every deployment when these change."""

    models: Annotated[list[ServerConfig], Meta(min_length=1)]

    def __post_init__(self) -> None:
        if len({config.name for config in self.models}) < len(self.models):
            raise ValueError("Two models have the same name; set `served_model_name`")


class RouterSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Applied to running routers, with no restart."""

    api_keys: frozenset[ApiKey] = frozenset()


def read_settings(value: Any, kind: type[T], place: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"Invalid {place}: {error}") from None
