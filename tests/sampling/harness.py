"""A tiny tokenizer, a model whose logits are a hash of the history, and a loop that drives a sampler with them."""

import zlib
from array import array

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cownose.sampling import SamplingParams
from engine_core.executor import Admission, Chunk
from engine_core.messages import NewRequest
from sampling.vocabulary import Vocabulary
from workers.ops.reference_sampling import ReferenceSampling

VOCAB_SIZE = 300
"""Larger than the tokenizer, as in many models, and no multiple of 32."""
EOS = (0, 1)
THINK, END_THINK = 2, 3


def _build_tokenizer():
    added = ["<|end|>", "<|eot|>", "<think>", "</think>"]
    merges = [("{", '"'), ('"', ":"), ('"', ","), ('"', "}"), ("a", "b"), ("n", "a"), ("m", "e"), ("na", "me")]
    tokens = [*added, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(added)
    return tokenizer


TOKENIZER = _build_tokenizer()
VOCABULARY = Vocabulary(VOCAB_SIZE, lambda text: TOKENIZER.encode(text).ids)


class RecordingKernels(ReferenceSampling):
    """Keeps the last row that was drawn from, as all the edits left it."""

    def draw(self, logits, draws):
        self.last_draw = draws[-1]
        self.last_logits = logits[draws[-1].row].clone()
        return super().draw(logits, draws)


def request(prompt=(10,), output=(), **params):
    return NewRequest(
        id="r",
        prompt_token_ids=list(prompt),
        output_token_ids=list(output),
        eos_token_ids=EOS,
        sampling=SamplingParams(**params),
    )


def model(history):
    seed = zlib.crc32(array("i", history))
    logits = 2 * torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(seed))
    logits[VOCABULARY.encode('"],}')] += 4  # So that JSON values end.
    return logits


class Stream:
    """One request, and all that a sampler has returned for it."""

    def __init__(self, sampler, request, row=0):
        self.sampler, self.request = sampler, request
        future = sampler.prepare(request)
        self.prepared = future and future.result(30)
        self.output = list(request.output_token_ids)
        self.logprobs, self.last, self.steps = [], None, 0
        self.admit(row)

    def admit(self, row):
        self.row = row
        self.sampler.admit(Admission(row, self.request, self.history, self.prepared))

    @property
    def history(self):
        return self.request.prompt_token_ids + self.output

    @property
    def text(self):
        return TOKENIZER.decode(self.output)

    @property
    def finished(self):
        params = self.request.sampling
        if self.last is None:
            return False
        if self.last.failure or self.last.grammar_ended or len(self.output) >= params.max_tokens:
            return True
        return self.output[-1] in params.stop_token_ids or (self.output[-1] in EOS and not params.ignore_eos)


def step(streams, drafts=lambda stream: (), model=model):
    chunks = [Chunk(stream.row, 0, 0, samples=True, draft_token_ids=list(drafts(stream))) for stream in streams]
    rows = [
        model(stream.history + chunk.draft_token_ids[:count])
        for stream, chunk in zip(streams, chunks, strict=True)
        for count in range(len(chunk.draft_token_ids) + 1)
    ]
    # A view with an offset and a wider stride, inside a border that no edit may touch.
    padded = torch.full((len(rows) + 1, VOCAB_SIZE + 7), 5.0)
    logits = padded[1:, :VOCAB_SIZE]
    logits.copy_(torch.stack(rows))
    for stream, result in zip(streams, streams[0].sampler.start(logits, chunks).finish(), strict=True):
        stream.output += result.token_ids
        stream.logprobs += result.logprobs
        stream.last = result
        stream.steps += 1
    assert (padded[0] == 5).all() and (padded[:, VOCAB_SIZE:] == 5).all()


def run(sampler, requests, **options):
    streams = [Stream(sampler, each, row) for row, each in enumerate(requests)]
    while running := [stream for stream in streams if not stream.finished]:
        step(running, **options)
    for stream in streams:
        sampler.release(stream.row)
    return streams
