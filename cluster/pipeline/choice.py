"""One choice's way from engine outputs to text: token bytes, UTF-8, stop strings, then reasoning and tool calls."""

from collections.abc import Sequence

from msgspec import Struct

from cluster.pipeline.prompts import Prompt
from cluster.text.detokenizer import Detokenizer
from cluster.text.parts import Part, joined
from cluster.text.reply import ReplyParser, ReplySyntax
from cluster.text.stops import StopStrings
from cluster.text.tokenizer import Tokenizer
from cownose.requests import ChatRequest, GenerationRequest
from cownose.responses import FinishReason
from engine_core.messages import RequestOutput, TokenLogprobs


class Delta(Struct, gc=False):
    """What one choice has added. Its text may be empty, or lag behind its tokens."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    text_offsets: list[int]
    """Where each token begins in the choice's text, if logprobs were asked for."""
    finish_reason: FinishReason | None
    parts: Sequence[Part] = ()
    """Reasoning, text and calls in order, if the reply can have more than text. `text` is then the text among them."""


class Choice:
    """Works token by token, so that nothing depends on how the engine grouped tokens into outputs."""

    def __init__(
        self, index: int, prompt: Prompt, request: GenerationRequest, tokenizer: Tokenizer, syntax: ReplySyntax | None
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.num_cached_tokens = 0
        self.num_accepted_drafts = 0
        self.num_rejected_drafts = 0
        self._num_characters = 0
        self._min_tokens = request.min_tokens or 0
        self._include_stop = bool(request.include_stop_str_in_output)
        self._detokenizer = Detokenizer(
            tokenizer,
            skip_special_tokens=request.skip_special_tokens is not False,
            starts_text=isinstance(request, ChatRequest) and not request.continue_final_message,
            markers=syntax.markers if syntax else (),
        )
        self._parser = ReplyParser(syntax) if syntax else None
        stops = [stop for stop in ([request.stop] if isinstance(request.stop, str) else request.stop or ()) if stop]
        self._stops = StopStrings(stops, include_stop=self._include_stop) if stops else None

    @property
    def stop_string(self) -> str | None:
        """The one that ended the choice."""
        return (self._stops.found or None) if self._stops else None

    def push(self, output: RequestOutput) -> Delta | None:
        """Take an output that did not fail. None means that it had neither tokens nor an end."""
        self._count(output)
        token_ids, logprobs, stops, parser = output.token_ids, output.logprobs, self._stops, self._parser
        finish_reason: FinishReason | None = output.finish_reason  # type: ignore[assignment]
        if not token_ids and not finish_reason:
            return None
        # The token that ended the sequence counts as output, but is no part of the text.
        silent = len(token_ids) if finish_reason == "stop" and not self._include_stop else 0
        text, offsets = "", []
        parts: list[Part] = []
        for count, token_id in enumerate(token_ids, start=1):
            self.num_tokens += 1
            piece = "" if count == silent else self._detokenizer.push(token_id)
            if logprobs:
                offsets.append(self._num_characters)
                self._num_characters += len(piece)
            if stops:
                piece = stops.push(piece, may_stop=self.num_tokens > self._min_tokens)
            if parser:
                parts += parser.push(piece)
                self.num_reasoning_tokens += parser.is_thinking
            else:
                text += piece
            if (stops and stops.found) or (parser and parser.is_full):
                token_ids, logprobs, finish_reason = token_ids[:count], logprobs[:count], "stop"
                break
        else:
            if finish_reason:
                text += (stops.flush() if stops else "") + self._detokenizer.flush()
        if parser is None:
            return Delta(self.index, text, token_ids, logprobs, offsets, finish_reason)
        if finish_reason:
            parts += parser.finish(text, was_cut_off=finish_reason != "stop" or self.stop_string is not None)
            if finish_reason == "stop" and parser.has_whole_calls:
                finish_reason = "tool_calls"
        text = "".join([part.text for part in parts if part.kind == "text"])
        return Delta(self.index, text, token_ids, logprobs, offsets, finish_reason, joined(parts))

    def _count(self, output: RequestOutput) -> None:
        self.num_accepted_drafts += output.num_accepted_drafts
        self.num_rejected_drafts += output.num_rejected_drafts
        if output.num_cached_tokens is not None:
            self.num_cached_tokens = output.num_cached_tokens
        if output.prompt_logprobs:
            self.prompt_logprobs = output.prompt_logprobs
