"""One request's repetition, frequency and presence penalties, kept as a list of the distinct tokens that they touch."""

from array import array
from collections.abc import Sequence

from cownose.sampling import SamplingParams


class Penalties:
    """The logit of `token_ids[i]` is divided by `repetition` (multiplied, if negative) and loses `deductions[i]`."""

    def __init__(self, params: SamplingParams, prompt_token_ids: Sequence[int]) -> None:
        self.repetition = params.repetition_penalty
        self._frequency = params.frequency_penalty
        self._presence = params.presence_penalty
        distinct = sorted(set(prompt_token_ids)) if self.repetition != 1 else []
        self._indexes = {token_id: index for index, token_id in enumerate(distinct)}
        self._counts = [0] * len(distinct)
        """In the output alone."""
        self.token_ids = array("q", distinct)
        self.deductions = array("f", self._counts)

    def observe(self, token_id: int) -> None:
        index = self._indexes.setdefault(token_id, len(self._counts))
        if index == len(self._counts):
            self._counts.append(0)
            self.token_ids.append(token_id)
            self.deductions.append(0)
        self._counts[index] += 1
        self.deductions[index] = self._frequency * self._counts[index] + self._presence
