"""The two forms of a logits processor: a batched class, and a per-request callback."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from sampling.processors.edits import Edits
    from sampling.vocabulary import Vocabulary

Callback = Callable[[list[int], "Tensor", Any], object]
"""`fn(token_ids, logits, args)`: gets the output so far, and edits the request's row of logits in place."""


class LogitsProcessor(ABC):
    """One request's processor. It names its edits, and the sampler applies those of all requests together.

    A registered one is built as `cls(args, prompt_token_ids, vocab_size)`, where the annotation of `args` is its
    msgspec struct. After preemption or failover it is built again and observes the output so far, with no calls to
    `edit` in between, so `edit` must not change its state.
    """

    @classmethod
    def resolve(cls, args: Any, vocabulary: Vocabulary) -> Any:
        """Check and complete the arguments, in the router. A `ValueError` refuses the request."""
        return args

    def observe(self, token_id: int) -> None:  # noqa: B027
        """Take note of the next output token. Rejected drafts never get here."""

    @abstractmethod
    def edit(self, edits: Edits) -> None:
        """Say what to do to the logits of the next position."""


@dataclass(frozen=True, slots=True)
class BoundCallback:
    """A callback with one request's arguments."""

    function: Callback
    args: Any

    def __call__(self, token_ids: Sequence[int], logits: Tensor) -> None:
        self.function(list(token_ids), logits, self.args)


Stage = LogitsProcessor | BoundCallback
