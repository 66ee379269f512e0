"""How a router's settings name an adapter."""

from msgspec import Struct


class AdapterSetting(Struct, frozen=True, forbid_unknown_fields=True):
    source: str
    model: str | None = None
    """Needed when several are served."""
