"""The logits processors that a server offers, by name. The router checks specs here, and the engine builds them."""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import msgspec
from msgspec import Struct

from engine_core.errors import StartupError
from sampling.processors.arguments import find_struct, find_token_ids, read_arguments
from sampling.processors.disallowed_tokens import DisallowedTokensProcessor
from sampling.processors.interface import BoundCallback, LogitsProcessor, Stage
from sampling.processors.no_repeat_ngram import NoRepeatNgramProcessor
from sampling.processors.thinking_budget import ThinkingBudgetProcessor
from sampling.vocabulary import Vocabulary

ENTRY_POINT_GROUP = "cownose.logits_processors"
MAX_PROCESSORS = 16
MAX_NGRAM_PROCESSORS = 2
"""Each keeps an index of the request's history."""
MAX_ARGUMENT_BYTES = 2 << 20
"""Of all of a request's specs, as MessagePack. A list of every token of a 400,000-token vocabulary fits."""

_BUILT_IN = {
    "disallowed_tokens": DisallowedTokensProcessor,
    "thinking_budget": ThinkingBudgetProcessor,
    "no_repeat_ngram": NoRepeatNgramProcessor,
}


@dataclass(frozen=True, slots=True)
class _Entry:
    target: Any
    """A subclass of `LogitsProcessor`, or a callback."""
    is_callback: bool
    struct: type[Struct]
    schema: dict[str, Any]


def _examine(target: Any) -> _Entry:
    is_callback = not isinstance(target, type)
    if is_callback:
        struct = find_struct(target, ("token_ids", "logits", "args"))
    elif issubclass(target, LogitsProcessor) and not inspect.isabstract(target):
        struct = find_struct(target, ("args", "prompt_token_ids", "vocab_size"))
    else:
        raise TypeError("a class must be a subclass of LogitsProcessor that defines `edit`")
    return _Entry(target, is_callback, struct, _schema_of(struct))


def _schema_of(struct: type[Struct]) -> dict[str, Any]:
    """msgspec's schema, with the struct's own properties at the top instead of behind a reference."""
    schema = msgspec.json.schema(struct)
    definitions = schema["$defs"]
    own = definitions[schema["$ref"].rpartition("/")[2]]
    return {**own, "$defs": definitions} if b'"$ref"' in msgspec.json.encode(definitions) else dict(own)


class ProcessorRegistry:
    """The built-in processors, then those of installed packages, then `paths` (NAME to module:attribute)."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._entries = {name: _examine(target) for name, target in _BUILT_IN.items()}
        installed = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
        for name, path in {**installed, **paths}.items():
            if name in _BUILT_IN:
                raise StartupError(f"The logits processor {name!r} is built in: give {path} another name.")
            try:
                self._entries[name] = _examine(pkgutil.resolve_name(path))
            except Exception as error:
                cause = " ".join(f"{type(error).__name__}: {error}".split())
                raise StartupError(f"Cannot load the logits processor {name}={path}: {cause}") from error

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "description": inspect.cleandoc(entry.target.__doc__ or ""), "arguments": entry.schema}
            for name, entry in self._entries.items()
        ]

    def validate(self, specs: Sequence[dict[str, Any]], vocabulary: Vocabulary) -> tuple[dict[str, Any], ...]:
        """Turn a client's specs into those that an engine takes, or raise a `ValueError` that names the cause."""
        if len(specs) > MAX_PROCESSORS:
            raise ValueError(f"a request can have at most {MAX_PROCESSORS} logits processors, not {len(specs)}")
        if sum(spec.get("type") == "no_repeat_ngram" for spec in specs) > MAX_NGRAM_PROCESSORS:
            raise ValueError(f"a request can have no_repeat_ngram at most {MAX_NGRAM_PROCESSORS} times")
        try:
            size = len(msgspec.msgpack.encode(specs))
        except (OverflowError, TypeError, RecursionError) as error:
            raise ValueError(f"the arguments of the logits processors cannot be sent: {error}") from error
        if size > MAX_ARGUMENT_BYTES:
            raise ValueError(f"the arguments of the logits processors exceed {MAX_ARGUMENT_BYTES} bytes")
        return tuple(self._resolve(spec, vocabulary) for spec in specs)

    def has_callback(self, specs: Sequence[dict[str, Any]]) -> bool:
        return any(
            entry.is_callback and spec.get("type") == name for spec in specs for name, entry in self._entries.items()
        )

    def build(self, spec: dict[str, Any], prompt_token_ids: Sequence[int], vocab_size: int) -> Stage:
        """Make one request's processor from a spec that `validate` returned."""
        entry = self._find(spec)
        args = read_arguments(spec, entry.struct)
        if entry.is_callback:
            return BoundCallback(entry.target, args)
        processor: LogitsProcessor = entry.target(args, prompt_token_ids, vocab_size)
        return processor

    def _find(self, spec: dict[str, Any]) -> _Entry:
        name = spec.get("type") if isinstance(spec, dict) else None
        if not isinstance(name, str):
            raise ValueError("each logits processor must be an object with its name in `type`")
        if name not in self._entries:
            raise ValueError(f"unknown logits processor {name!r:.80}; this server has {', '.join(self._entries)}")
        return self._entries[name]

    def _resolve(self, spec: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
        entry, name = self._find(spec), spec["type"]
        try:
            args = read_arguments({key: value for key, value in spec.items() if value is not None}, entry.struct)
            if not entry.is_callback:
                args = entry.target.resolve(args, vocabulary)
            for token_id in find_token_ids(args):
                if token_id >= vocabulary.size:
                    raise ValueError(f"token id {token_id} is outside the vocabulary of {vocabulary.size}")
        except ValueError as error:
            raise ValueError(f"logits processor {name!r}: {error}") from error
        return {**msgspec.to_builtins(args, str_keys=True), "type": name}
