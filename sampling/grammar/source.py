"""Translates a request's grammar for llguidance, and checks it. This needs neither torch nor a tokenizer."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec
from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from cownose.sampling import Grammar

T = TypeVar("T")

MAX_GRAMMAR_BYTES = 128 << 10

LIMITS = LLParserLimits(max_grammar_size=50_000, initial_lexer_fuel=200_000, verbose_errors=False)
"""Beyond these sizes a grammar can take llguidance minutes. It also bounds the work for each token."""

JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With no choice of whitespace a model cannot loop on it, and all between two values is forced."""

_NAMES = {"json": "JSON schema", "regex": "regex", "choice": "list of choices", "grammar": "grammar"}
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_MAX_MESSAGE = 400
_STACK_BYTES = 512 << 20
_STACK_SIZE_LOCK = threading.Lock()


def check_grammar(grammar: Grammar) -> None:
    """Raise a `ValueError` if the grammar cannot be enforced. A large one takes a while, mostly without the GIL."""
    if len(grammar.source.encode()) > MAX_GRAMMAR_BYTES:
        raise refusal(grammar, f"it is larger than the limit of {MAX_GRAMMAR_BYTES} bytes")
    _check(grammar)


@lru_cache(maxsize=128)
def _check(grammar: Grammar) -> None:
    _, messages = on_deep_stack(lambda: LLMatcher.validate_grammar_with_warnings(translate(grammar), limits=LIMITS))
    # A warning means that a part of the grammar would be ignored. Token names are left for the engine to check.
    for message in messages:
        if not message.startswith("no tokenizer"):
            raise refusal(grammar, message)


def refusal(grammar: Grammar, cause: str) -> ValueError:
    # The cause may quote much of the source, and the reason can stand at either end.
    cause = " ".join(re.sub(r"(?m)^ *\d+ \| .*\n *\^+$", "", cause).split())
    if len(cause) > _MAX_MESSAGE:
        cause = f"{cause[: _MAX_MESSAGE // 2]} ... {cause[-_MAX_MESSAGE // 2 :]}"
    return ValueError(f"invalid or unsupported {_NAMES[grammar.kind]}: {cause}")


def translate(grammar: Grammar) -> str:
    try:
        match grammar.kind:
            case "json":
                return LLMatcher.grammar_from_json_schema(
                    grammar.source.removeprefix("\ufeff"),
                    defaults=JSON_LAYOUT,
                )
            case "regex":
                # Whoever writes \d wants 0 to 9, not the digits of every script.
                return LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(grammar.source, use_ascii='d')}/")
            case "choice":
                return LLMatcher.grammar_from_lark(_choices_to_lark(grammar.source))
            case "grammar":
                text = grammar.source.removeprefix("\ufeff").replace("\r\n", "\n")
                return LLMatcher.grammar_from_lark(gbnf_to_lark(text) if _GBNF_RULE.search(text) else text)
    except Exception as error:  # The GBNF converter raises plain `Exception`s.
        raise refusal(grammar, str(error)) from error


def _choices_to_lark(source: str) -> str:
    choices = msgspec.json.decode(source, type=Annotated[list[str], msgspec.Meta(min_length=1)])
    # As one terminal, the choices are not held to the parser's limit on alternatives.
    return "start: CHOICE\nCHOICE: " + " | ".join(msgspec.json.encode(choice).decode() for choice in choices)


def on_deep_stack(function: Callable[[], T]) -> T:
    """Call `function` on a thread with enough stack for any grammar within the size limit.

    llguidance recurses along chains of rules and `$ref`s, and a few thousand links overflow an ordinary stack, which
    kills the process. Only the part of a stack that is used takes memory.
    """
    with ThreadPoolExecutor(1, "grammar") as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = pool.submit(function)
            finally:
                threading.stack_size(usual)
        return future.result()
