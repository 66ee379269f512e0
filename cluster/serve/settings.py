"""What a Serve config holds for Cownose: the application's `args`, and the router's `user_config`."""

from collections import defaultdict
from ipaddress import ip_address
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from cluster.adapters.settings import AdapterSetting
from cluster.config import ServerConfig
from cluster.http.policy import ApiKey, Policy
from cluster.serve.spelling import explain
from engine_core.config import EngineConfig
from engine_core.errors import StartupError

DeviceChoice = Literal["auto", "cpu", "gpu"]

_SAME_IN_ALL_ROLES = (
    *("model", "revision", "dtype", "quantization", "load_format", "tensor_parallel_size", "logits_processors"),
    *(
        key
        for key in ServerConfig.__struct_fields__
        if key not in (*EngineConfig.__struct_fields__, "served_model_name")
    ),
)
"""A request moves only between engines that agree on the first of these, and the rest are their one router's."""

T = TypeVar("T")


class ApplicationArgs(Struct, frozen=True, forbid_unknown_fields=True):
    """Fixed while serving: Serve restarts every deployment when these change."""

    models: Annotated[list[ServerConfig], Meta(min_length=1)]
    """One entry for each engine deployment. Those with one name are the roles of one model."""
    device: DeviceChoice = "auto"
    wait_for_gpus: bool = False
    """Whether GPUs that the cluster lacks will join it later."""

    def __post_init__(self) -> None:
        for name, entries in self.by_name().items():
            roles = [entry.role for entry in entries]
            if len(set(roles)) < len(roles):
                raise ValueError(f"Two models have the same name, {name}; set `served_model_name`, or `role`")
            if roles in (["prefill"], ["decode"]):
                raise ValueError(f"{name} has only the role {roles[0]}; add an entry with the other")
            for key in _SAME_IN_ALL_ROLES:
                if any(getattr(entry, key) != getattr(entries[0], key) for entry in entries):
                    raise ValueError(f"The roles of {name} must have the same `{key}`")

    def by_name(self) -> dict[str, list[ServerConfig]]:
        groups = defaultdict(list)
        for config in self.models:
            groups[config.name].append(config)
        return dict(groups)

    def deployment_name(self, config: ServerConfig) -> str:
        """`Engine`, then the model's name if there are several, then the role if it has one."""
        name = [config.name] if len(self.by_name()) > 1 else []
        return "-".join(["Engine", *name, *([] if config.role == "both" else [config.role])])


class RouterSettings(Policy, frozen=True, kw_only=True, omit_defaults=True):
    """Applied to running routers, with no restart."""

    api_keys: frozenset[ApiKey] = frozenset()
    allow_no_api_key: bool = False
    loras: dict[str, AdapterSetting] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(self.api_keys & tenant.api_keys for tenant in self.tenants.values()):
            raise ValueError("A tenant's key is also in `api_keys`")

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.tenants)

    def exposes(self, host: str) -> bool:
        """Whether listening on `host` would let other machines in with no key, without that having been asked for."""
        return not (self.has_keys or self.allow_no_api_key or _is_loopback(host))


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_settings(value: Any, kind: type[T], place: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"Invalid {place}: {explain(error, kind)}") from None


def read_router_settings(user_config: Any, host: str) -> RouterSettings:
    """For routers that listen on `host`."""
    settings = read_settings(user_config, RouterSettings, "`user_config` of Router")
    if settings.exposes(host):
        raise StartupError(
            f"Anyone who can reach {host} could use this server. "
            "In `user_config` of Router, set `api_keys`, or `allow_no_api_key: true`."
        )
    return settings
