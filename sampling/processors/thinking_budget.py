"""The `thinking_budget` processor."""

from collections.abc import Sequence

from cownose.processors import ThinkingBudget
from sampling.processors.edits import Edits
from sampling.processors.interface import LogitsProcessor
from sampling.vocabulary import Vocabulary

_MARKER_TEXTS = {"start_token_id": "<think>", "end_token_id": "</think>", "newline_token_id": "\n"}
_PRESETS = {
    "glm4_moe": (151350, 151351, 198),
    "qwen3": (151667, 151668, 198),
    "deepseek_r1": (128798, 128799, 201),
}


def _find_marker(field: str, vocabulary: Vocabulary) -> int:
    text = _MARKER_TEXTS[field]
    token_ids = vocabulary.encode(text)
    # SentencePiece puts a space token before a newline that starts a text.
    if len(token_ids) == 1 or (text == "\n" and len(token_ids) == 2):
        return token_ids[-1]
    raise ValueError(f"this model has no {text!r} token, so give `{field}` or a `preset`")


class ThinkingBudgetProcessor(LogitsProcessor):
    """End the model's thinking after `budget` tokens, with a newline and the end marker."""

    @classmethod
    def resolve(cls, args: ThinkingBudget, vocabulary: Vocabulary) -> ThinkingBudget:
        markers = {field: getattr(args, field) for field in _MARKER_TEXTS}
        for index, (field, given) in enumerate(markers.items()):
            if given is None:
                markers[field] = _PRESETS[args.preset][index] if args.preset else _find_marker(field, vocabulary)
        if len(set(markers.values())) < len(markers):
            raise ValueError("the start, end and newline tokens must all differ")
        return ThinkingBudget(args.budget, **markers)

    def __init__(self, args: ThinkingBudget, prompt_token_ids: Sequence[int], vocab_size: int) -> None:
        if args.start_token_id is None or args.end_token_id is None or args.newline_token_id is None:
            raise ValueError("the start, end and newline tokens were not resolved")
        self._start, self._end, self._newline = args.start_token_id, args.end_token_id, args.newline_token_id
        self._budget = args.budget
        self._after_newline = False
        self._ended_by_force = False
        self._remaining: int | None = None
        """What is left of the budget while thinking is open."""
        for distance, token_id in enumerate(reversed(prompt_token_ids)):
            if token_id == self._start:
                self._remaining = args.budget - distance
            if token_id in (self._start, self._end):
                break

    def observe(self, token_id: int) -> None:
        self._after_newline = token_id == self._newline
        if token_id == self._start:
            self._remaining = self._budget
        elif self._remaining is not None:
            if token_id == self._end:
                self._ended_by_force |= self._remaining <= 0
                self._remaining = None
            else:
                self._remaining -= 1

    def edit(self, edits: Edits) -> None:
        if self._remaining is not None and self._remaining <= 0:
            edits.force(self._end if self._after_newline else self._newline)
        elif self._ended_by_force:
            edits.ban((self._start,))
