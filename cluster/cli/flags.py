"""Derives command-line flags from the fields of `ServerConfig`, and a config from their values."""

import re
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, NamedTuple

import msgspec
import typer
from msgspec import inspect

from cluster.config import ServerConfig
from engine_core.errors import StartupError

_SCALARS: dict[type[inspect.Type], type] = {inspect.BoolType: bool, inspect.IntType: int, inspect.FloatType: float}


class Setting(NamedTuple):
    name: str
    kind: inspect.Type
    """Without the None that an optional setting also admits."""
    default: Any
    description: str

    @property
    def flag(self) -> str:
        if self.default is msgspec.NODEFAULT:
            return self.name.upper()
        flag = "--" + self.name.replace("_", "-")
        # A mapping is given one entry at a time.
        return flag.removesuffix("s") if isinstance(self.kind, inspect.DictType) else flag

    @property
    def placeholder(self) -> str | None:
        """How the flag's value is written."""
        match self.kind:
            case inspect.BoolType():
                return None
            case inspect.LiteralType(values=values):
                return "|".join(map(str, values))
            case inspect.DictType():
                return "NAME=VALUE"
            case inspect.StructType():
                return "JSON"
            case inspect.IntType() | inspect.FloatType():
                return "N"
        return "TEXT"


def settings() -> list[Setting]:
    struct = inspect.type_info(ServerConfig)
    assert isinstance(struct, inspect.StructType)
    return [_setting(field) for field in struct.fields]


def _setting(field: inspect.Field) -> Setting:
    assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema, f"{field.name} is not described"
    kind = field.type.type
    if isinstance(kind, inspect.UnionType):
        (kind,) = (member for member in kind.types if not isinstance(member, inspect.NoneType))
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return Setting(field.name, kind, default, field.type.extra_json_schema["description"])


def add_setting_flags(command: Callable[..., None]) -> None:
    """Typer reads the signature. In it, one parameter for each setting takes the place of `**settings`."""
    own = list(signature(command).parameters.values())[:-1]
    command.__signature__ = Signature([*own, *map(parameter, settings())])  # type: ignore[attr-defined]


def parameter(setting: Setting) -> Parameter:
    """The function parameter from which Typer makes the setting's flag."""
    if setting.default is msgspec.NODEFAULT:
        argument = Annotated[str, typer.Argument(metavar=setting.flag, help=setting.description)]
        return Parameter(setting.name, Parameter.KEYWORD_ONLY, annotation=argument)
    kind: Any = list[str] if isinstance(setting.kind, inspect.DictType) else _SCALARS.get(type(setting.kind), str)
    flag = f"{setting.flag}/--no-{setting.flag[2:]}" if kind is bool else setting.flag
    option = typer.Option(flag, metavar=setting.placeholder, help=setting.description)
    default = setting.default if isinstance(setting.default, str | int | float) else None
    return Parameter(setting.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind | None, option])


def read_config(values: Mapping[str, Any]) -> ServerConfig:
    """Make the config from the flags' values, by field name. An error names the flag."""
    by_name = {setting.name: setting for setting in settings()}
    fields = {name: _parse(by_name[name], value) for name, value in values.items() if value is not None}
    try:
        return msgspec.convert(fields, ServerConfig)
    except msgspec.ValidationError as error:
        if not (found := re.fullmatch(r"(.*) - at `\$\.(\w+)\.?(.*)`", str(error), re.DOTALL)):
            raise StartupError(str(error)) from None
        problem, setting, inner = found[1], by_name[found[2]], found[3]
        if isinstance(setting.kind, inspect.LiteralType):
            problem = f"Expected {' or '.join(map(str, setting.kind.values))}"
        raise StartupError(f"Invalid {setting.flag}: {problem}{f' for {inner}' if inner else ''}.") from None


def _parse(setting: Setting, value: Any) -> Any:
    if isinstance(setting.kind, inspect.DictType):
        entries = {name: target for name, _, target in (entry.partition("=") for entry in value)}
        if len(entries) < len(value) or not all([*entries, *entries.values()]):
            raise StartupError(f"Invalid {setting.flag}: Expected NAME=VALUE, with each name given once.")
        return entries
    if isinstance(setting.kind, inspect.StructType):
        try:
            return msgspec.json.decode(value)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StartupError(f"Invalid {setting.flag}: {error}.") from None
    return value
