"""Finds the valid key that is nearest to a mistyped one."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

import msgspec
from msgspec import inspect


def suggest(key: str, valid: Iterable[str]) -> str:
    return "".join(f" The nearest valid key is `{each}`." for each in get_close_matches(key, list(valid), 1, 0))


def explain(error: msgspec.ValidationError, kind: type) -> str:
    """The message of an error in converting to `kind`, with a suggestion if it is about an unknown key."""
    found = re.fullmatch(r"Object contains unknown field `(.*?)`(?: - at `\$(.*)`)?", str(error), re.DOTALL)
    if not found:
        return str(error)
    fields = _fields(inspect.type_info(kind))
    for name in re.findall(r"\.(\w+)", found[2] or ""):
        fields = _fields(fields[name]) if name in fields else {}
    return f"{error}.{suggest(found[1], fields)}"


def _fields(kind: inspect.Type) -> dict[str, inspect.Type]:
    """Of the structs that a value of this type is, or holds."""
    match kind:
        case inspect.StructType(fields=fields):
            return {field.encode_name: field.type for field in fields}
        case inspect.UnionType(types=members):
            return {name: inner for member in members for name, inner in _fields(member).items()}
        case (
            inspect.Metadata(type=inner) | inspect.CollectionType(item_type=inner) | inspect.DictType(value_type=inner)
        ):
            return _fields(inner)
    return {}
