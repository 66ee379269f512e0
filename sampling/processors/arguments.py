"""The typed arguments of a processor: finding its struct, and reading a spec into it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Struct

from cownose.sampling import TokenId


class NoArguments(Struct, frozen=True):
    pass


def find_struct(function: Callable[..., Any], parameters: tuple[str, ...]) -> type[Struct]:
    """The annotation of the parameter that gets `args`, when `parameters` are passed by position."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*parameters).arguments
    except TypeError:
        raise TypeError(f"it must take ({', '.join(parameters)})") from None
    annotations = (signature.parameters[name].annotation for name, value in bound.items() if value == "args")
    annotation = next(annotations, inspect.Parameter.empty)
    if annotation is inspect.Parameter.empty:
        return NoArguments
    # Only this annotation is evaluated: the others may name torch, imported for type checkers alone.
    holder = SimpleNamespace(__annotations__={"args": annotation})
    struct = get_type_hints(holder, vars(inspect.getmodule(function)))["args"]
    if struct in (object, Any, type(None)):
        return NoArguments
    if not (isinstance(struct, type) and issubclass(struct, Struct)):
        raise TypeError(f"`args` must be annotated with a msgspec Struct, not {struct!r}")
    if "type" in struct.__struct_encode_fields__:
        raise TypeError("no argument can be called `type`, which holds the processor's name")
    return struct


def read_arguments(spec: Mapping[str, Any], struct: type[Struct]) -> Struct:
    given = {key: value for key, value in spec.items() if key != "type"}
    for key, value in given.items():
        if value is not None and key not in struct.__struct_encode_fields__:
            raise ValueError(f"unknown argument {key!r:.80}")
    return msgspec.convert(given, struct, str_keys=True)


def find_token_ids(value: Any, annotation: Any = None) -> Iterator[int]:
    """Every value in a struct, at any depth, that is annotated as a `TokenId`."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if isinstance(value, Struct):
        for field in msgspec.structs.fields(value):
            yield from find_token_ids(getattr(value, field.name), field.type)
    elif annotation == TokenId and isinstance(value, int):
        yield value
    elif origin is Annotated:
        yield from find_token_ids(value, parts[0])
    elif origin in (Union, UnionType):
        for part in parts:
            yield from find_token_ids(value, part)
    elif isinstance(value, dict) and len(parts) == 2:
        for key, item in value.items():
            yield from find_token_ids(key, parts[0])
            yield from find_token_ids(item, parts[1])
    elif isinstance(value, list | tuple | set | frozenset) and parts:
        if len(parts) > 1 and parts[1] is not ...:
            for item, part in zip(value, parts, strict=False):
                yield from find_token_ids(item, part)
        elif parts[0] == TokenId:
            yield from value
        else:
            for item in value:
                yield from find_token_ids(item, parts[0])
