"""Compiles grammars for one model's tokenizer, off the engine's thread, and keeps the recent ones."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec
from llguidance import LLMatcher, LLTokenizer

from cownose.sampling import Grammar
from sampling.grammar.source import LIMITS, on_deep_stack, refusal, translate

_CACHE_SIZE = 128
_THREADS = 8
"""Enough that a few hard grammars do not hold up the easy ones behind them."""


@dataclass(slots=True)
class CompiledGrammar:
    matcher: LLMatcher
    """At the start of the output. Requests advance copies of it."""
    eos_token_ids: frozenset[int]
    exhausted: bool = False
    """A copy has hit one of llguidance's limits. Copies share their lexer, so later requests need a new one."""


class GrammarCompiler:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._pool = ThreadPoolExecutor(_THREADS, "grammar")
        self._tokenizers: dict[tuple[int, ...], LLTokenizer] = {}
        self._tokenizers_lock = threading.Lock()
        self._cache: OrderedDict[tuple[str, Grammar, tuple[int, ...]], Future[CompiledGrammar]] = OrderedDict()

    def compile(self, grammar: Grammar, eos_token_ids: tuple[int, ...], tenant: str = "") -> Future[CompiledGrammar]:
        """Call this from one thread. The future is the caller's own to cancel; a bad grammar gives a `ValueError`."""
        key = (tenant, grammar, eos_token_ids)
        shared = self._cache.pop(key, None)
        if shared is None or (shared.done() and (shared.exception() or shared.result().exhausted)):
            shared = self._pool.submit(on_deep_stack, lambda: self._compile(grammar, eos_token_ids))
        self._cache[key] = shared
        if len(self._cache) > _CACHE_SIZE:
            self._cache.popitem(last=False)
        own: Future[CompiledGrammar] = Future()
        shared.add_done_callback(lambda done: _pass_on(done, own))
        return own

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: Grammar, eos_token_ids: tuple[int, ...]) -> CompiledGrammar:
        tokenizer = self._tokenizer(eos_token_ids)
        matcher = LLMatcher(tokenizer, translate(grammar), log_level=0, limits=LIMITS)
        # The first mask is often the slowest, and it shows a grammar that matches nothing.
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        if trial.is_error():
            raise refusal(grammar, trial.get_error())
        return CompiledGrammar(matcher, frozenset(tokenizer.eos_tokens))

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
        # Forced text is tokenized with it, and must be neither padded nor cut.
        return msgspec.json.encode({**parts, "padding": None, "truncation": None}).decode()


def _pass_on(done: Future[CompiledGrammar], own: Future[CompiledGrammar]) -> None:
    if done.cancelled():
        own.cancel()
    elif own.set_running_or_notify_cancel():
        if error := done.exception():
            own.set_exception(error)
        else:
            own.set_result(done.result())
