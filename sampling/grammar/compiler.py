"""Compiles grammars for one model's tokenizer, off the engine's thread, and keeps the recent ones."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
from llguidance import LLMatcher, LLTokenizer

from cownose.sampling import Grammar
from sampling.grammar.source import LIMITS, on_deep_stack, refusal, translate

_CACHE_SIZE = 128
_THREADS = 8
"""Enough that a few hard grammars do not hold up the easy ones behind them."""


class CompiledGrammar:
    """A matcher at the start of the output, of which each request advances a copy.

    The copies share a lexer, which grows as they use it. One that takes it past llguidance's limits breaks it for all,
    and sets `matcher` to None, so that the others move to a new one.
    """

    def __init__(self, grammar: Grammar, tokenizer: LLTokenizer) -> None:
        self.eos_token_ids = frozenset(tokenizer.eos_tokens)
        self.thinking = grammar.thinking
        self._grammar = grammar
        self._tokenizer = tokenizer
        self.matcher: LLMatcher | None = on_deep_stack(self._build)

    def sound_matcher(self) -> LLMatcher:
        if self.matcher is None:
            self.matcher = on_deep_stack(self._build)
        return self.matcher

    def _build(self) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, translate(self._grammar), log_level=0, limits=LIMITS)
        # The first mask is often the slowest, and it shows a grammar that matches nothing.
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        if trial.is_error():
            raise refusal(self._grammar, trial.get_error().removesuffix("<non-verbose/>"))
        return matcher


class GrammarCompiler:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._pool = ThreadPoolExecutor(_THREADS, "grammar")
        self._tokenizers: dict[tuple[int, ...], LLTokenizer] = {}
        self._tokenizers_lock = threading.Lock()
        self._cache: OrderedDict[tuple[str, Grammar, tuple[int, ...]], Future[CompiledGrammar]] = OrderedDict()

    def compile(self, grammar: Grammar, eos_token_ids: tuple[int, ...], tenant: str = "") -> Future[CompiledGrammar]:
        """Call this from one thread. Callers share the future. A bad grammar gives a `ValueError`."""
        key = (tenant, grammar, eos_token_ids)
        shared = self._cache.pop(key, None)
        if shared is None or (shared.done() and (shared.exception() or shared.result().matcher is None)):
            shared = self._pool.submit(lambda: CompiledGrammar(grammar, self._tokenizer(eos_token_ids)))
        self._cache[key] = shared
        if len(self._cache) > _CACHE_SIZE:
            self._cache.popitem(last=False)
        return shared

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _tokenizer(self, eos_token_ids: tuple[int, ...]) -> LLTokenizer:
        with self._tokenizers_lock:
            if eos_token_ids not in self._tokenizers:
                self._tokenizers[eos_token_ids] = LLTokenizer(
                    self._read_tokenizer(), n_vocab=self._vocab_size, eos_token=list(eos_token_ids) or None
                )
            return self._tokenizers[eos_token_ids]

    def _read_tokenizer(self) -> str:
        path = self._folder / "tokenizer.json"
        if not path.is_file():
            raise ValueError("structured output needs a tokenizer.json, and this model has none")
        parts = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, msgspec.Raw])
        # Some tokenizers, such as Gemma 3's, add a token that the model has no logit for.
        added = [
            each for each in msgspec.json.decode(parts.get("added_tokens", b"[]")) if each["id"] < self._vocab_size
        ]
        # Forced text is tokenized with it, and must be neither padded nor cut.
        return msgspec.json.encode({**parts, "added_tokens": added, "padding": None, "truncation": None}).decode()
