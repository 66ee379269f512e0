"""Chooses each row's next tokens, checking its drafts on the way.

At each position: raw logprobs; grammar, allowed ids, bad words, min tokens and logit bias; the request's processors;
penalties; the draw. A step runs in rounds. Each takes one position of every row whose drafts have all been right so
far, so a row's state only ever holds true tokens, and nothing is undone.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_core.executor import Admission, Chunk, ChunkResult
from engine_core.messages import Failure, NewRequest, TokenLogprobs
from sampling.batch import LogitsBatch
from sampling.grammar.compiler import CompiledGrammar, GrammarCompiler
from sampling.kernels import NO_TOKEN_LEFT, NOT_A_NUMBER, SamplingKernels
from sampling.logprobs import RawScores
from sampling.processors.registry import ProcessorRegistry
from sampling.row import Row

_FAILURES = {
    NO_TOKEN_LEFT: Failure("invalid", "no token is left: the request's constraints and logits processors ban them all"),
    NOT_A_NUMBER: Failure("nan", "the logits hold a NaN or plus infinity"),
}


@dataclass(slots=True)
class _Turn:
    """One chunk's progress through a step."""

    row: Row
    drafts: Sequence[int]
    logits_row: int
    """Of the position that is drawn next."""
    token_ids: list[int]
    logprobs: list[TokenLogprobs]

    def result(self) -> ChunkResult:
        row = self.row
        result = ChunkResult(self.token_ids, self.logprobs)
        if row.grammar and not row.failure:
            if row.has_ended():
                result.grammar_ended = self.token_ids[-1] in row.grammar_eos_token_ids
            else:
                result.forced_token_ids = row.forced_token_ids()
        result.failure = row.failure
        return result


class Sampler:
    def __init__(
        self, kernels: SamplingKernels, vocab_size: int, processors: ProcessorRegistry, grammars: GrammarCompiler
    ) -> None:
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._processors = processors
        self._grammars = grammars
        self._rows: dict[int, Row] = {}

    def prepare(self, request: NewRequest) -> Future[CompiledGrammar] | None:
        """Start compiling the request's grammar, if it has one. The result goes in each of its admissions."""
        grammar = request.sampling.grammar
        return self._grammars.compile(grammar, request.eos_token_ids, request.tenant) if grammar else None

    def takes_drafts(self, request: NewRequest) -> bool:
        return not self._processors.has_callback(request.sampling.logits_processors)

    def admit(self, admission: Admission) -> None:
        """Build the row's state from its tokens. A fault of the request's own is reported by its next sample."""
        self._rows[admission.row] = Row(admission, self._vocab_size, self._processors)

    def release(self, row: int) -> None:
        del self._rows[row]

    def sample(self, logits: Tensor, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        """`logits` is float32 [sum of 1 + len(draft_token_ids), vocabulary], in chunk order, and is edited in place."""
        turns = []
        logits_row = 0
        for chunk in chunks:
            turns.append(_Turn(self._rows[chunk.row], chunk.draft_token_ids, logits_row, [], []))
            logits_row += 1 + len(chunk.draft_token_ids)
        going = [turn for turn in turns if not turn.row.failure]
        while going:
            going = self._round(logits, going)
        return [turn.result() for turn in turns]

    def score_prompt(self, logits: Tensor, next_token_ids: Sequence[int], count: int) -> list[TokenLogprobs]:
        """The logprob of `next_token_ids[i]` under row i of `logits`, with the `count` likeliest tokens there."""
        rows = range(len(next_token_ids))
        return RawScores(self._kernels, logits, rows, [count] * len(rows)).of(next_token_ids) if rows else []

    def close(self) -> None:
        self._grammars.close()

    def _round(self, logits: Tensor, turns: list[_Turn]) -> list[_Turn]:
        """Draw one token for each turn, and return those that go on because it was their next draft."""
        scored = [turn for turn in turns if turn.row.params.logprobs is not None]
        scores = self._score(logits, scored) if scored else None
        if edited := [turn for turn in turns if turn.row.stages or turn.row.penalties]:
            self._edit(logits, edited)

        turns = [turn for turn in turns if not turn.row.failure]
        token_ids = self._kernels.draw(logits, [turn.row.draw(turn.logits_row) for turn in turns]) if turns else []
        going = []
        for turn, token_id in zip(turns, token_ids, strict=True):
            row = turn.row
            if token_id < 0:
                row.failure = _FAILURES[token_id]
                continue
            row.append(token_id)
            if row.failure:
                continue
            checked = len(turn.token_ids)
            turn.token_ids.append(token_id)
            if checked < len(turn.drafts) and turn.drafts[checked] == token_id and not row.has_ended():
                turn.logits_row += 1
                going.append(turn)

        if scores:
            chosen = [0 if turn.row.failure else turn.token_ids[-1] for turn in scored]
            for turn, logprobs in zip(scored, scores.of(chosen), strict=True):
                if not turn.row.failure:
                    turn.logprobs.append(logprobs)
        return going

    def _score(self, logits: Tensor, turns: list[_Turn]) -> RawScores:
        rows: Sequence[int] = [turn.logits_row for turn in turns]
        if any(turn.row.stages or turn.row.penalties for turn in turns):
            logits, rows = torch.stack([logits[row] for row in rows]), range(len(rows))
        scores = RawScores(self._kernels, logits, rows, [turn.row.params.logprobs or 0 for turn in turns])
        for turn, is_number in zip(turns, scores.are_numbers, strict=True):
            if not is_number:
                turn.row.failure = _FAILURES[NOT_A_NUMBER]
        return scores

    def _edit(self, logits: Tensor, turns: list[_Turn]) -> None:
        batch = LogitsBatch(logits, self._kernels)
        # A callback must see the edits before it, so each pass takes every row as far as its next callback.
        pending = [(turn, 0) for turn in turns if turn.row.stages and not turn.row.failure]
        while pending:
            gathered = [(turn, *turn.row.gather_edits(start)) for turn, start in pending]
            batch.edit([(turn.logits_row, edits) for turn, edits, _ in gathered])
            pending = []
            for turn, _, stop in gathered:
                if stop < len(turn.row.stages):
                    turn.row.call_back(stop, logits[turn.logits_row])
                    if not turn.row.failure:
                        pending.append((turn, stop + 1))
        batch.penalize([(turn.logits_row, turn.row.penalties) for turn in turns if turn.row.penalties])
