"""Chooses each row's next tokens, checking its drafts on the way.

At each position: raw logprobs; grammar, allowed ids, bad words, min tokens and logit bias; the request's processors;
penalties; the draw. A step runs in rounds. Each takes one position of every row whose drafts have all been right so
far, so a row's state only ever holds true tokens, and nothing is undone.

If one round is enough, its tokens stay on the device until they are asked for, and the next step can start from them.
Only logprobs, and drafts that need more than one round, make a step wait for its own logits.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine_core.executor import Admission, Chunk, ChunkResult
from engine_core.messages import Failure, NewRequest, TokenLogprobs
from sampling.batch import LogitsBatch
from sampling.grammar.compiler import CompiledGrammar, GrammarCompiler
from sampling.kernels import NO_TOKEN_LEFT, NOT_A_NUMBER, Draw, SamplingKernels
from sampling.logprobs import RawScores
from sampling.processors.edits import mask_words
from sampling.processors.registry import ProcessorRegistry
from sampling.row import Row
from sampling.transfer import Download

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
    num_draws: int = 1
    """In each round."""
    first_draw: int | None = None
    """Its place among the tokens of its latest round."""

    def take(self, token_id: int) -> bool:
        """Return whether it was the next draft, so that the position after it counts too."""
        row = self.row
        if token_id < 0:
            row.failure = _FAILURES[token_id]
            return False
        row.append(token_id)
        if row.failure:
            return False
        checked = len(self.token_ids)
        self.token_ids.append(token_id)
        self.logits_row += 1
        row.is_finished = row.has_ended()
        return checked < len(self.drafts) and self.drafts[checked] == token_id and not row.is_finished

    def result(self) -> ChunkResult:
        row = self.row
        result = ChunkResult(self.token_ids, self.logprobs)
        if row.grammar and self.token_ids and not row.failure:
            if row.is_finished:
                result.grammar_ended = self.token_ids[-1] in row.grammar_eos_token_ids
            else:
                result.forced_token_ids = row.forced_token_ids()
        result.failure = row.failure
        return result


class _Round:
    """Draws that have been launched."""

    def __init__(self, kernels: SamplingKernels, logits: Tensor, turns: list[_Turn]) -> None:
        draws: list[Draw] = []
        for turn in turns:
            turn.first_draw = len(draws)
            for offset in range(turn.num_draws):
                draws.append(turn.row.draw(turn.logits_row + offset, offset))
            turn.row.num_unread += 1
        self._turns = turns
        self.token_ids = kernels.draw(logits, draws)
        self._download = Download(self.token_ids)

    def end(self) -> list[_Turn]:
        """Wait for the tokens, and return the turns that go on."""
        token_ids, going, first = self._download.wait(), [], 0
        for turn in self._turns:
            row, stop = turn.row, first + turn.num_draws
            row.num_unread -= 1
            if not (row.failure or row.is_finished) and all(map(turn.take, token_ids[first:stop])):
                going.append(turn)
            first = stop
        return going


class Drawing:
    """One step's sampling, which may still be running on the device. Steps are finished in order."""

    def __init__(self, turns: list[_Turn], first_round: _Round | None, *, is_read: bool) -> None:
        self._turns = turns
        self._unread = None if is_read else first_round
        self._results: list[ChunkResult] | None = None
        self.token_ids = first_round.token_ids if first_round else None
        """On the device. They are those of the first round, which is the only one for a chunk with no drafts."""

    def place(self, chunk_index: int) -> int | None:
        """Where in `token_ids` the token of a chunk with no drafts is. None if its request was over by then."""
        return self._turns[chunk_index].first_draw

    def finish(self) -> list[ChunkResult]:
        if self._results is None:
            if self._unread:
                self._unread.end()
            self._results = [turn.result() for turn in self._turns]
        return self._results


