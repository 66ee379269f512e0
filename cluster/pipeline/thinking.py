"""Finds the tokens that a model thinks between, and whether a prompt leaves it thinking."""

from collections.abc import Sequence

from cluster.text.tokenizer import Tokenizer
from cownose.sampling import SamplingParams, Thinking

_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


def model_markers(tokenizer: Tokenizer) -> tuple[int, int] | None:
    ids = tokenizer.added_ids
    return next(((ids[start], ids[end]) for start, end in _MARKERS if start in ids and end in ids), None)


def thinking_after(
    prompt: Sequence[int], sampling: SamplingParams, tokenizer: Tokenizer, *, starts_reply: bool
) -> Thinking | None:
    """None if the output has no thinking. A thinking budget's markers beat the model's."""
    budgets = (spec for spec in sampling.logits_processors if spec["type"] == "thinking_budget")
    markers = next(((spec["start_token_id"], spec["end_token_id"]) for spec in budgets), model_markers(tokenizer))
    if markers is None:
        return None
    start, end = markers
    # Any special token bounds the search, so that a marker left open in an earlier turn does not count.
    last = next((id_ for id_ in reversed(prompt) if id_ in markers or id_ in tokenizer.special_ids), None)
    if last != start and (last == end or not starts_reply):
        return None
    gap = tokenizer.encode_fragment("\n\n")
    return Thinking(start, end, last == start, gap[0] if starts_reply and len(gap) == 1 else None)
