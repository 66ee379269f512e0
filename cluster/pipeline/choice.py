"""One choice's way from engine outputs to text: token bytes, then UTF-8, then stop strings."""

from msgspec import Struct

from cluster.pipeline.prompts import Prompt
from cluster.text.detokenizer import Detokenizer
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


class Choice:
    """Works token by token, so that nothing depends on how the engine grouped tokens into outputs."""

    def __init__(self, index: int, prompt: Prompt, request: GenerationRequest, tokenizer: Tokenizer) -> None:
        self.index = index
        self.prompt = prompt
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.num_tokens = 0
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
        )
        stops = [stop for stop in ([request.stop] if isinstance(request.stop, str) else request.stop or ()) if stop]
        self._stops = StopStrings(stops, include_stop=self._include_stop) if stops else None

    def push(self, output: RequestOutput) -> Delta | None:
        """Take an output that did not fail. None means that it had neither tokens nor an end."""
        self._count(output)
        token_ids, logprobs, stops = output.token_ids, output.logprobs, self._stops
        finish_reason: FinishReason | None = output.finish_reason  # type: ignore[assignment]
        if not token_ids and not finish_reason:
            return None
        # The token that ended the sequence counts as output, but is no part of the text.
        silent = len(token_ids) if finish_reason == "stop" and not self._include_stop else 0
        text, offsets = "", []
        for count, token_id in enumerate(token_ids, start=1):
            self.num_tokens += 1
            piece = "" if count == silent else self._detokenizer.push(token_id)
            if logprobs:
                offsets.append(self._num_characters)
                self._num_characters += len(piece)
            if stops is None:
                text += piece
                continue
            text += stops.push(piece, may_stop=self.num_tokens > self._min_tokens)
            if stops.found:
                return Delta(self.index, text, token_ids[:count], logprobs[:count], offsets, "stop")
        if finish_reason:
            text += (stops.flush() if stops else "") + self._detokenizer.flush()
        return Delta(self.index, text, token_ids, logprobs, offsets, finish_reason)

    def _count(self, output: RequestOutput) -> None:
        self.num_accepted_drafts += output.num_accepted_drafts
        self.num_rejected_drafts += output.num_rejected_drafts
        if output.num_cached_tokens is not None:
            self.num_cached_tokens = output.num_cached_tokens
        if output.prompt_logprobs:
            self.prompt_logprobs = output.prompt_logprobs
