"""Processors such as an operator might register, some of them faulty."""

import ctypes
import sys

import numpy as np
from msgspec import Struct

from cownose.sampling import TokenId
from sampling.processors import LogitsProcessor, native_callback

PATHS = {
    "top_sigma": "examples.logits_processors:top_sigma",
    "quota": "examples.logits_processors:Quota",
    **{name: f"{__name__}:{name}" for name in ("count_up", "double", "faulty_callback", "native", "nested")},
    "faulty": f"{__name__}:Faulty",
}


def count_up(token_ids, logits, args):
    logits.fill_(-float("inf"))
    logits[100 + len(token_ids) + sum(token_ids) % 7] = 0
    token_ids.append(0)


def double(token_ids, logits, args):
    logits *= 2


class Fault(Struct):
    how: str


def faulty_callback(token_ids, logits, args: Fault):
    if len(token_ids) == 2:
        logits.fill_(float("nan"))
        if args.how == "raise":
            raise RuntimeError("boom \ud800")
        if args.how == "exit":
            sys.exit(1)


class Faulty(LogitsProcessor):
    def __init__(self, args: Fault, prompt_token_ids, vocab_size):
        self.how, self.vocab_size, self.seen = args.how, vocab_size, 0
        if self.how == "start":
            raise RuntimeError("boom")

    def observe(self, token_id):
        self.seen += 1
        if self.how == "observe" and self.seen == 3:
            raise RuntimeError("boom")

    def edit(self, edits):
        if self.seen == 2:
            match self.how:
                case "beyond":
                    edits.ban(range(self.vocab_size, 3 * self.vocab_size))
                case "negative":
                    edits.bias({-20: 100.0})
                case "text":
                    edits.bias({5: 1.0, 6: "much"})
                case "force":
                    edits.force(self.vocab_size)
                case "mask":
                    edits.keep(np.zeros(3, np.int32))


class Inner(Struct):
    pair: tuple[TokenId, int] = (0, 0)


class Nested(Struct):
    weights: dict[TokenId, int] = {}
    inner: list[Inner] | None = None


def nested(token_ids, logits, args: Nested):
    for token_id, weight in args.weights.items():
        logits[token_id] = weight


_INTS, _FLOATS = ctypes.POINTER(ctypes.c_int32), ctypes.POINTER(ctypes.c_float)


@ctypes.CFUNCTYPE(None, _INTS, ctypes.c_int32, _FLOATS, ctypes.c_int32, ctypes.c_void_p)
def _count_down(token_ids, count, logits, vocab_size, user_data):
    previous = token_ids[count - 1] if count else vocab_size
    logits[previous - ctypes.cast(user_data, _INTS)[0]] = 1000


native = native_callback(_count_down, ctypes.pointer(ctypes.c_int32(3)))
