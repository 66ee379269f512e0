"""One call in flight: all its choices, as one stream of deltas."""

import time
from types import TracebackType
from typing import Self

from cluster.pipeline.choice import Choice, Delta
from cluster.routing.interface import Submission
from cluster.text.parts import Part, joined
from cownose.errors import APIError, BadRequestError, OverloadedError, ServerError
from cownose.responses import CompletionTokensDetails, PromptTokensDetails, Usage
from engine_core.messages import Failure, RequestOutput


class Generation:
    """A context manager. Leaving it aborts the choices that have not ended."""

    def __init__(self, id_: str, submission: Submission, choices: dict[str, Choice], n: int) -> None:
        """`choices` are keyed by their engine request's id, and in order: `n` for each prompt."""
        self.id = id_
        self.created = int(time.time())
        self.engine_id = submission.engine_id
        self.choices = list(choices.values())
        self._n = n
        self._submission = submission
        self._open = dict(choices)
        self._deltas: list[Delta] = []
        self._error: APIError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        self._submission.close()

    async def wait_until_accepted(self) -> None:
        """Wait for each choice's first output. Raises if one has failed by then."""
        unanswered = set(self._open)
        while unanswered:
            outputs = await self._submission.receive()
            self._take(outputs)
            if self._error:
                raise self._error
            unanswered.difference_update(output.request_id for output in outputs)

    async def receive(self) -> list[Delta]:
        """Wait for deltas and return all that have arrived; none once all choices have ended.

        When a choice fails, so does the call: the deltas before the failure are returned, and then it is raised.
        """
        while not self._deltas:
            if self._error:
                raise self._error
            if not self._open:
                break
            self._take(await self._submission.receive())
        deltas, self._deltas = self._deltas, []
        return deltas

    @property
    def is_finished(self) -> bool:
        """Whether `receive` has returned every choice's end."""
        return not (self._open or self._deltas)

    async def collect(self) -> list[Delta]:
        """Wait for the end, and return one delta for each whole choice."""
        wholes = [Delta(choice.index, "", [], [], [], None) for choice in self.choices]
        texts: list[list[str]] = [[] for _ in wholes]
        parts: list[list[Part]] = [[] for _ in wholes]
        while deltas := await self.receive():
            for delta in deltas:
                texts[delta.index].append(delta.text)
                parts[delta.index] += delta.parts
                whole = wholes[delta.index]
                whole.token_ids += delta.token_ids
                whole.logprobs += delta.logprobs
                whole.text_offsets += delta.text_offsets
                whole.finish_reason = delta.finish_reason
        for whole in wholes:
            whole.text, whole.parts = "".join(texts[whole.index]), joined(parts[whole.index])
        return wholes

    def usage(self) -> Usage:
        """The tokens so far. A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self._n]
        prompt_tokens = sum(len(choice.prompt.token_ids) for choice in firsts)
        completion_tokens = sum(choice.num_tokens for choice in self.choices)
        return Usage(
            prompt_tokens,
            completion_tokens,
            prompt_tokens + completion_tokens,
            PromptTokensDetails(sum(choice.num_cached_tokens for choice in firsts)),
            CompletionTokensDetails(
                sum(choice.num_accepted_drafts for choice in self.choices),
                sum(choice.num_rejected_drafts for choice in self.choices),
                sum(choice.num_reasoning_tokens for choice in self.choices),
            ),
        )

    def _take(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            choice = self._open.get(output.request_id)
            if choice is None:  # Its text ended it earlier in this batch.
                continue
            if output.finish_reason == "error":
                self._error = failure_error(output.failure)
                self.close()
                return
            if delta := choice.push(output):
                self._deltas.append(delta)
                if delta.finish_reason:
                    del self._open[output.request_id]
                    if not output.finish_reason:
                        self._submission.abort(output.request_id)


def failure_error(failure: Failure | None) -> APIError:
    failure = failure or Failure("internal", "The engine gave no cause.")
    if failure.kind == "invalid":
        return BadRequestError(failure.message)
    if failure.kind == "overloaded":
        return OverloadedError(failure.message)
    return ServerError(failure.message, code=failure.kind)
