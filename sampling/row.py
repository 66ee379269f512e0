"""One running request's sampling state, all of which can be rebuilt from the request and its output so far."""

import logging
import traceback
from collections.abc import Iterator

from torch import Tensor

from engine_core.executor import Admission
from engine_core.messages import Failure
from sampling.constraints import AllowedTokens, BadSequences, LogitBias, MinTokens
from sampling.errors import ConstraintError
from sampling.grammar.constraint import GrammarConstraint
from sampling.kernels import Draw
from sampling.penalties import Penalties
from sampling.processors.edits import Edits
from sampling.processors.interface import BoundCallback, LogitsProcessor, Stage
from sampling.processors.registry import ProcessorRegistry

logger = logging.getLogger(__name__)

_CAUGHT = (Exception, SystemExit)
"""A processor that calls `sys.exit` also fails only its request."""


class Row:
    """No method raises for the request's own fault. It sets `failure`, which stays."""

    def __init__(self, admission: Admission, vocab_size: int, processors: ProcessorRegistry) -> None:
        request = admission.request
        self.params = params = request.sampling
        self.output: list[int] = []
        self.num_unread = 0
        """Tokens drawn on the device that are not in `output` yet."""
        self.is_finished = False
        """Whether it drew its last token. A step that was planned before that was known gets none."""
        self.failure: Failure | None = None
        self.stages: list[tuple[str, Stage]] = []
        """All that edits logits before the penalties, in order, each with a name for error messages."""
        self.grammar: GrammarConstraint | None = None
        self.penalties: Penalties | None = None

        self._vocab_size = vocab_size
        self._choice = request.choice
        self._prompt_length = len(request.prompt_token_ids)
        self._top_k = params.top_k if 0 < params.top_k < vocab_size else 0
        self.grammar_eos_token_ids: frozenset[int] = admission.prepared.eos_token_ids if params.grammar else frozenset()
        self._end_token_ids = self.grammar_eos_token_ids.union(
            params.stop_token_ids, () if params.ignore_eos else request.eos_token_ids
        )

        if (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) != (1, 0, 0):
            self.penalties = Penalties(params, request.prompt_token_ids)
        try:
            self.stages.extend(self._constraints(admission))
        except ValueError as error:
            self.failure = Failure("invalid", str(error))
        for spec in params.logits_processors:
            name = f"logits processor {spec.get('type')!r}"
            try:
                self.stages.append((name, processors.build(spec, request.prompt_token_ids, vocab_size)))
            except _CAUGHT as error:
                self._fail(name, error)
        self.has_edits = bool(self.stages or self.penalties)
        """Edits depend on the tokens before, and a draw alone does not."""
        self._observers = [(name, stage) for name, stage in self.stages if isinstance(stage, LogitsProcessor)]
        for token_id in admission.token_ids[self._prompt_length :]:
            if self.failure is None:
                self.append(token_id)

    def _constraints(self, admission: Admission) -> Iterator[tuple[str, LogitsProcessor]]:
        params = self.params
        if params.grammar:
            self.grammar = GrammarConstraint(
                admission.prepared, params.min_tokens, self._end_token_ids, self._vocab_size
            )
            yield "the grammar", self.grammar
        if params.allowed_token_ids is not None:
            yield "allowed_token_ids", AllowedTokens(params.allowed_token_ids, self._vocab_size)
        if params.bad_token_sequences:
            yield "bad_words", BadSequences(params.bad_token_sequences)
        if params.min_tokens and self._end_token_ids and not params.grammar:
            yield "min_tokens", MinTokens(params.min_tokens, self._end_token_ids)
        if params.logit_bias:
            yield "logit_bias", LogitBias(params.logit_bias)

    def gather_edits(self, start: int) -> tuple[Edits, int]:
        """Collect the edits of the stages from `start` up to the next callback, and say where that is."""
        edits = Edits(self._vocab_size)
        for index in range(start, len(self.stages)):
            name, stage = self.stages[index]
            if isinstance(stage, BoundCallback):
                return edits, index
            try:
                stage.edit(edits)
            except _CAUGHT as error:
                self._fail(name, error)
                return Edits(self._vocab_size), len(self.stages)
        return edits, len(self.stages)

    def call_back(self, index: int, logits: Tensor) -> None:
        name, callback = self.stages[index]
        assert isinstance(callback, BoundCallback)
        try:
            callback(self.output, logits)
        except _CAUGHT as error:
            self._fail(name, error)

    def draw(self, logits_row: int, num_drafts: int = 0) -> Draw:
        """For the position that follows this many drafts."""
        params = self.params
        position = self._prompt_length + len(self.output) + self.num_unread + num_drafts
        return Draw(
            logits_row, params.seed, self._choice, position, params.temperature, self._top_k, params.top_p, params.min_p
        )

    def append(self, token_id: int) -> None:
        for name, processor in self._observers:
            try:
                processor.observe(token_id)
            except _CAUGHT as error:
                self._fail(name, error)
                return
        if self.penalties:
            self.penalties.observe(token_id)
        self.output.append(token_id)

    def forced_token_ids(self) -> list[int]:
        try:
            return self.grammar.forced_token_ids() if self.grammar else []
        except ValueError as error:
            self._fail("the grammar", error)
            return []

    def has_ended(self) -> bool:
        return self.output[-1] in self._end_token_ids or len(self.output) >= self.params.max_tokens

    def _fail(self, name: str, error: BaseException) -> None:
        if isinstance(error, ConstraintError):
            self.failure = Failure("invalid", str(error))
            return
        # The error's text can quote the request, so only its client gets that.
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        logger.error("A request failed in %s: %s at\n%s", name, type(error).__name__, frames)
        # A lone surrogate in the error's text could not be sent.
        message = f"{name} raised {type(error).__name__}: {error!s:.500}".encode(errors="replace").decode()
        self.failure = Failure("internal", message)