class Sampler:
    def __init__(
        self,
        kernels: SamplingKernels,
        vocab_size: int,
        processors: ProcessorRegistry,
        grammars: GrammarCompiler,
        *,
        draws_ahead: bool = False,
    ) -> None:
        """With `draws_ahead`, a row with no edits draws at all its drafts in one round. That trades work for waits."""
        self._draws_ahead = draws_ahead
        self._latest: Drawing | None = None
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

    def start(self, logits: Tensor, chunks: Sequence[Chunk]) -> Drawing:
        """`logits` is float32 [sum of 1 + len(draft_token_ids), vocabulary], in chunk order, and is edited in place.

        The step before may be unfinished. Work that is queued on the device after this may overwrite `logits`.
        """
        turns, logits_row, waits, needs_history = [], 0, False, False
        for chunk in chunks:
            row, drafts = self._rows[chunk.row], chunk.draft_token_ids
            turns.append(turn := _Turn(row, drafts, logits_row, [], []))
            logits_row += 1 + len(drafts)
            if row.params.logprobs is not None or (drafts and (row.has_edits or not self._draws_ahead)):
                waits = True
            else:
                turn.num_draws += len(drafts)
            needs_history |= row.has_edits
        if self._latest and (waits or needs_history):
            self._latest.finish()  # This step's forward pass is queued already, so the device does not fall idle.

        going = [turn for turn in turns if not (turn.row.failure or turn.row.is_finished)]
        if waits:
            first_round, going = self._whole_round(logits, going)
            while going:
                _, going = self._whole_round(logits, going)
        else:
            first_round = self._start_round(logits, going)
        self._latest = Drawing(turns, first_round, is_read=waits)
        return self._latest

    def warm_up(self, device: torch.device) -> None:
        """Compile the kernels now, so that no request waits for it."""
        logits = torch.zeros(1, self._vocab_size, device=device)
        self._kernels.draw(logits, [Draw(0, 0, 0, 0, 1.0, 0, 1.0, 0.0)])
        self._kernels.mask(logits, [0], np.full((1, mask_words(self._vocab_size)), -1, np.int32))
        self._kernels.score(logits, [0], 1)

    def score_prompt(self, logits: Tensor, next_token_ids: Sequence[int], count: int) -> ChunkResult:
        """The logprob of `next_token_ids[i]` under row i of `logits`, with the `count` likeliest tokens there."""
        if not (rows := range(len(next_token_ids))):
            return ChunkResult()
        scores = RawScores(self._kernels, logits, rows, [count] * len(rows))
        failure = None if all(scores.are_numbers) else _FAILURES[NOT_A_NUMBER]
        return ChunkResult(prompt_logprobs=scores.of(next_token_ids), failure=failure)

    def close(self) -> None:
        self._grammars.close()

    def _start_round(self, logits: Tensor, turns: list[_Turn]) -> _Round | None:
        if edited := [turn for turn in turns if turn.row.has_edits]:
            self._edit(logits, edited)
        turns = [turn for turn in turns if not turn.row.failure]
        return _Round(self._kernels, logits, turns) if turns else None

    def _whole_round(self, logits: Tensor, turns: list[_Turn]) -> tuple[_Round | None, list[_Turn]]:
        """Also returns the turns that go on, because they drew their next draft."""
        scored = [turn for turn in turns if turn.row.params.logprobs is not None]
        scores = self._score(logits, scored) if scored else None
        started = self._start_round(logits, turns)
        going = started.end() if started else []
        if scores:
            chosen = [0 if turn.row.failure else turn.token_ids[-1] for turn in scored]
            for turn, logprobs in zip(scored, scores.of(chosen), strict=True):
                if not turn.row.failure:
                    turn.logprobs.append(logprobs)
        return started, going

    def _score(self, logits: Tensor, turns: list[_Turn]) -> RawScores:
        rows: Sequence[int] = [turn.logits_row for turn in turns]
        if any(turn.row.has_edits for turn in turns):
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
